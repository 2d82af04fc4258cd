#include "worker/model/weight_plan.h"

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace baton {
namespace {

// In floats. Gives each vector the alignment of a buffer of its own.
constexpr size_t kVectorAlignment = 64;
// It holds every decoded value exactly.
constexpr DType kDecodedDType = DType::kF32;

// Where the module keeps the outputs that this rank holds.
std::vector<int> StoredRows(const ModuleRows& module) {
  std::vector<int> rows;
  for (const Range held : module.held) {
    for (int row = held.first; row < held.end(); ++row) {
      rows.push_back(module.order.empty() ? row : module.order[row]);
    }
  }
  return rows;
}

}  // namespace

std::vector<ModuleRows> Stack(const std::vector<std::string>& names,
                              const std::vector<Axis>& outputs) {
  std::vector<ModuleRows> modules;
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (i < names.size()) modules.push_back({.name = names[i]});
    ModuleRows& module = modules.back();
    const Range held = {module.rows + outputs[i].held.first, outputs[i].held.count};
    if (!module.held.empty() && module.held.back().end() == held.first) {
      module.held.back().count += held.count;
    } else {
      module.held.push_back(held);
    }
    module.rows += outputs[i].size;
  }
  return modules;
}

void WeightPlan::AddMatrix(WeightSource source, Weight& destination) {
  matrices_.push_back({std::move(source), &destination});
}

void WeightPlan::AddPlainMatrix(WeightSource source, Weight& destination, Rewrite rewrite) {
  Entry entry = {.source = std::move(source), .destination = &destination, .is_plain = true};
  entry.rewrites.emplace_back([](WeightSource& stored, PartStorage& storage) {
    for (WeightPart& part : stored.parts) {
      part = MakePlain(part, stored.cols, kDecodedDType, storage);
    }
  });
  if (rewrite != nullptr) entry.rewrites.push_back(std::move(rewrite));
  matrices_.push_back(std::move(entry));
}

absl::Status WeightPlan::AddLinear(const std::vector<ModuleRows>& modules, Axis inputs,
                                   LinearKind kind, LinearWeights& destination) {
  Entry entry = {{.cols = inputs.held.count, .gated = kind.gated}, &destination.weight};
  std::vector<WeightPart>& parts = entry.source.parts;
  for (const ModuleRows& module : modules) {
    const MatrixShape shape = {module.rows, inputs.size, kind.transposed};
    ABSL_ASSIGN_OR_RETURN(const WeightPart whole, checkpoint_.GetMatrix(module.name, shape));
    if (module.order.empty()) {
      for (const Range rows : module.held) {
        parts.push_back(Slice(whole, inputs.size, rows, inputs.held));
      }
      continue;
    }
    const WeightPart all_rows = Slice(whole, inputs.size, {0, module.rows}, inputs.held);
    std::vector<int> rows = StoredRows(module);
    // Until then, a part of the right size stands in.
    parts.push_back(Slice(whole, inputs.size, {0, static_cast<int>(rows.size())}, inputs.held));
    entry.rewrites.emplace_back([all_rows, rows = std::move(rows), index = parts.size() - 1](
                                    WeightSource& source, PartStorage& storage) {
      source.parts[index] = PickRows(all_rows, source.cols, rows, storage);
    });
  }
  matrices_.push_back(std::move(entry));
  return kind.bias ? AddVector(modules, ".bias", 0, destination.bias) : absl::OkStatus();
}

absl::Status WeightPlan::AddVector(std::span<const ModuleRows> modules, std::string_view suffix,
                                   float offset, const float*& destination) {
  vectors_.emplace_back(&destination, vector_values_.size());
  for (const ModuleRows& module : modules) {
    ABSL_ASSIGN_OR_RETURN(const std::vector<float> whole,
                          checkpoint_.GetVector(absl::StrCat(module.name, suffix), module.rows));
    for (const int row : StoredRows(module)) vector_values_.push_back(whole[row] + offset);
  }
  vector_values_.resize(RoundUp(vector_values_.size(), kVectorAlignment));
  return absl::OkStatus();
}

size_t WeightPlan::Bytes(std::optional<DType> plain_dtype) const {
  size_t bytes = vector_values_.size() * sizeof(float);
  for (const Entry& entry : matrices_) {
    for (WeightPart part : entry.source.parts) {
      if (entry.is_plain && part.quantized != nullptr) {
        part = {.dtype = kDecodedDType, .rows = part.rows};
      }
      bytes += EstimateBytes(part, entry.source.cols, plain_dtype.value_or(part.dtype));
    }
  }
  return bytes;
}

absl::Status WeightPlan::Upload(Backend& backend, WeightStorage& storage) {
  for (Entry& planned : matrices_) {
    Entry entry = std::move(planned);  // A quantized part may hold memory of its own.
    PartStorage copies;
    for (const Rewrite& rewrite : entry.rewrites) rewrite(entry.source, copies);
    ABSL_ASSIGN_OR_RETURN(LoadedWeight loaded, backend.LoadWeight(entry.source));
    *entry.destination = loaded.weight;
    storage.buffers.push_back(std::move(loaded.storage));
    storage.size_bytes += loaded.size_bytes;
  }
  if (vectors_.empty()) return absl::OkStatus();

  const size_t bytes = vector_values_.size() * sizeof(float);
  ABSL_ASSIGN_OR_RETURN(Buffer buffer, backend.Allocate(bytes));
  backend.CopyToDevice(buffer.get(), vector_values_.data(), bytes);
  backend.Synchronize();
  for (const auto& [destination, offset] : vectors_) {
    *destination = static_cast<const float*>(buffer.get()) + offset;
  }
  storage.buffers.push_back(std::move(buffer));
  storage.size_bytes += bytes;
  return absl::OkStatus();
}

}  // namespace baton
