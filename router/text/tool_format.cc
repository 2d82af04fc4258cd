#include "router/text/tool_format.h"

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"

namespace baton {
namespace {

constexpr ToolFormat kFormats[] = {
    {.name = "Hermes",
     .opener = "<tool_call>",
     .closer = "</tool_call>",
     .signature = R"(<tool_call>{"name":"f","arguments":)"},
    {.name = "Llama 3",
     .opener = "<|python_tag|>",
     .separator = ";",
     .bare = true,
     .arguments_key = "parameters",
     .signature = R"(<|end_header_id|>{"name":"f","parameters":)"},
    {.name = "Mistral",
     .opener = "[TOOL_CALLS]",
     .list_opener = "[",
     .separator = ",",
     .closer = "]",
     .signature = R"([TOOL_CALLS][{"name":"f","arguments":)"},
};

}  // namespace

std::span<const ToolFormat> ToolFormats() { return kFormats; }

const ToolFormat& BareToolFormat() {
  static constexpr ToolFormat kBare = {.opener = "<tool_call>", .separator = ";", .bare = true};
  return kBare;
}

const ToolFormat* RecognizeToolFormat(std::string rendered) {
  std::erase_if(rendered, absl::ascii_isspace);
  for (const ToolFormat& format : kFormats) {
    if (absl::StrContains(rendered, format.signature)) return &format;
  }
  return nullptr;
}

}  // namespace baton
