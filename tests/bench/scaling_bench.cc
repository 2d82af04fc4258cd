// What ten times the input costs the tokenizer, chat templates, stop matching and DRY.
// Usage: scaling_bench FILE...
//
// Each is a .jinja template, a .gguf vocabulary, or the folder of a byte-level tokenizer, which is
// also measured with each of GGUF's pre-tokenizers and with normalizers.
// Times are CPU times and memory is the growth of the peak, so a busy host changes them little.
#include <malloc.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <functional>
#include <memory>
#include <span>
#include <sstream>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kernels/cpu/sample_chain.h"
#include "kernels/samplers/chain.h"
#include "router/text/chat_template.h"
#include "router/text/stop_matcher.h"
#include "router/text/tokenizer.h"
#include "router/text/tokenizer_import.h"
#include "worker/checkpoint/gguf/pre_tokenizers.h"
#include "worker/checkpoint/model_card.h"

namespace baton {
namespace {

constexpr int kRounds = 3;
constexpr int kMegabyte = 1'000'000;

using Work = std::function<absl::Status()>;
// Makes an input of some size, which is not measured, and returns the work on it.
using Prepare = std::function<Work(int size)>;

struct Cost {
  double seconds = INFINITY;
  double megabytes = 0;
};

double CpuSeconds() {
  timespec time{};
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
}

double PeakMegabytes() {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word && word != "VmHWM:";) {
  }
  double kibibytes = 0;
  QCHECK(status >> kibibytes);
  return kibibytes * 1024 / kMegabyte;
}

// Memory that was freed earlier would otherwise be reused unseen.
void ResetPeak() {
  malloc_trim(0);
  QCHECK(std::ofstream("/proc/self/clear_refs") << "5" << std::flush);
}

absl::StatusOr<Cost> Measure(const Work& work) {
  Cost cost;
  for (int round = 0; round < kRounds; ++round) {
    ResetPeak();
    const double megabytes = PeakMegabytes();
    const double seconds = CpuSeconds();
    if (absl::Status status = work(); !status.ok()) return status;
    cost.seconds = std::min(cost.seconds, CpuSeconds() - seconds);
    cost.megabytes = std::max(cost.megabytes, PeakMegabytes() - megabytes);
  }
  return cost;
}

// Prints the costs of a tenth of `size` and of all of it.
void Report(std::string_view name, int size, const Prepare& prepare) {
  const absl::StatusOr<Cost> small = Measure(prepare(size / 10));
  const absl::StatusOr<Cost> large = small.ok() ? Measure(prepare(size)) : small;
  if (!large.ok()) {
    absl::PrintF("%s: %s\n", name, large.status().message());
    return;
  }
  absl::PrintF("%s: %.2f to %.2f ms, %.1f times; %.1f to %.1f MB\n", name, 1e3 * small->seconds,
               1e3 * large->seconds, large->seconds / small->seconds, small->megabytes,
               large->megabytes);
}

std::string Repeat(std::string_view unit, size_t bytes) {
  std::string text;
  while (text.size() < bytes) text += unit;
  return text;
}

// Runs of each class of character that a pattern knows. What follows a run makes it backtrack.
void MeasureTokenizer(std::string_view name, const TokenizerSpec& spec) {
  const std::pair<std::string_view, std::string_view> runs[] = {
      {"letters", "the"}, {"capitals", "A"},         {"digits", "7"},
      {"spaces", " "},    {"line ends", "\n "},      {"dashes", "-"},
      {"Chinese", "中"},  {"marks", "\u0301\u0323"}, {"near markers", "<|im_en"}};
  const std::unique_ptr<Tokenizer> tokenizer = Tokenizer::Create(spec).value();
  for (const auto& [run, unit] : runs) {
    Report(absl::StrCat("tokenizer ", name, ", 1 MB of ", run), kMegabyte, [&](int bytes) {
      return [&, text = Repeat(unit, bytes) + "1"] { return tokenizer->Encode(text).status(); };
    });
  }
}

void MeasureVariants(TokenizerSpec spec) {
  for (const char* name : {"gpt-2", "llama-bpe", "qwen2", "qwen35", "tekken", "gpt-4o",
                           "deepseek-coder", "deepseek-llm", "deepseek-v3", "falcon", "default"}) {
    const Config metadata = Config::FromObject({{"tokenizer.ggml.pre", name}}, name);
    const GgufPreTokenizer& named = *FindGgufPreTokenizer(metadata).value();
    spec.pre_tokenizer.clear();
    for (const std::string_view pattern : named.patterns) {
      spec.pre_tokenizer.emplace_back(pre_tokenize::Split{{std::string(pattern), true}});
    }
    spec.pre_tokenizer.emplace_back(pre_tokenize::MapBytes());
    spec.bpe.ignore_merges = named.ignore_merges;
    MeasureTokenizer(name, spec);
  }
  spec.normalizer = {normalize::UnicodeForm{.compose = true, .compatibility = true},
                     normalize::Lowercase(), normalize::Strip{.left = true, .right = true},
                     normalize::Replace{{"-", false}, "_"}};
  MeasureTokenizer("with normalizers", spec);
}

v1::ChatMessage& Say(v1::Conversation& chat, std::string_view role, size_t bytes = 100) {
  v1::ChatMessage& message = *chat.add_messages();
  message.set_role(role);
  message.set_content(Repeat("A few words. ", bytes));
  return message;
}

void AddTool(v1::Conversation& chat) {
  chat.add_tools_json(R"({"type": "function", "function": {"name": "f", "description": "d",
      "parameters": {"type": "object", "properties": {"a": {"type": "string",
      "description": "d"}}}}})");
}

