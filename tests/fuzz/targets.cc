#include "tests/fuzz/targets.h"

#include <map>

#include "absl/log/check.h"

namespace baton {

FuzzTarget FindFuzzTarget(std::string_view name) {
  const std::map<std::string_view, FuzzTarget> targets = {
      {"safetensors", FuzzSafetensors}, {"checkpoint", FuzzCheckpoint}, {"gguf", FuzzGguf},
      {"tokenizer", FuzzTokenizer},     {"jinja", FuzzJinja},           {"request", FuzzRequest},
      {"handoff", FuzzHandoff}};
  QCHECK(targets.contains(name)) << "there is no fuzz target called " << name;
  return targets.at(name);
}

}  // namespace baton
