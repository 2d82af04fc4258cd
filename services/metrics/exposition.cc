#include "services/metrics/exposition.h"

#include <cstddef>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "prometheus/check_names.h"

namespace baton {
namespace {

struct Family {
  std::string comments;  // The HELP and TYPE lines.
  std::string samples;
};

// The format wants all lines of a metric together, so pages are merged by family.
using Families = std::map<std::string, Family>;

// `label`, with its comma, is put first in every sample. Each has model_name, and so has braces.
Families ParseFamilies(std::string_view page, std::string_view label) {
  Families families;
  Family* family = nullptr;
  for (const std::string_view line : absl::StrSplit(page, '\n', absl::SkipEmpty())) {
    if (line.starts_with('#')) {
      const std::vector<std::string_view> words = absl::StrSplit(line, ' ');
      if (words.size() < 3) continue;
      family = &families[std::string(words[2])];
      absl::StrAppend(&family->comments, line, "\n");
    } else if (const size_t brace = line.find('{'); family != nullptr && brace != line.npos) {
      absl::StrAppend(&family->samples, line.substr(0, brace + 1), label, line.substr(brace + 1),
                      "\n");
    }
  }
  return families;
}

}  // namespace

bool IsValidMetricsPrefix(std::string_view prefix) {
  return prometheus::CheckMetricName(absl::StrCat(prefix, "name"));
}

std::string MergeMetrics(std::string_view router, const std::map<int, std::string>& workers) {
  Families merged;
  for (const auto& [index, page] : workers) {
    for (const auto& [name, family] :
         ParseFamilies(page, absl::StrCat("worker=\"", index, "\","))) {
      merged[name].comments = family.comments;
      merged[name].samples += family.samples;
    }
  }
  merged.merge(ParseFamilies(router, ""));

  std::string text;
  for (const auto& [name, family] : merged) absl::StrAppend(&text, family.comments, family.samples);
  return text;
}

}  // namespace baton
