// Runs planned steps on a device, without waiting for them.
//
// Each running sequence has a row of the token table, in device memory. Sampling appends to the row
// and the next step reads from it, so a step can be launched before the host has seen its input.
//
// Called by the thread that drives the back end. The back end and the decoder must outlive it.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "worker/engine/engine_options.h"
#include "worker/engine/step_inputs.h"
#include "worker/model/decoder.h"
#include "worker/scheduler/sequence.h"

namespace baton {

// One step runs while the next is prepared; a third would only make newcomers wait longer.
inline constexpr int kMaxStepsInFlight = 2;

// The batch sizes that have a graph, in rising order. The last is max_num_seqs.
std::vector<int> GraphBatchSizes(int max_num_seqs);
// How many graphs a GPU captures.
int CountGraphs(const EngineOptions& options, const DecoderLimits& limits);

// What one block of the KV cache takes, over all layers.
size_t KvBlockBytes(const ModelSpec& spec, DType dtype);

// A step as the device needs it, which is the same for every rank of a group. It owns no data.
struct StepCommand {
  // The tokens of a sequence that the step admits, or a draft.
  struct Upload {
    int row = 0;
    std::span<const int32_t> tokens;
    int position = 0;
  };

  std::span<const TierCopy> spills;
  std::span<const TierCopy> restores;
  std::vector<Upload> uploads;
  // Without sequences if the step only copies.
  StepShape shape;
  int num_samples = 0;
  // What PackStep wrote and returned.
  std::span<const std::byte> inputs;
  SamplingLayout sampling;
};

class Executor {
 public:
  // Allocates all but the KV cache. `limits` are the decoder's, and `spec` its shard's.
  static absl::StatusOr<std::unique_ptr<Executor>> Create(const ModelSpec& spec,
                                                          const DecoderLimits& limits,
                                                          Backend& backend, Decoder& decoder);
  // Waits for the steps in flight.
  ~Executor();

  // These are for start-up: they need an idle device, and spoil the cache and the rows.

  // Replaces the cache, and drops the graphs, which hold its address.
  absl::Status AllocateKvCache(int num_blocks);
  // The pinned memory that the plans' host slots refer to. After AllocateKvCache.
  absl::Status AllocateHostTier(int num_slots);
  // Run steps of every order of size, so that libraries load their kernels and take their memory.
  // One block of cache is enough.
  void WarmUpPrefill();
  void WarmUpDecode();
  // From now on, a step in which every sequence has one token, and perhaps a draft, replays a
  // graph. After WarmUpDecode.
  void CaptureGraphs();

  // Prepares a step that has just been planned, which must be launched next.
  StepCommand Pack(const StepPlan& plan);
  // Enqueues a step, packed here or on rank 0. The command is not read afterwards. A step with
  // masks stops before its sampling, and no other may be launched until that has been.
  void Launch(const StepCommand& step);
  // Where the masks of such a step are to be written, while its forward pass runs. Empty if the
  // last step waits for none.
  std::span<uint32_t> due_masks() const { return unsampled_.masks; }
  void LaunchSampling();
  // Enqueues the copy of this rank's image of an adapter, which must stay valid until it is done.
  void FillSlot(int slot, std::string_view image) { decoder_.FillSlot(slot, image); }
  // The end of the oldest step in flight.
  Event& oldest_step() { return *staging_[num_finished_ % kMaxStepsInFlight].done; }
  // Once that has been waited for: a result for each sample of the step's entries, valid
  // until the next Launch.
  std::span<const SampleResult> Finish();

  int64_t num_launched() const { return num_launched_; }
  int64_t num_finished() const { return num_finished_; }
  const KvPool& kv_pool() const { return kv_pool_; }

 private:
  // The host's side of one step in flight.
  struct Staging {
    Buffer tokens;  // Of the uploads.
    Buffer inputs;
    Buffer results;
    int num_results = 0;
    std::unique_ptr<Event> done;
  };

  struct DecodeGraph {
    std::unique_ptr<Graph> graph;
    Matrix logits;
  };

  // A step between its forward pass and its sampling.
  struct Unsampled {
    Staging* staging = nullptr;
    Matrix logits;  // A row for each sample.
    StepShape shape;
    SamplingLayout layout;
    std::span<uint32_t> masks;
  };

  Executor(const ModelSpec& spec, const DecoderLimits& limits, Backend& backend, Decoder& decoder);

  absl::Status AllocateBuffers();
  void CopyTier(CopyDirection direction, std::span<const TierCopy> copies);
  Staging& NextStaging();
  StepShape GraphShape(int size, bool adapted) const {
    return StepShape::Decode(size, adapted ? limits_.MaxAdapterTiles(size) : 0);
  }
  Matrix Compute(const StepCommand& step, Staging& staging);
  void UploadTokens(const StepCommand& step, Staging& staging);
  Matrix Forward(const StepShape& shape);
  void Sample(const Unsampled& step);
  int num_scratch_rows() const { return std::max(limits_.max_num_seqs, kChainScratchRows); }
  void RunDummyStep(int num_seqs, int tokens_per_seq, bool adapted = false);
  int32_t* token_table() const { return static_cast<int32_t*>(token_table_.get()); }

  const ModelSpec spec_;
  const DecoderLimits limits_;
  Backend& backend_;
  Decoder& decoder_;
  const size_t max_staged_tokens_;
  const size_t max_input_bytes_;

  // The stream orders the steps, so the device needs only one of each.
  Buffer token_table_;  // [max_num_seqs][max_model_len]
  Buffer inputs_;
  Buffer results_;
  Buffer sample_scratch_;
  Buffer sampler_states_;  // [max_num_seqs]
  Buffer kv_storage_;
  KvPool kv_pool_;
  Buffer host_tier_;             // [slots][kv_pool_.block_bytes()]
  std::vector<KvCache> caches_;  // By layer.
  // By whether they run adapters, and by batch size.
  std::array<std::map<int, DecodeGraph>, 2> graphs_;

  std::array<Staging, kMaxStepsInFlight> staging_;
  Unsampled unsampled_;
  int64_t num_launched_ = 0;
  int64_t num_finished_ = 0;
};

}  // namespace baton
