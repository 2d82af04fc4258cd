// Lets the Python tests drive the tokenizer. Usage: tokenizer_tool MODEL_FOLDER
//
// Prints one line that describes the tokenizer. Then answers each line of standard input, which is
// a JSON string to encode or a JSON array of ids to decode, with one line of JSON.

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <sstream>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/status_macros.h"
#include "baton/v1/worker.pb.h"
#include "proto/json.h"
#include "router/text/tokenizer.h"

namespace baton {
namespace {

std::string ReadOrEmpty(const std::filesystem::path& path) {
  std::ostringstream content;
  content << std::ifstream(path, std::ios::binary).rdbuf();
  return content.str();
}

absl::StatusOr<Json> Answer(const Tokenizer& tokenizer, const Json& request) {
  Json reply;
  std::vector<int32_t> ids;
  if (request.is_string()) {
    const auto start = std::chrono::steady_clock::now();
    ABSL_ASSIGN_OR_RETURN(ids, tokenizer.Encode(request.get_ref<const std::string&>()));
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    reply["encode_seconds"] = elapsed.count();
  } else {
    request.get_to(ids);
  }
  reply["ids"] = ids;
  reply["text"] = tokenizer.Decode(ids);
  reply["text_without_special"] = tokenizer.Decode(ids, /*skip_special_tokens=*/true);
  return reply;
}

absl::Status Run(const std::filesystem::path& folder) {
  v1::TextAssets assets;
  assets.set_tokenizer_json(ReadOrEmpty(folder / "tokenizer.json"));
  assets.set_tokenizer_config_json(ReadOrEmpty(folder / "tokenizer_config.json"));
  assets.set_special_tokens_map_json(ReadOrEmpty(folder / "special_tokens_map.json"));
  ABSL_ASSIGN_OR_RETURN(const auto tokenizer, Tokenizer::Create(assets));

  Json description;
  description["vocab_size"] = tokenizer->vocab_size();
  description["eos_token_id"] = tokenizer->eos_token_id().value_or(-1);
  description["named_special_tokens"] = tokenizer->named_special_tokens();
  std::cout << DumpJson(description) << '\n';

  for (std::string line; std::getline(std::cin, line);) {
    ABSL_ASSIGN_OR_RETURN(const Json request, ParseJson(line, "standard input"));
    ABSL_ASSIGN_OR_RETURN(const Json reply, Answer(*tokenizer, request));
    std::cout << DumpJson(reply) << '\n';
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace baton

int main(int argc, char** argv) {
  std::ios::sync_with_stdio(false);
  const absl::Status status =
      argc == 2 ? baton::Run(argv[1])
                : absl::InvalidArgumentError("usage: tokenizer_tool MODEL_FOLDER");
  if (!status.ok()) std::cerr << status.message() << '\n';
  return status.ok() ? 0 : 1;
}
