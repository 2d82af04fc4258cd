// What a producer of quantized safetensors checkpoints needs to be read: one Importer in a file of
// its own, and a row in quantization.cc's table. Safe from any thread.
#pragma once

#include <memory>
#include <optional>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "kernels/formats/encoding.h"
#include "kernels/formats/packed_matrix.h"
#include "worker/checkpoint/config.h"
#include "worker/checkpoint/importers/module_tensors.h"

namespace baton {

// What a configuration says of one module's weight.
struct Scheme {
  // Where scales may be any kind of float, their tensor's type overrides the one here.
  Encoding encoding;
  // 0 if all rows share their scales.
  int rows_per_scale = 1;
  // Whether a tensor must say which group each column is in.
  bool act_order = false;
};

// `config` is config.json's quantization_config, or what stands for it.
class Importer {
 public:
  // Refuses what would change the result even of modules that are plain.
  virtual absl::Status Check(const Config& /*config*/) const { return absl::OkStatus(); }

  // How the module is quantized if it is; nothing if the configuration has no scheme for it.
  virtual absl::StatusOr<std::optional<Scheme>> SchemeOf(const Config& config,
                                                         const ModuleName& module) const = 0;

  // Finds the module's tensors, and checks them against the scheme.
  virtual absl::StatusOr<std::shared_ptr<const QuantizedMatrix>> Import(
      const Config& config, const Scheme& scheme, ModuleTensors& tensors) const = 0;

 protected:
  ~Importer() = default;
};

// For the formats that PackedTensors can describe, which are all but E8P.
class PackedImporter : public Importer {
 public:
  absl::StatusOr<std::shared_ptr<const QuantizedMatrix>> Import(
      const Config& config, const Scheme& scheme, ModuleTensors& tensors) const final {
    ABSL_ASSIGN_OR_RETURN(PackedTensors packed, Read(config, scheme, tensors));
    return MakePackedMatrix(std::move(packed));
  }

  virtual absl::StatusOr<PackedTensors> Read(const Config& config, const Scheme& scheme,
                                             ModuleTensors& tensors) const = 0;

 protected:
  ~PackedImporter() = default;
};

const Importer& AwqImporter();
const Importer& CompressedTensorsImporter();
const Importer& FourOverSixImporter();
const Importer& Fp8Importer();
const Importer& GptqImporter();
const Importer& ModelOptImporter();
const Importer& QuipImporter();

}  // namespace baton
