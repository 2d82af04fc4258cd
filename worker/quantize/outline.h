// The matrices of a layer that are quantized, by the input that they read. Pure.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kernels/backend.h"
#include "worker/checkpoint/safetensors_folder.h"
#include "worker/model/model_spec.h"
#include "worker/model/modules.h"

namespace baton {

struct Module {
  std::string name;
  WeightPart part;  // Plain, and without gaps.
  int cols = 0;
  const StoredTensor* tensor = nullptr;  // It may hold other experts too.

  int rows() const { return part.rows; }
  int64_t size() const { return int64_t{part.rows} * cols; }
};

// Modules that engines stack into one matrix.
struct Site {
  Projection projection = Projection::kQkv;
  int expert = 0;
  std::vector<Module> modules;
};

// What makes an input, in a way that can take the inverse of a scale for each of its channels.
// Either a norm or a module is named, or neither.
struct Producer {
  std::string norm;
  std::vector<std::string> plain_readers;  // Modules that read the norm too, such as a router.

  std::string module;
  int module_rows = 0;
  std::vector<int> row_of_channel;  // Several channels may come from one row.
};

struct InputGroup {
  std::vector<Site> sites;
  Producer producer;

  int cols() const { return sites.front().modules.front().cols; }
};

// A group whose producer is a module comes before that module's own group.
using LayerOutline = std::vector<InputGroup>;

// `files` are plain, and have been checked against `spec`. `names` are NamesIn them.
LayerOutline OutlineLayer(const ModelSpec& spec, const TensorNames& names,
                          const SafetensorsFolder& files, int layer);

// Null if there is none.
const Site* FindSite(const LayerOutline& outline, Projection projection, int expert);

}  // namespace baton
