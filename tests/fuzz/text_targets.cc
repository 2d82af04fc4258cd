// Tokenizers and templates, which come with downloaded models.
#include <string>

#include "absl/log/check.h"
#include "baton/v1/worker.pb.h"
#include "proto/json.h"
#include "router/text/jinja/template.h"
#include "router/text/tokenizer.h"
#include "router/text/unicode.h"
#include "tests/fuzz/targets.h"

namespace baton {
namespace {

// The names that the seeds use.
constexpr std::string_view kVariables = R"({
  "n": 3, "s": "héllo 中😀", "xs": [3, 1, 2], "d": {"b": 1, "a": 2}, "numbers": [1.0, -2e-9, 1e22],
  "people": [{"name": "Bo", "age": 40, "pet": {"kind": "cat"}}, {"name": "Al", "age": 9}],
  "doc": {"z": [null, true, [], {}]}, "bos_token": "<s>", "eos_token": "</s>",
  "messages": [{"role": "user", "content": " Hi\n"}, {"role": "assistant", "content": "é"}],
  "tools": [{"type": "function", "function": {"name": "f", "description": "", "parameters": {}}}]
})";

bool IsUtf8(std::string_view text) { return FindInvalidUtf8(text) == std::string_view::npos; }

std::string FileIn(const Json& description, std::string_view name) {
  const Json* file = FindMember(description, name);
  return file == nullptr ? "" : DumpJson(*file);
}

}  // namespace

bool FuzzTokenizer(std::string_view input) {
  const absl::StatusOr<Json> description = ParseJson(input, "input");
  if (!description.ok()) return false;
  v1::TextAssets assets;
  assets.set_tokenizer_json(FileIn(*description, "tokenizer.json"));
  assets.set_tokenizer_config_json(FileIn(*description, "tokenizer_config.json"));
  const auto tokenizer = Tokenizer::Create(assets);
  const auto text = OptionalMember<std::string>(*description, "text");
  if (!tokenizer.ok() || !text.ok()) return false;

  const auto ids = (*tokenizer)->Encode(text->value_or(""));
  if (!ids.ok()) return false;
  for (const int32_t id : *ids) CHECK(id >= 0 && id < (*tokenizer)->vocab_size()) << id;
  CHECK(IsUtf8((*tokenizer)->Decode(*ids)));
  CHECK(IsUtf8((*tokenizer)->Decode(std::vector(ids->rbegin(), ids->rend()), true)));
  return true;
}

bool FuzzJinja(std::string_view input) {
  static const jinja::Value variables = [] {
    jinja::Budget budget;
    return jinja::FromJson(ParseJson(kVariables, "variables").value(), jinja::Origin::kTyped,
                           budget);
  }();
  // Neither a file nor a model card can hold anything else.
  if (!IsUtf8(input)) return false;
  const auto compiled = jinja::Template::Compile(input);
  if (!compiled.ok()) return false;

  const jinja::Limits limits = {.max_steps = 20'000};
  const auto text = compiled->Render(variables.dict(), absl::UnixEpoch(), limits);
  if (!text.ok()) {
    CHECK(absl::IsInvalidArgument(text.status()));
    return false;
  }
  size_t covered = 0;
  for (const auto& [begin, end] : text->typed_ranges()) {
    CHECK(covered <= begin && begin < end && end <= text->size());
    covered = end;
  }
  // The first rendering changed nothing that is shared.
  CHECK(compiled->Render(variables.dict(), absl::UnixEpoch(), limits)->view() == text->view());
  return true;
}

}  // namespace baton
