#include "services/hub/gguf_files.h"

#include <algorithm>
#include <map>
#include <system_error>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "services/hub/cache.h"

namespace baton::hub {
namespace {

constexpr std::string_view kExtension = ".gguf";
constexpr size_t kPartSuffixSize = std::string_view("-00001-of-00002").size();
constexpr std::string_view kSeparators = "-./";

// "STEM.gguf" or "STEM-00001-of-00002.gguf".
struct GgufName {
  std::string_view stem;
  int num_parts = 0;  // 0 if it is not split.
};

GgufName ParseName(std::string_view file) {
  file.remove_suffix(kExtension.size());
  if (file.size() <= kPartSuffixSize) return {file};
  const std::string_view suffix = file.substr(file.size() - kPartSuffixSize);
  int part = 0;
  int count = 0;
  if (absl::SimpleAtoi(suffix.substr(1, 5), &part) && absl::SimpleAtoi(suffix.substr(10), &count) &&
      part >= 1 && part <= count && suffix == absl::StrFormat("-%05d-of-%05d", part, count)) {
    return {file.substr(0, file.size() - kPartSuffixSize), count};
  }
  return {file};
}

std::string_view BaseName(std::string_view path) { return path.substr(path.rfind('/') + 1); }

// An importance matrix is "imatrix*" or "NAME-imatrix", but "NAME-Q4_K_M-imatrix" is a model that
// was quantized with one.
bool IsImportanceMatrix(std::string_view stem) {
  const std::string name = absl::AsciiStrToLower(stem);
  if (name.starts_with("imatrix")) return true;
  const auto has_type = [&name](char bits) {
    return absl::StrContains(name, std::string{'q', bits, '_'});
  };
  return name.ends_with("imatrix") && std::ranges::none_of(std::string_view("1234568"), has_type);
}

enum class Fit { kNone, kInside, kAtEnd, kBaseName, kWholeName };

// A tag fits only between separators: F16 is not in BF16, nor Q4_K in Q4_K_M.
Fit FitOf(std::string_view tag, const GgufParts& model) {
  for (const std::string& file : model) {
    if (absl::EqualsIgnoreCase(file, tag)) return Fit::kWholeName;
    if (absl::EqualsIgnoreCase(BaseName(file), tag)) return Fit::kBaseName;
  }
  const std::string stem = absl::AsciiStrToLower(ParseName(model.front()).stem);
  const std::string wanted = absl::AsciiStrToLower(tag);
  Fit fit = Fit::kNone;
  for (size_t at = stem.find(wanted); at != std::string::npos; at = stem.find(wanted, at + 1)) {
    const size_t end = at + wanted.size();
    if (at > 0 && !absl::StrContains(kSeparators, stem[at - 1]) && stem[at - 1] != '_') continue;
    if (end == stem.size()) return Fit::kAtEnd;
    if (absl::StrContains(kSeparators, stem[end])) fit = Fit::kInside;
  }
  return fit;
}

std::vector<const GgufParts*> BestFits(std::string_view tag, const std::vector<GgufParts>& models) {
  std::vector<const GgufParts*> best;
  Fit best_fit = Fit::kInside;
  for (const GgufParts& model : models) {
    const Fit fit = tag.empty() ? Fit::kNone : FitOf(tag, model);
    if (fit < best_fit) continue;
    if (std::exchange(best_fit, fit) < fit) best.clear();
    best.push_back(&model);
  }
  return best;
}

// The last word of a model's name, if that tells it from the others; or else all of the name.
std::string_view TagOf(const GgufParts& model, const std::vector<GgufParts>& models) {
  const std::string_view stem = ParseName(model.front()).stem;
  const std::string_view word = stem.substr(stem.find_last_of(kSeparators) + 1);
  return BestFits(word, models) == std::vector{&model} ? word : model.front();
}

}  // namespace

std::vector<GgufParts> FindGgufModels(const std::set<std::string>& files) {
  // Some repositories have a model both whole and split. Whole wins.
  std::map<std::string_view, int> num_parts;
  for (const std::string& file : files) {
    if (!file.ends_with(kExtension) || !IsSafeRelativePath(file)) continue;
    const GgufName name = ParseName(file);
    const std::string_view base = BaseName(name.stem);
    if (IsImportanceMatrix(base) || absl::StrContainsIgnoreCase(base, "mmproj")) continue;
    int& count = num_parts.try_emplace(name.stem, name.num_parts).first->second;
    count = std::min(count, name.num_parts);
  }
  std::vector<GgufParts> models;
  for (const auto& [stem, count] : num_parts) {
    GgufParts& parts = models.emplace_back();
    if (count == 0) parts.push_back(absl::StrCat(stem, kExtension));
    for (int part = 1; part <= count; ++part) {
      parts.push_back(absl::StrFormat("%s-%05d-of-%05d%s", stem, part, count, kExtension));
    }
  }
  return models;
}

absl::StatusOr<GgufParts> ChooseGgufModel(std::string_view repo, std::string_view tag,
                                          const std::vector<GgufParts>& models) {
  if (models.empty()) return absl::NotFoundError(absl::StrCat(repo, " has no GGUF model"));
  const std::vector<const GgufParts*> fits = BestFits(tag, models);
  if (fits.size() == 1) return *fits.front();

  std::vector<std::string_view> tags;
  for (const GgufParts& model : models) {
    if (fits.empty() || std::ranges::count(fits, &model) > 0) tags.push_back(TagOf(model, models));
  }
  const std::string advice =
      absl::StrCat("; write ", repo, ":TAG with one of ", absl::StrJoin(tags, ", "));
  if (tag.empty())
    return absl::InvalidArgumentError(absl::StrCat(repo, " holds GGUF files", advice));
  if (fits.empty()) return absl::NotFoundError(absl::StrCat(repo, " has no ", tag, advice));
  return absl::InvalidArgumentError(absl::StrCat(tag, " fits several files of ", repo, advice));
}

std::set<std::string> ListFiles(const std::filesystem::path& folder, bool recursive) {
  std::set<std::string> files;
  std::error_code error;
  for (std::filesystem::recursive_directory_iterator entry(folder, error), end;
       !error && entry != end; entry.increment(error)) {
    if (!recursive) entry.disable_recursion_pending();
    if (std::error_code ignored; entry->is_regular_file(ignored)) {
      files.insert(entry->path().lexically_relative(folder).string());
    }
  }
  return files;
}

}  // namespace baton::hub