void AddTurn(v1::Conversation& chat) {
  Say(chat, "assistant");
  Say(chat, "user");
}

void AddCall(v1::Conversation& chat) {
  constexpr std::string_view kCallId = "call00001";
  v1::ToolCall& call = *Say(chat, "assistant", 0).add_tool_calls();
  call.set_id(kCallId);
  call.set_name("f");
  call.set_arguments_json(R"({"a": "b"})");
  Say(chat, "tool").set_tool_call_id(kCallId);
}

void AddSystemMessage(v1::Conversation& chat) { Say(chat, "system"); }

void LengthenQuestion(v1::Conversation& chat) {
  *chat.mutable_messages(0)->mutable_content() += Repeat("A few words. ", 1000);
}

void MeasureTemplate(const std::filesystem::path& path) {
  std::ostringstream source;
  source << std::ifstream(path).rdbuf();
  v1::TextAssets assets;
  assets.set_chat_template(source.str());
  const ChatTemplate chat_template =
      ChatTemplate::Create(assets, {{"bos_token", "<s>"}, {"eos_token", "</s>"}}).value();
  const std::pair<std::string_view, void (*)(v1::Conversation&)> parts[] = {
      {"turns", AddTurn},
      {"calls", AddCall},
      {"tools", AddTool},
      {"system messages", AddSystemMessage},
      {"kB in a message", LengthenQuestion}};
  for (const auto& [part, add] : parts) {
    Report(absl::StrCat("template ", path.stem().string(), ", 5,000 ", part), 5000, [&](int count) {
      v1::Conversation chat;
      AddTool(chat);
      Say(chat, "user");
      for (int i = 0; i < count; ++i) add(chat);
      return [&, chat] { return chat_template.Render(chat).status(); };
    });
  }
}

// Every stop string is always one byte short of a match.
Work MatchStops(int num_stops, int stop_bytes, int text_bytes) {
  return [=] {
    const std::vector<std::string> stops(num_stops, Repeat("a", stop_bytes - 1) + "b");
    StopMatcher matcher(std::make_shared<const StopStrings>(stops), /*include_stop=*/false);
    for (int sent = 0; sent < text_bytes; sent += 4) matcher.Push("aaaa");
    return absl::OkStatus();
  };
}

// The sequence is one token throughout, so every position ends a repeat of the greatest length.
Work DrawWithDry(int length) {
  constexpr int kVocabSize = 1024;
  return [pool = std::make_shared<cpu::ThreadPool>(1), length,
          tokens = std::vector<int32_t>(length + 1)]() mutable {
    std::vector<float> logits(kVocabSize);
    std::vector<float> scratch(size_t{kChainScratchRows} * kVocabSize);
    const SampleParams params{.position = length};
    ChainParams chain;
    std::ranges::reverse(chain.order);  // DRY comes before the temperature, which leaves one token.
    chain.dry_multiplier = 1;
    chain.dry_base = 1.75F;
    chain.dry_allowed_length = 2;
    SampleResult result;
    cpu::RunChains({.logits = {logits.data(), DType::kF32, 1, kVocabSize},
                    .params = &params,
                    .token_table = tokens.data(),
                    .results = &result,
                    .scratch = scratch.data(),
                    .chains = {.count = 1, .params = &chain, .num_at_once = 1}},
                   *pool);
    return result.token != 0 ? absl::OkStatus() : absl::InternalError("DRY has not acted");
  };
}

void Run(std::span<char*> files) {
  for (const std::filesystem::path path : files) {
    if (path.extension() == ".jinja") {
      MeasureTemplate(path);
      continue;
    }
    const TokenizerSpec spec = ImportTokenizer(ReadTextAssets(path).value()).value();
    if (std::filesystem::is_directory(path)) {
      MeasureTokenizer("of the folder", spec);
      MeasureVariants(spec);
    } else {
      MeasureTokenizer(path.filename().string(), spec);
    }
  }
  Report("stops, 1 MB of text", kMegabyte, [](int bytes) { return MatchStops(64, 1024, bytes); });
  Report("stops, 60 strings", 60, [](int count) { return MatchStops(count, 1024, kMegabyte); });
  Report("stops, 1 kB strings", 1024, [](int bytes) { return MatchStops(64, bytes, kMegabyte); });
  Report("DRY, a draw after 131,072 tokens", 1 << 17, DrawWithDry);
}

}  // namespace
}  // namespace baton

int main(int argc, char** argv) { baton::Run(std::span(argv, argc).subspan(1)); }
