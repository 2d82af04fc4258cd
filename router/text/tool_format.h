// The ways in which models write tool calls. In each, a call is a JSON object with a name and
// arguments; they differ in what surrounds it.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace baton {

// Calls are `opener`, `list_opener`, objects parted by `separator`, then `closer`, with any
// whitespace between. The first byte of `opener` must not recur in it.
struct ToolFormat {
  std::string_view name;
  std::string_view opener;
  // These three may be empty, and the first two have at most one byte.
  std::string_view list_opener;
  std::string_view separator;
  std::string_view closer;
  // Whether an answer may also start with a call's object, without `opener`.
  bool bare = false;
  std::string_view arguments_key = "arguments";
  // How a template of this format starts a call to the function "f", less any whitespace.
  std::string_view signature;
};

std::span<const ToolFormat> ToolFormats();

// For calls that are forced on a model whose template has no format: an object and nothing else.
const ToolFormat& BareToolFormat();

// The format of a chat template that has rendered a call to "f" as part of `rendered`, or null.
const ToolFormat* RecognizeToolFormat(std::string rendered);

}  // namespace baton
