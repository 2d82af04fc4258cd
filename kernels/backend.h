// The one interface between the model and a device.
//
// A back end has one stream. Ops and copies only enqueue on it, in order: they do not allocate
// device memory, wait or read back, so a step can be captured as a graph. Whatever can be refused
// is refused by Prepare, Allocate or LoadWeight; a device failure after that aborts the process.
//
// One thread at a time may call a back end. It must outlive its buffers, events and graphs, and
// they must outlive the work enqueued on them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/adapter_ops.h"
#include "kernels/collective.h"
#include "kernels/formats/quantized_matrix.h"
#include "kernels/ops.h"
#include "kernels/tensor.h"

namespace baton {

class LatentOps;
class MixtureOps;
class QuantizerOps;

// Owns uninitialised memory, aligned to 256 bytes.
using Buffer = std::unique_ptr<void, std::function<void(void*)>>;

struct DeviceInfo {
  std::string name;  // For logs, such as "NVIDIA H100 80GB HBM3" or "CPU (AVX2, 8 threads)".
  // Whether device memory is the host's. Launches are then free, and padding a batch is not.
  bool is_host = false;
};

struct MemoryInfo {
  size_t total_bytes = 0;
  size_t free_bytes = 0;
  // All that this process holds on the device, the runtime's own memory included.
  size_t used_bytes = 0;
};

// The shapes that a back end's ops will be given.
struct OpShapes {
  // The 16-bit type that weights and activations have on a GPU. The CPU computes in float, and
  // keeps each weight in the type that it came in.
  DType dtype = DType::kBF16;
  int num_heads = 0;
  int num_kv_heads = 0;
  int head_dim = 0;
  int max_num_tokens = 0;
  int max_num_seqs = 0;
  // Whether each token's results must have the same bits in every batch: alone or not, decoded or
  // in any chunk of a prompt.
  bool batch_invariant = false;
  // Whether the KV cache is DType::kFp8, and not of the activations' type.
  bool fp8_kv_cache = false;
  // Whether attention is LatentOps', so that the heads above do not count.
  bool latent_attention = false;
};

// Rows of a weight in host memory, at any alignment; usually a range of a mapped file.
struct WeightPart {
  // If null, the part is filled with small random values that depend on `random_seed`.
  const void* data = nullptr;
  DType dtype = DType::kF32;
  int rows = 0;
  // Elements from one row, and from one column, to the next. These express a shard's slice and a
  // transposed tensor.
  int64_t row_stride = 0;
  int64_t col_stride = 1;
  uint64_t random_seed = 0;
  // If set, it holds the part, and only `rows` of the fields above counts.
  std::shared_ptr<const QuantizedMatrix> quantized;
};

// The standard deviation of a random part.
inline constexpr float kRandomWeightStddev = 0.02F;

// A weight is its parts stacked, such as the query, key and value projections. Parts may differ in
// their encodings, and plain ones may stand beside quantized ones.
struct WeightSource {
  std::vector<WeightPart> parts;
  int cols = 0;
  // The first half of the rows gates the second; see LinearArgs.
  bool gated = false;
  // Embed will read it, and perhaps Linear too.
  bool is_table = false;
  // If not 0, the rows are those of so many experts, and only MixtureOps will read them.
  int num_experts = 0;
};

struct LoadedWeight {
  Weight weight;
  Buffer storage;
  size_t size_bytes = 0;
};

// Whole 4-byte words, between the device's memory and some from AllocateHost.
struct HostCopy {
  void* to = nullptr;
  const void* from = nullptr;
  size_t bytes = 0;
};

// Work for the host in the middle of a stream. Some thread calls `function` once the inputs have
// been copied to the host. It may not use the back end.
struct HostCall {
  void (*function)(void*) = nullptr;
  void* argument = nullptr;
  HostCopy inputs[4];
};

// A point in the stream.
class Event {
 public:
  virtual ~Event() = default;
  // Moves the point to the end of what has been enqueued.
  virtual void Record() = 0;
  // Sleeps until the stream has passed the point; returns at once if it was never recorded. Any
  // thread may wait, provided that the event is not recorded again meanwhile.
  virtual void Wait() = 0;
};

// Captured ops, with their arguments.
class Graph {
 public:
  virtual ~Graph() = default;
  virtual void Launch() = 0;
};

// Copies KV blocks beside the stream, neither waiting for its work nor delaying it. For one thread
// at a time, which need not be the back end's. Nothing on the stream may still write the blocks
// that it reads, or use the ones that it writes.
class BlockCopier {
 public:
  virtual ~BlockCopier() = default;
  // Makes the calling thread able to use the device's memory, as libraries such as UCX need.
  virtual void AttachThread() = 0;
  // Returns when the copy is complete.
  virtual void Copy(const CopyBlocksArgs& args) = 0;
};

class Backend {
 public:
  virtual ~Backend() = default;

