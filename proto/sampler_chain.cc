#include "proto/sampler_chain.h"

#include <algorithm>
#include <limits>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "proto/check_range.h"

namespace baton {
namespace {

absl::Status CheckNumbers(const v1::SamplerChain& chain) {
  for (const auto& [name, value] : chain.numbers()) {
    if (FindSamplerNumber(name) != nullptr) continue;
    return absl::InvalidArgumentError(
        absl::StrCat("this worker has no sampler that takes ", name.substr(0, 64)));
  }
  // In the table's order, so that the same fault is always the one named.
  for (const SamplerNumber& number : kSamplerNumbers) {
    ABSL_RETURN_IF_ERROR(
        CheckRange(number.name, NumberOf(chain, number.name), number.low, number.high));
  }
  // Front ends send whatever the sliders of a sampler that is off were left at.
  if (NumberOf(chain, "dry_multiplier") > 0) {
    ABSL_RETURN_IF_ERROR(CheckRange("dry_base", NumberOf(chain, "dry_base"), 1.0));
  }
  if (const double least = NumberOf(chain, "dynatemp_min");
      least > NumberOf(chain, "dynatemp_max")) {
    return absl::InvalidArgumentError(
        absl::StrCat("dynatemp_min is ", least, ", which is more than dynatemp_max"));
  }
  return CheckRange("mirostat_mu", chain.mirostat_mu(), std::numeric_limits<float>::lowest());
}

absl::Status CheckStages(const v1::SamplerChain& chain) {
  if (chain.stages().empty()) return absl::OkStatus();
  int64_t num_known = 0;
  for (int stage = 0; stage < std::ssize(kStageNames); ++stage) {
    const auto count = std::ranges::count(chain.stages(), stage);
    num_known += count;
    if (count == 1 || (count == 0 && stage >= kNumRequiredStages)) continue;
    return absl::InvalidArgumentError(absl::StrCat("sampler_priority must list each of the ",
                                                   kNumRequiredStages, " stages once, but has ",
                                                   kStageNames[stage], " ", count, " times"));
  }
  if (chain.stages_size() == num_known) return absl::OkStatus();
  return absl::InvalidArgumentError("sampler_priority has a stage that does not exist");
}

}  // namespace

const SamplerNumber* FindSamplerNumber(std::string_view name) {
  const SamplerNumber* found = std::ranges::find(kSamplerNumbers, name, &SamplerNumber::name);
  return found == std::end(kSamplerNumbers) ? nullptr : found;
}

double NumberOf(const v1::SamplerChain& chain, std::string_view name) {
  const SamplerNumber* number = FindSamplerNumber(name);
  CHECK(number != nullptr) << name << " is not in kSamplerNumbers";
  const auto given = chain.numbers().find(name);
  return given == chain.numbers().end() ? number->unset : given->second;
}

std::vector<int32_t> OrderOf(const v1::SamplerChain& chain) {
  std::vector<int32_t> order(chain.stages().begin(), chain.stages().end());
  auto next = order.begin();
  for (const SamplerStage& stage : kSamplerStages) {
    const auto listed = std::ranges::find(order, stage.number);
    next = std::next(listed != order.end() ? listed : order.insert(next, stage.number));
  }
  return order;
}

absl::Status CheckSamplerChain(const v1::SamplerChain& chain) {
  ABSL_RETURN_IF_ERROR(CheckNumbers(chain));
  return CheckStages(chain);
}

}  // namespace baton
