// The values of JSON Schema's `format` that can be enforced. Pure.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace baton {

// A regular expression whose whole matches are all of the format. It may leave out rare spellings.
std::optional<std::string> FormatPattern(std::string_view format);

}  // namespace baton
