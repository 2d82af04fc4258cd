// What an operator can choose about an engine. Each field is the command-line flag of that name.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "kernels/tensor.h"

namespace baton {

enum class DeviceKind : uint8_t { kAuto, kCpu, kCuda };
enum class LoadFormat : uint8_t {
  kAuto,   // The checkpoint's weights.
  kDummy,  // Random weights, from config.json alone.
};

// What a worker is for. Only routers act on it: every worker can do all the work.
enum class WorkerRole : uint8_t { kBoth, kPrefill, kDecode };

// Engine::Create checks every field, and chooses a value for each one that is unset.
struct EngineOptions {
  // Or a .gguf file.
  std::filesystem::path model_folder;
  // Empty is the name of the folder.
  std::string served_model_name;
  // The text of a Jinja template that replaces the model's own.
  std::string chat_template;
  LoadFormat load_format = LoadFormat::kAuto;

  // kAuto is CUDA if there is a usable GPU.
  DeviceKind device = DeviceKind::kAuto;
  int device_index = 0;
  // Unset is the checkpoint's 16-bit type, or bfloat16 if it has none. The CPU computes in float.
  std::optional<DType> dtype;
  // "fp8" quantizes a plain checkpoint as it loads; with LoadFormat::kDummy, any encoding's name
  // gives random weights in it. Empty is as the files say.
  std::string quantization;
  // Of the CPU back end, over all of a host's ranks; 0 is one per core.
  int threads = 0;
  // How many of each layer's experts run on the CPU beside a GPU: a number, "all", or "auto" for
  // those that the GPU has no room for.
  std::string cpu_experts = "0";

  // The processes that share the model, each on a GPU of its own.
  int tensor_parallel_size = 1;
  // The hosts that they are spread over, and which of them this one is.
  int nnodes = 1;
  int node_rank = 0;
  // Where the first host waits for the others.
  std::string master_addr = "127.0.0.1";
  int master_port = 29501;
  // Seconds of silence after which a rank counts as frozen, which ends its group.
  double rank_timeout = 10;
  // BATON_SHARE_GPU: a host's ranks all use one GPU and divide its memory. For tests; it is slow.
  bool share_gpu = false;

  // Unset is the model's own limit, or what the KV cache holds if that is less.
  std::optional<int> max_model_len;
  // Unset is 256 on a GPU and 64 on the CPU.
  std::optional<int> max_num_seqs;
  // The token budget of one step. Unset is 8,192 on a GPU and 512 on the CPU.
  std::optional<int> max_num_batched_tokens;
  // The share of a GPU's memory that this process may hold.
  double gpu_memory_utilization = 0.9;
  // The size of the KV cache. Unset is as large as memory allows.
  std::optional<int64_t> kv_cache_tokens;
  // --kv-cache-dtype fp8
  bool fp8_kv_cache = false;
  bool enable_prefix_caching = true;
  // Launches every op by itself, instead of replaying graphs.
  bool enforce_eager = false;
  // A token's logits have the same bits whatever its batch, its chunking and its source.
  bool deterministic = false;
  // JSON, as speculative_config.h reads it. Empty is no speculative decoding.
  std::string speculative_config;
  // The folder or .gguf file of the draft model that it names.
  std::filesystem::path draft_model_folder;
  // GiB of pinned host memory that keep blocks evicted from the KV cache; 0 is none.
  double swap_space = 0;
  // Seconds after which a step counts as stuck, which ends the process.
  double step_timeout = 120;
  // Seconds of CPU time in which a grammar must compile.
  double grammar_timeout = 10;

  // Each is NAME=FOLDER.
  std::vector<std::string> lora_modules;
  // The one folder from which adapters may be loaded at run time. Empty is none.
  std::string lora_dir;
  // Only asks that one of those two be set.
  bool enable_lora = false;
  // Slots on the device, and so adapters in one step.
  int max_loras = 8;
  // Unset is the highest rank in lora_modules, and at least 16.
  std::optional<int> max_lora_rank;

  WorkerRole role = WorkerRole::kBoth;
  // The address that the worker's servers listen on. On a loopback one, so does its KV transport.
  std::string host = "127.0.0.1";
  // MiB of device memory through which KV blocks pass to and from other workers; 0 turns hand-off
  // off. Unset is chosen for the device.
  std::optional<int> handoff_buffer_mb;
  // Seconds for which a hand-off may make no progress, or its blocks wait for their sequence.
  double handoff_timeout = 5;

  int num_adapter_slots() const { return lora_modules.empty() && lora_dir.empty() ? 0 : max_loras; }
  int ranks_per_host() const { return tensor_parallel_size / nnodes; }
  int gpus_per_host() const { return share_gpu ? 1 : ranks_per_host(); }
};

}  // namespace baton
