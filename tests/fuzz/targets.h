// The parsers that Baton has written itself, each behind a function of bytes. A target aborts if a
// promise is broken, and returns whether the input was accepted. corpus.py shows each one's input.
#pragma once

#include <string_view>

namespace baton {

using FuzzTarget = bool (*)(std::string_view input);

// Aborts if there is none of that name.
FuzzTarget FindFuzzTarget(std::string_view name);

bool FuzzSafetensors(std::string_view input);
bool FuzzCheckpoint(std::string_view input);
bool FuzzGguf(std::string_view input);
bool FuzzTokenizer(std::string_view input);
bool FuzzJinja(std::string_view input);
bool FuzzRequest(std::string_view input);
bool FuzzHandoff(std::string_view input);

}  // namespace baton
