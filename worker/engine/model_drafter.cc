#include "worker/engine/model_drafter.h"

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/log/log.h"
#include "absl/memory/memory.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "kernels/kv_layout.h"
#include "worker/model/model_spec.h"

namespace baton {
namespace {

// Drafting pays for few sequences at a time, so it need not take much from the large model.
constexpr int64_t kMaxCacheTokens = 32768;
constexpr int kMaxNumSeqs = 64;
constexpr int kMaxBatchedTokens = 2048;

EngineOptions DraftOptions(const EngineOptions& options, const ModelSpec& spec,
                           const DecoderLimits& limits) {
  const int64_t cache_tokens =
      std::min(kMaxCacheTokens, options.kv_cache_tokens.value_or(kMaxCacheTokens));
  return {.model_folder = options.draft_model_folder,
          .load_format = options.load_format,
          .device = options.device,
          .device_index = options.device_index,
          .dtype = options.dtype,
          .threads = options.threads,
          .max_model_len = std::min({limits.max_model_len, spec.max_context,
                                     RoundUp(static_cast<int>(cache_tokens), kBlockSize)}),
          .max_num_seqs = std::min(limits.max_num_seqs, kMaxNumSeqs),
          .max_num_batched_tokens = std::min(limits.max_num_tokens, kMaxBatchedTokens),
          // The large model's plan counts what this one holds.
          .gpu_memory_utilization = 1,
          .kv_cache_tokens = cache_tokens,
          .enforce_eager = options.enforce_eager,
          .handoff_buffer_mb = 0};
}

}  // namespace

absl::StatusOr<std::unique_ptr<ModelDrafter>> ModelDrafter::Load(const EngineOptions& options,
                                                                 int vocab_size,
                                                                 const DecoderLimits& limits) {
  ABSL_ASSIGN_OR_RETURN(const ModelSpec spec, ReadModelSpec(options.draft_model_folder));
  if (spec.vocab_size != vocab_size) {
    return absl::InvalidArgumentError(absl::StrCat("its vocabulary has ", spec.vocab_size,
                                                   " tokens, and that of the model ", vocab_size));
  }
  LOG(INFO) << "Loading the draft model first";
  const EngineOptions own = DraftOptions(options, spec, limits);
  ABSL_ASSIGN_OR_RETURN(std::unique_ptr<Backend> backend, OpenBackend(own));
  ABSL_ASSIGN_OR_RETURN(LoadedModel model, LoadModel(own, std::move(backend)));
  return absl::WrapUnique(new ModelDrafter(std::move(model)));
}

ModelDrafter::ModelDrafter(LoadedModel model)
    : model_(std::move(model)), scheduler_(model_.scheduler_config) {}

void ModelDrafter::Propose(std::span<Draft> drafts) {
  absl::flat_hash_map<SequenceId, Draft*> drafts_by_id;
  // More than the cache holds would evict each other, and be computed whole at every step.
  int num_blocks_left = model_.scheduler_config.num_blocks;
  for (Draft& draft : drafts) {
    const int max_length = static_cast<int>(draft.sequence->tokens.size()) + draft.max_tokens;
    const int num_blocks = CeilDiv(max_length, kBlockSize);
    if (max_length > model_.card.max_model_len() || num_blocks > num_blocks_left) continue;
    num_blocks_left -= num_blocks + 1;
    SequenceRequest request = static_cast<const SequenceRequest&>(*draft.sequence);
    request.max_length = max_length;
    request.sampling.num_logprobs = -1;
    request.num_prompt_logprobs = -1;
    request.adapter = nullptr;
    // It guesses without the grammar, whose masks would each need a round trip.
    if (request.chain != nullptr && request.chain->is_masked) {
      request.chain = std::make_shared<SequenceChain>(*request.chain);
      request.chain->is_masked = false;
    }
    drafts_by_id[scheduler_.Submit(std::move(request))] = &draft;
  }

  Executor& executor = *model_.executor;
  std::vector<int32_t> tokens;
  while (true) {
    while (scheduler_.num_steps_in_flight() < kMaxStepsInFlight) {
      const StepPlan* plan = scheduler_.Plan();
      if (plan == nullptr) break;
      executor.Launch(executor.Pack(*plan));
    }
    if (scheduler_.num_steps_in_flight() == 0) break;
    executor.oldest_step().Wait();
    tokens.clear();
    for (const SampleResult& result : executor.Finish()) tokens.push_back(result.token);
    for (const TokenOutput& output : scheduler_.Commit(tokens)) {
      drafts_by_id.at(output.id)->tokens.push_back(tokens[output.sample_index]);
    }
  }
  scheduler_.TakeCacheChanges();  // No router follows this cache.
}

}  // namespace baton
