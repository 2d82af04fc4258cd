// The fields and tensors that several producers write alike. Safe from any thread.
#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "kernels/formats/named_encodings.h"
#include "kernels/formats/packed_matrix.h"
#include "worker/checkpoint/config.h"
#include "worker/checkpoint/importers/importer.h"
#include "worker/checkpoint/importers/module_tensors.h"

namespace baton {

// As Encoding has it: a file's -1 for a whole row is 0.
absl::StatusOr<int> GetGroupSize(const Config& config, std::string_view key, int fallback);

// Sets the rows and columns per scale from a field such as [128, 128].
absl::Status GetBlockShape(const Config& config, std::string_view key, Scheme& scheme);

// Whether a Python regular expression matches from the start of `module`. `key` is the field that
// has the pattern, for errors.
absl::StatusOr<bool> MatchesPattern(const Config& config, std::string_view key,
                                    std::string_view pattern, std::string_view module);

// Takes scales of a type that suits the encoding, and checks their values. The strides are left to
// the caller.
absl::Status TakeScales(ModuleTensors& tensors, std::string_view suffix, const TensorShape& shape,
                        PackedTensors& packed);

// Codes as [rows][cols] and scales as [rows][groups], the way most producers store them.
absl::StatusOr<PackedTensors> TakeRowMajor(ModuleTensors& tensors, const Scheme& scheme,
                                           std::string_view codes_suffix,
                                           std::string_view scales_suffix);

// The qweight, scales and qzeros of AWQ and GPTQ, which all have the rows last.
absl::StatusOr<PackedTensors> TakeTransposed(ModuleTensors& tensors, const Scheme& scheme,
                                             CodeOrder order);

}  // namespace baton
