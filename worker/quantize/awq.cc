#include "worker/quantize/awq.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status_macros.h"
#include "kernels/float16.h"
#include "worker/quantize/rounding.h"

namespace baton {
namespace {

using Scales = std::vector<float>;

constexpr int kNumStrengths = 20;
// A channel that the text leaves idle may be busy with another text.
constexpr double kLeastRelativeEnergy = 1e-3;

// Each channel's energy over the median. Channels that must share a scale get their average.
std::vector<double> Normalize(std::vector<double> energies, const Producer& producer) {
  if (!producer.module.empty()) {
    std::vector<double> of_row(producer.module_rows);
    for (size_t i = 0; i < energies.size(); ++i) of_row[producer.row_of_channel[i]] += energies[i];
    for (size_t i = 0; i < energies.size(); ++i) energies[i] = of_row[producer.row_of_channel[i]];
  }
  std::vector<double> sorted = energies;
  std::ranges::sort(sorted);
  const double median = sorted[sorted.size() / 2];
  for (double& energy : energies) {
    energy = median > 0 ? std::max(energy / median, kLeastRelativeEnergy) : 1;
  }
  return energies;
}

// No scaling, and then inputs^strength / weights^(1 - strength), for their root mean squares.
std::vector<Scales> MakeCandidates(const std::vector<double>& inputs,
                                   const std::vector<double>& weights) {
  std::vector<Scales> candidates = {Scales(inputs.size(), 1)};
  for (int step = 0; step < kNumStrengths; ++step) {
    const double strength = static_cast<double>(step) / kNumStrengths;
    Scales& scales = candidates.emplace_back(inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) {
      scales[i] = static_cast<float>(std::pow(inputs[i], strength / 2) /
                                     std::pow(weights[i], (1 - strength) / 2));
    }
    const auto [least, most] = std::ranges::minmax(scales);
    for (float& scale : scales) scale /= std::sqrt(least * most);
  }
  return candidates;
}

class LayerQuantizer {
 public:
  LayerQuantizer(const Rounding& rounding, float gain_offset, Calibration& calibration,
                 Device& device, ModelWriter& writer)
      : rounding_(rounding),
        gain_offset_(gain_offset),
        calibration_(calibration),
        device_(device),
        writer_(writer) {}

  absl::Status Quantize(const InputGroup& group, const LayerOutline& outline) {
    Workbench bench(device_);
    ABSL_ASSIGN_OR_RETURN(adjustments_.gram, calibration_.GramOf(group, outline, bench));
    ABSL_ASSIGN_OR_RETURN(const std::vector<float> inputs,
                          ReadGramDiagonal(adjustments_.gram, group, device_));
    const Producer& producer = group.producer;
    Scales scales;
    if (!producer.norm.empty() || !producer.module.empty()) {
      ABSL_ASSIGN_OR_RETURN(scales, Search(group, {inputs.begin(), inputs.end()}));
      ABSL_RETURN_IF_ERROR(producer.norm.empty() ? FoldIntoRows(producer, scales)
                                                 : FoldIntoNorm(producer, scales));
    }
    ABSL_ASSIGN_OR_RETURN(adjustments_.col_scales, bench.Upload(scales));
    for (const Site& site : group.sites) {
      ABSL_RETURN_IF_ERROR(RoundSite(site, rounding_, adjustments_, device_, writer_));
    }
    return absl::OkStatus();
  }

 private:
  absl::StatusOr<Scales> Search(const InputGroup& group, const std::vector<double>& inputs) {
    ABSL_ASSIGN_OR_RETURN(const std::vector<double> weights, ColumnEnergies(group));
    const std::vector<Scales> candidates =
        MakeCandidates(Normalize(inputs, group.producer), Normalize(weights, group.producer));
    std::vector<double> losses(candidates.size());
    for (const Site& site : group.sites) {
      const double share = calibration_.ShareOf(site);
      if (share == 0) continue;
      for (const Module& module : site.modules) {
        ABSL_RETURN_IF_ERROR(AddLosses(module, share, candidates, losses));
      }
    }
    return candidates[std::ranges::min_element(losses) - losses.begin()];
  }

  // Every module counts alike, whatever its size.
  absl::StatusOr<std::vector<double>> ColumnEnergies(const InputGroup& group) {
    std::vector<double> total(group.cols());
    for (const Site& site : group.sites) {
      for (const Module& module : site.modules) {
        Workbench bench(device_);
        ABSL_ASSIGN_OR_RETURN(const View weights, bench.Upload(module.part, module.cols));
        ABSL_ASSIGN_OR_RETURN(const std::vector<float> energies,
                              bench.RowDots(weights.Transposed(), weights.Transposed()));
        const double sum = std::accumulate(energies.begin(), energies.end(), 0.0);
        for (size_t i = 0; i < total.size() && sum > 0; ++i) total[i] += energies[i] / sum;
      }
    }
    return total;
  }

