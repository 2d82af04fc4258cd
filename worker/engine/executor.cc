#include "worker/engine/executor.h"

#include <algorithm>
#include <utility>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "kernels/kv_layout.h"
#include "worker/model/shapes.h"

namespace baton {
namespace {

// A step's newcomers upload their cached prefixes too, which can be far more than its budget.
constexpr size_t kStagedTokensPerBudgetToken = 16;

}  // namespace

std::vector<int> GraphBatchSizes(int max_num_seqs) {
  std::vector<int> sizes;
  // Padding costs little while a step is bound by reading the weights. Past 256 the gaps widen, so
  // that the number of graphs stays small.
  for (int size = 1; size < max_num_seqs;) {
    sizes.push_back(size);
    size += std::min(size, size < 64 ? 8 : 16 * CeilDiv(size + 1, 256));
  }
  sizes.push_back(max_num_seqs);
  return sizes;
}

// Steps with adapters have graphs of their own.
int CountGraphs(const EngineOptions& options, const DecoderLimits& limits) {
  const int num_sets = options.enforce_eager ? 0 : 1 + (limits.max_adapters > 0);
  return num_sets * static_cast<int>(GraphBatchSizes(limits.max_num_seqs).size());
}

size_t KvBlockBytes(const ModelSpec& spec, DType dtype) {
  return LayerCache(spec, dtype).block_bytes() * spec.num_layers();
}

absl::StatusOr<std::unique_ptr<Executor>> Executor::Create(const ModelSpec& spec,
                                                           const DecoderLimits& limits,
                                                           Backend& backend, Decoder& decoder) {
  std::unique_ptr<Executor> executor(new Executor(spec, limits, backend, decoder));
  ABSL_RETURN_IF_ERROR(executor->AllocateBuffers());
  return executor;
}

Executor::Executor(const ModelSpec& spec, const DecoderLimits& limits, Backend& backend,
                   Decoder& decoder)
    : spec_(spec),
      limits_(limits),
      backend_(backend),
      decoder_(decoder),
      max_staged_tokens_(limits.max_model_len +
                         kStagedTokensPerBudgetToken * limits.max_num_tokens),
      max_input_bytes_(MaxStepBytes(limits, spec.vocab_size)) {}

Executor::~Executor() { backend_.Synchronize(); }

absl::Status Executor::AllocateBuffers() {
  const size_t num_rows = limits_.max_num_seqs;
  const size_t result_bytes = num_rows * sizeof(SampleResult);
  ABSL_ASSIGN_OR_RETURN(token_table_,
                        backend_.Allocate(num_rows * limits_.max_model_len * sizeof(int32_t)));
  ABSL_ASSIGN_OR_RETURN(inputs_, backend_.Allocate(max_input_bytes_));
  ABSL_ASSIGN_OR_RETURN(results_, backend_.Allocate(result_bytes));
  ABSL_ASSIGN_OR_RETURN(sample_scratch_,
                        backend_.Allocate(sizeof(float) * num_scratch_rows() * spec_.vocab_size));
  ABSL_ASSIGN_OR_RETURN(sampler_states_, backend_.Allocate(num_rows * sizeof(float)));
  // Sampling leaves the fields that nobody asked for unwritten, and they are copied all the same.
  backend_.Zero(results_.get(), result_bytes);
  for (Staging& staging : staging_) {
    ABSL_ASSIGN_OR_RETURN(staging.tokens,
                          backend_.AllocateHost(max_staged_tokens_ * sizeof(int32_t)));
    ABSL_ASSIGN_OR_RETURN(staging.inputs, backend_.AllocateHost(max_input_bytes_));
    ABSL_ASSIGN_OR_RETURN(staging.results, backend_.AllocateHost(result_bytes));
    staging.done = backend_.CreateEvent();
  }
  return absl::OkStatus();
}

absl::Status Executor::AllocateKvCache(int num_blocks) {
  CHECK_EQ(num_launched_, num_finished_);
  graphs_ = {};
  caches_.clear();
  kv_storage_.reset();
  const KvCache cache = LayerCache(spec_, backend_.kv_dtype());
  ABSL_ASSIGN_OR_RETURN(kv_storage_,
                        backend_.Allocate(cache.block_bytes() * num_blocks * spec_.num_layers()));
  kv_pool_ = {.data = kv_storage_.get(),
              .num_layers = spec_.num_layers(),
              .num_blocks = num_blocks,
              .layer_block_bytes = cache.block_bytes()};
  caches_ = LayerCaches(spec_, cache.dtype, kv_pool_);
  return absl::OkStatus();
}

absl::Status Executor::AllocateHostTier(int num_slots) {
  ABSL_ASSIGN_OR_RETURN(host_tier_, backend_.AllocateHost(num_slots * kv_pool_.block_bytes()));
  return absl::OkStatus();
}

void Executor::WarmUpPrefill() {
  for (int num_tokens = limits_.max_num_tokens; num_tokens > 1; num_tokens /= 2) {
    const int longest = limits_.max_model_len - 1;
    const int num_seqs = std::min(CeilDiv(num_tokens, longest), limits_.max_num_seqs);
    RunDummyStep(num_seqs, std::min(num_tokens / num_seqs, longest));
  }
}

void Executor::WarmUpDecode() {
  for (const int size : GraphBatchSizes(limits_.max_num_seqs)) {
    RunDummyStep(size, 1);
    if (limits_.max_adapters > 0) RunDummyStep(size, 1, /*adapted=*/true);
  }
}

// The sequences hold token 0 throughout, and keep all their KV in block 0.
void Executor::RunDummyStep(int num_seqs, int tokens_per_seq, bool adapted) {
  std::vector<Sequence> sequences(num_seqs);
  StepPlan plan = {.num_tokens = num_seqs * tokens_per_seq, .num_samples = num_seqs};
  for (int row = 0; row < num_seqs; ++row) {
    Sequence& sequence = sequences[row];
    sequence.row = row;
    sequence.tokens.resize(tokens_per_seq);
    sequence.block_table.resize(CeilDiv(tokens_per_seq, kBlockSize));
    plan.entries.push_back(
        {.sequence = &sequence, .num_tokens = tokens_per_seq, .admitted = true, .samples = true});
  }
  if (adapted) sequences[0].adapter_slot = 0;
  // So that the kernel for chains is loaded too.
  sequences[0].chain = std::make_shared<SequenceChain>(SequenceChain{.outlasts_min_length = true});
  Launch(Pack(plan));
  oldest_step().Wait();
  Finish();
}

void Executor::CaptureGraphs() {
  for (const int size : GraphBatchSizes(limits_.max_num_seqs)) {
    for (const bool adapted : {false, true}) {
      if (adapted && limits_.max_adapters == 0) continue;
      DecodeGraph& decode = graphs_[adapted][size];
      decode.graph = backend_.Capture([&] { decode.logits = Forward(GraphShape(size, adapted)); });
    }
  }
  WarmUpDecode();  // A graph takes its device memory, and extra time, when it first runs.
}

Executor::Staging& Executor::NextStaging() {
  CHECK_LT(num_launched_ - num_finished_, kMaxStepsInFlight);
  CHECK(due_masks().empty());
  return staging_[num_launched_ % kMaxStepsInFlight];
}

StepCommand Executor::Pack(const StepPlan& plan) {
  StepCommand step = {.spills = plan.copies.spills,
                      .restores = plan.copies.restores,
                      .shape = StepShape::Of(plan),
                      .num_samples = plan.num_samples};
  if (plan.entries.empty()) return step;
  // Cached prefixes go up too: penalties look at the whole sequence.
  for (const StepEntry& entry : plan.entries) {
    if (entry.admitted) step.uploads.push_back({entry.sequence->row, entry.sequence->tokens});
    if (entry.num_drafted > 0) {
      step.uploads.push_back({entry.sequence->row, plan.DraftOf(entry), entry.start + 1});
    }
  }
  const bool adapted = step.shape.num_adapter_tiles > 0;
  const auto& graphs = graphs_[adapted];
  if (!graphs.empty() && plan.num_tokens == step.shape.num_seqs + std::ssize(plan.drafted)) {
    step.shape = GraphShape(graphs.lower_bound(plan.num_tokens)->first, adapted);
  }
  void* inputs = NextStaging().inputs.get();
  step.sampling = PackStep(plan, step.shape, limits_.max_model_len, spec_.vocab_size, inputs);
  step.inputs = {static_cast<const std::byte*>(inputs), step.sampling.end()};
  return step;
}

void Executor::Launch(const StepCommand& step) {
  Staging& staging = NextStaging();
  ++num_launched_;
  CopyTier(CopyDirection::kOutOfPool, step.spills);
  CopyTier(CopyDirection::kIntoPool, step.restores);
  const Matrix logits = step.shape.num_seqs > 0 ? Compute(step, staging) : Matrix();
  staging.num_results = step.num_samples;
  const size_t num_mask_words =
      size_t{1} * step.sampling.num_masks * TokenSetWords(spec_.vocab_size);
  CHECK_LE(step.sampling.end() + num_mask_words * sizeof(uint32_t), max_input_bytes_);
  unsampled_ = {
      .staging = &staging,
      .logits = logits.Top(step.num_samples),
      .shape = step.shape,
      .layout = step.sampling,
      .masks = {ArrayAt<uint32_t>(staging.inputs.get(), step.sampling.end()), num_mask_words}};
  if (due_masks().empty()) LaunchSampling();
}

void Executor::LaunchSampling() {
  const Unsampled step = std::exchange(unsampled_, {});
  if (!step.masks.empty()) {
    backend_.CopyToDevice(ArrayAt<uint32_t>(inputs_.get(), step.layout.end()), step.masks.data(),
                          step.masks.size_bytes());
  }
  if (step.logits.rows > 0) {
    Sample(step);
    backend_.CopyToHost(step.staging->results.get(), results_.get(),
                        step.logits.rows * sizeof(SampleResult));
  }
  step.staging->done->Record();
}

void Executor::CopyTier(CopyDirection direction, std::span<const TierCopy> copies) {
  if (copies.empty()) return;
  std::vector<BlockCopy> blocks;
  blocks.reserve(copies.size());
  for (const TierCopy& copy : copies) {
    void* slot = ArrayAt<std::byte>(host_tier_.get(), copy.slot * kv_pool_.block_bytes());
    blocks.push_back({.block = copy.block, .outside = slot});
  }
  backend_.CopyBlocks({.pool = kv_pool_, .direction = direction, .copies = blocks});
}

Matrix Executor::Compute(const StepCommand& step, Staging& staging) {
  UploadTokens(step, staging);
  if (step.inputs.data() != staging.inputs.get()) {
    CHECK_LE(step.inputs.size(), max_input_bytes_);
    std::ranges::copy(step.inputs, static_cast<std::byte*>(staging.inputs.get()));
  }
  backend_.CopyToDevice(inputs_.get(), staging.inputs.get(), step.inputs.size());
  const auto& graphs = graphs_[step.shape.num_adapter_tiles > 0];
  if (graphs.empty() || step.shape.num_decode_seqs < step.shape.num_seqs)
    return Forward(step.shape);
  const DecodeGraph& decode = graphs.at(step.shape.num_seqs);
  decode.graph->Launch();
  return decode.logits;
}

// Every rank has the same logits and so draws the same tokens, which keeps their tables equal.
void Executor::Sample(const Unsampled& step) {
  backend_.Sample({
      .logits = step.logits,
      .params = ArrayAt<SampleParams>(inputs_.get(), StepLayout(step.shape).sample_params),
      .biases = ArrayAt<LogitBias>(inputs_.get(), step.layout.biases),
      .token_table = token_table(),
      .results = static_cast<SampleResult*>(results_.get()),
      .scratch = static_cast<float*>(sample_scratch_.get()),
      .chains = {.count = step.layout.num_chains,
                 .params = ArrayAt<ChainParams>(inputs_.get(), step.layout.chains),
                 .token_sets = ArrayAt<uint32_t>(inputs_.get(), step.layout.token_sets),
                 .states = static_cast<float*>(sampler_states_.get()),
                 .num_at_once = num_scratch_rows() / kChainScratchRows},
  });
}

void Executor::UploadTokens(const StepCommand& step, Staging& staging) {
  size_t num_staged = 0;
  for (const auto& [row, tokens, position] : step.uploads) {
    if (num_staged + tokens.size() > max_staged_tokens_) {
      backend_.Synchronize();
      num_staged = 0;
    }
    int32_t* staged = static_cast<int32_t*>(staging.tokens.get()) + num_staged;
    std::ranges::copy(tokens, staged);
    backend_.CopyToDevice(token_table() + row * limits_.max_model_len + position, staged,
                          tokens.size_bytes());
    num_staged += tokens.size();
  }
}

Matrix Executor::Forward(const StepShape& shape) {
  const StepLayout layout(shape);
  return decoder_.Forward(
      BatchAt(inputs_.get(), shape), token_table(),
      ArrayAt<int32_t>(inputs_.get(), layout.token_indices),
      ArrayAt<int32_t>(inputs_.get(), layout.logit_rows), shape.num_logit_rows, caches_,
      {ArrayAt<AdapterTile>(inputs_.get(), layout.adapter_tiles), shape.num_adapter_tiles});
}

std::span<const SampleResult> Executor::Finish() {
  CHECK_LT(num_finished_, num_launched_);
  const Staging& staging = staging_[num_finished_++ % kMaxStepsInFlight];
  return {static_cast<const SampleResult*>(staging.results.get()),
          static_cast<size_t>(staging.num_results)};
}

}  // namespace baton
