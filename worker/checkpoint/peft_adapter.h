// A LoRA adapter as PEFT saves it. Safe from any thread.
#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "worker/checkpoint/files.h"

namespace baton {

struct PeftAdapter {
  // It adds scale * B * A to a matrix of [b.rows, inputs].
  struct Module {
    WeightPart a;  // [rank, inputs]
    WeightPart b;  // [outputs, rank]
    int inputs = 0;
    float scale = 0;

    int rank() const { return a.rows; }
  };

  MappedFile file;  // What the modules point into.
  // By their names in the base model, such as "model.layers.0.self_attn.q_proj".
  std::map<std::string, Module> modules;
  // Of all that decides what it computes, in hexadecimal.
  std::string digest;
};

// Refuses, by name, each setting and tensor that is more than plain LoRA.
absl::StatusOr<PeftAdapter> ReadPeftAdapter(const std::filesystem::path& folder);

}  // namespace baton