  virtual DeviceInfo device() const = 0;
  virtual MemoryInfo memory() const = 0;

  // Refuses shapes that the kernels cannot run, and reserves their workspace. Called once, before
  // everything below.
  virtual absl::Status Prepare(const OpShapes& shapes) = 0;
  virtual DType activation_dtype() const = 0;
  virtual DType kv_dtype() const { return activation_dtype(); }

  virtual absl::StatusOr<Buffer> Allocate(size_t bytes) = 0;
  // Host memory that the copies below can use without waiting (pinned, on a GPU).
  virtual absl::StatusOr<Buffer> AllocateHost(size_t bytes) = 0;
  // Converts and lays out a weight for Linear and Embed. The source is not read after it returns.
  virtual absl::StatusOr<LoadedWeight> LoadWeight(const WeightSource& source) = 0;

  // The host memory must stay valid and untouched until the stream has passed the copy.
  virtual void CopyToDevice(void* device, const void* host, size_t bytes) = 0;
  virtual void CopyToHost(void* host, const void* device, size_t bytes) = 0;
  virtual void Zero(void* device, size_t bytes) = 0;
  virtual void CopyBlocks(const CopyBlocksArgs& args) = 0;
  virtual std::unique_ptr<BlockCopier> CreateBlockCopier() = 0;
  // This rank's end of a group, not yet joined. It does not wait for the other ranks.
  virtual absl::StatusOr<std::unique_ptr<Collective>> CreateCollective(
      const CollectiveOptions& /*options*/) {
    return absl::UnimplementedError("this back end cannot be one of several ranks");
  }
  // The first begins a call when the stream gets here, and the stream goes on. The second holds
  // the stream until the call has returned, and copies its result to the device. They alternate.
  // A back end that is the host itself lacks them.
  virtual void StartHostCall(const HostCall& /*call*/) { std::abort(); }
  virtual void FinishHostCall(const HostCopy& /*result*/) { std::abort(); }
  virtual std::unique_ptr<Event> CreateEvent() = 0;
  // Sleeps until the stream is empty.
  virtual void Synchronize() = 0;
  // Records the ops that `enqueue` calls, without running them. Run them once beforehand, so that
  // libraries have loaded their kernels.
  virtual std::unique_ptr<Graph> Capture(absl::FunctionRef<void()> enqueue) = 0;

  // The ops; ops.h and adapter_ops.h say what they compute.
  virtual void Embed(const EmbedArgs& args) = 0;
  virtual void AddNorm(const AddNormArgs& args) = 0;
  virtual void Linear(const LinearArgs& args) = 0;
  virtual void RopeStore(const RopeStoreArgs& args) = 0;
  // Divides a batch's attention among the device's cores. Once per step, before any Attention.
  virtual void PlanAttention(const Batch& batch) = 0;
  virtual void Attention(const AttentionArgs& args) = 0;
  virtual void Sample(const SampleArgs& args) = 0;
  virtual void Adapt(const AdaptArgs& args) = 0;
  virtual void Activate(const ActivateArgs& args) = 0;

  // The families of ops that only some callers need, each with a header of its name. They enqueue
  // on the same stream, and last as long as the back end. Null where it lacks them.
  virtual MixtureOps* mixture_ops() { return nullptr; }
  virtual LatentOps* latent_ops() { return nullptr; }
  virtual QuantizerOps* quantizer_ops() { return nullptr; }
};

}  // namespace baton
