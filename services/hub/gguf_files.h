// Picks one GGUF model out of the files of a repository, which usually has many quantizations of
// it. Safe from any thread.
#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace baton::hub {

// One file, or all the parts that a split model's names call for, in order.
using GgufParts = std::vector<std::string>;

// Leaves out the GGUF files that are no language model, such as image projectors.
std::vector<GgufParts> FindGgufModels(const std::set<std::string>& files);

// `tag` is a quantization in a file's name, such as "Q4_K_M", or the name itself; in any case.
// Unless it fits exactly one model, the error lists what could be written in its place.
absl::StatusOr<GgufParts> ChooseGgufModel(std::string_view repo, std::string_view tag,
                                          const std::vector<GgufParts>& models);

// The files under `folder`, relative to it. Links count if they lead to a file.
std::set<std::string> ListFiles(const std::filesystem::path& folder, bool recursive);

}  // namespace baton::hub