  // A loss is the error of the module's outputs, relative to their size.
  absl::Status AddLosses(const Module& module, double share, const std::vector<Scales>& candidates,
                         std::vector<double>& losses) {
    Workbench bench(device_);
    ABSL_ASSIGN_OR_RETURN(const View weights, bench.Upload(module.part, module.cols));
    ABSL_ASSIGN_OR_RETURN(const View errors, bench.Empty(weights.rows, weights.cols));
    ABSL_ASSIGN_OR_RETURN(float* scales, bench.Array<float>(weights.cols));
    ABSL_ASSIGN_OR_RETURN(const double whole, bench.OutputEnergy(weights, adjustments_.gram));
    for (size_t i = 0; i < candidates.size() && whole > 0; ++i) {
      bench.Write(scales, candidates[i]);
      ABSL_ASSIGN_OR_RETURN(const Rounding rounding,
                            FitRounding(rounding_, {&weights, 1}, scales, device_));
      bench.Run(RoundArgs{.weights = weights,
                          .rounding = rounding,
                          .col_scales = scales,
                          .errors = errors.floats()});
      ABSL_ASSIGN_OR_RETURN(const double lost, bench.OutputEnergy(errors, adjustments_.gram));
      losses[i] += share * lost / whole;
      ABSL_RETURN_IF_ERROR(writer_.Check());
    }
    return absl::OkStatus();
  }

  absl::Status FoldIntoRows(const Producer& producer, const Scales& scales) {
    Scales& of_rows = adjustments_.row_scales[producer.module];
    of_rows.assign(producer.module_rows, 1);
    for (size_t i = 0; i < scales.size(); ++i) of_rows[producer.row_of_channel[i]] = 1 / scales[i];
    return ScaleIfPresent(producer.module + ".bias", of_rows, 1);
  }

  // The new gains are rounded to their type, so the scales become the ones that they undo exactly.
  absl::Status FoldIntoNorm(const Producer& producer, Scales& scales) {
    const StoredTensor& gains = *writer_.source().Find(producer.norm + ".weight");
    const DType dtype = PlainType(gains).value_or(DType::kF32);
    ABSL_RETURN_IF_ERROR(writer_.Rewrite(gains, [&](int64_t i, float stored) {
      const float gain = stored + gain_offset_;
      float rounded = 0;
      StoreElement(&rounded, dtype, 0, gain / scales[i] - gain_offset_);
      rounded = LoadElement(&rounded, dtype, 0);
      const float scale = gain / (rounded + gain_offset_);
      scales[i] = std::isnormal(scale) ? scale : 1;
      return std::isnormal(scale) ? rounded : stored;
    }));
    ABSL_RETURN_IF_ERROR(ScaleIfPresent(producer.norm + ".bias", scales, -1));
    for (const std::string& reader : producer.plain_readers) {
      ABSL_RETURN_IF_ERROR(ScaleIfPresent(reader + ".weight", scales, 1));
    }
    return absl::OkStatus();
  }

  // Multiplies each of the tensor's rows by a power of the scales.
  absl::Status ScaleIfPresent(const std::string& name, const Scales& scales, float power) {
    const StoredTensor* tensor = writer_.source().Find(name);
    if (tensor == nullptr) return absl::OkStatus();
    if (!PlainType(*tensor) || tensor->shape.empty() ||
        tensor->shape.back() != std::ssize(scales)) {
      return absl::InvalidArgumentError("tensor " + name + " does not suit its module");
    }
    return writer_.Rewrite(*tensor, [&](int64_t i, float value) {
      return value * std::pow(scales[i % scales.size()], power);
    });
  }

  const Rounding rounding_;
  const float gain_offset_;
  Calibration& calibration_;
  Device& device_;
  ModelWriter& writer_;
  Adjustments adjustments_;
};

}  // namespace

absl::Status QuantizeWithAwq(const LayerOutline& outline, const Rounding& rounding,
                             float gain_offset, Calibration& calibration, Device& device,
                             ModelWriter& writer) {
  LayerQuantizer quantizer(rounding, gain_offset, calibration, device, writer);
  for (const InputGroup& group : outline) ABSL_RETURN_IF_ERROR(quantizer.Quantize(group, outline));
  return absl::OkStatus();
}

}  // namespace baton
