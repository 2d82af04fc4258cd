// How a folder of safetensors files is quantized: its configuration, and the importer for it.
// Immutable; safe from any thread.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "kernels/formats/quantized_matrix.h"
#include "worker/checkpoint/config.h"
#include "worker/checkpoint/importers/importer.h"
#include "worker/checkpoint/importers/module_tensors.h"

namespace baton {

class Quantization {
 public:
  // From config.json, or from the file that a producer leaves beside it. Nothing if the model is
  // plain.
  static absl::StatusOr<std::optional<Quantization>> Read(const std::filesystem::path& folder);

  // Such as "compressed-tensors".
  const std::string& method() const { return method_; }
  // Whether `name` is the method's, or one of vLLM's for a kernel that reads it.
  bool IsCalled(std::string_view name) const;
  // All that decides how the tensors are decoded.
  std::string Describe() const;

  // What the configuration alone says of a module, for weights that have no tensors to say more.
  absl::StatusOr<std::optional<Scheme>> PredictScheme(const ModuleName& module) const;

  // `name` is that of the module's codes, for errors.
  absl::StatusOr<std::shared_ptr<const QuantizedMatrix>> Import(std::string_view name,
                                                                ModuleTensors& tensors) const;

 private:
  Quantization(std::string method, const Importer& importer, Config config)
      : method_(std::move(method)), importer_(&importer), config_(std::move(config)) {}

  std::string method_;
  const Importer* importer_;
  Config config_;
};

// The tensor that holds the module's weight or its codes, whoever wrote it; null if there is none.
const StoredTensor* FindWeight(const SafetensorsFolder& files, std::string_view module);

}  // namespace baton
