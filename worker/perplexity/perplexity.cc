#include "worker/perplexity/perplexity.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <numeric>
#include <utility>
#include <vector>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "kernels/backend.h"
#include "kernels/kv_layout.h"
#include "worker/engine/startup.h"
#include "worker/model/model_spec.h"

namespace baton {
namespace {

constexpr int kMaxStepTokens = 512;
// A row of logits takes about half a megabyte.
constexpr int kMaxScoredPerStep = 128;
// Sampling reports the logprob of the token that it takes, as it was before any bias. So this bias,
// which makes it take the text's next token, scores that token without logits leaving the device.
constexpr float kForcingBias = 1e30F;

// What differs between steps. It is copied to the device and back whole.
struct Step {
  int32_t query_starts[2] = {};
  int32_t seq_len = 0;
  // Where sampling appends its tokens, which nothing reads.
  int32_t sampled[kMaxScoredPerStep] = {};
  LogitBias biases[kMaxScoredPerStep];
  SampleParams params[kMaxScoredPerStep];
  SampleResult results[kMaxScoredPerStep];
};

// Runs one chunk at a time as a single sequence, in the model's own KV cache.
class ChunkScorer {
 public:
  ChunkScorer(const ModelSpec& spec, LoadedModel& model)
      : backend_(*model.backend), decoder_(*model.decoder), vocab_size_(spec.vocab_size) {
    const KvPool& pool = model.executor->kv_pool();
    for (int layer = 0; layer < pool.num_layers; ++layer) {
      caches_.push_back({.data = static_cast<std::byte*>(pool.data) + pool.Offset(layer, 0),
                         .dtype = backend_.kv_dtype(),
                         .num_blocks = pool.num_blocks,
                         .num_kv_heads = spec.num_kv_heads,
                         .head_dim = spec.head_dim});
    }
  }

  absl::Status Allocate(int context) {
    const size_t bytes = context * sizeof(int32_t);
    ABSL_ASSIGN_OR_RETURN(tokens_, backend_.Allocate(bytes));
    ABSL_ASSIGN_OR_RETURN(counting_, backend_.Allocate(bytes));
    ABSL_ASSIGN_OR_RETURN(step_, backend_.Allocate(sizeof(Step)));
    ABSL_ASSIGN_OR_RETURN(scratch_,
                          backend_.Allocate(sizeof(float) * kMaxScoredPerStep * vocab_size_));
    std::vector<int32_t> counting(context);
    std::iota(counting.begin(), counting.end(), 0);
    backend_.CopyToDevice(counting_.get(), counting.data(), bytes);
    backend_.Synchronize();
    return absl::OkStatus();
  }

  // The logprobs of the tokens that follow the positions of the chunk's second half. NaN stands for
  // logits that are no numbers.
  std::vector<float> Score(std::span<const int32_t> chunk) {
    backend_.CopyToDevice(tokens_.get(), chunk.data(), chunk.size_bytes());
    const auto length = static_cast<int>(chunk.size());
    std::vector<float> logprobs;
    // The last token predicts nothing, so it is not run.
    for (int start = 0; start < length - 1;) {
      const int first_scored = std::max(start, length / 2);
      const int end =
          std::min({start + kMaxStepTokens, first_scored + kMaxScoredPerStep, length - 1});
      RunStep(start, end, chunk.subspan(first_scored + 1, std::max(end - first_scored, 0)),
              logprobs);
      start = end;
    }
    return logprobs;
  }

 private:
  // Computes positions [start, end), the last of which predict `targets`.
  void RunStep(int start, int end, std::span<const int32_t> targets, std::vector<float>& logprobs) {
    const int num_tokens = end - start;
    const auto num_scored = static_cast<int>(targets.size());
    Step host = {.query_starts = {0, num_tokens}, .seq_len = end};
    for (int i = 0; i < num_scored; ++i) {
      host.biases[i] = {targets[i], kForcingBias};
      host.params[i] = {.token_start = i, .bias_start = i, .num_biases = 1, .num_logprobs = 0};
    }
    auto* device = static_cast<Step*>(step_.get());
    backend_.CopyToDevice(device, &host, sizeof(Step));

    const auto* counting = static_cast<const int32_t*>(counting_.get());
    const Batch batch = {.num_tokens = num_tokens,
                         .num_seqs = 1,
                         .positions = counting + start,
                         .slots = counting + start,
                         .query_starts = device->query_starts,
                         .seq_lens = &device->seq_len,
                         .block_table_starts = counting,
                         .block_tables = counting};
    const Matrix logits =
        decoder_.Forward(batch, static_cast<const int32_t*>(tokens_.get()), counting + start,
                         counting + (num_tokens - num_scored), num_scored, caches_);
    if (num_scored > 0) {
      backend_.Sample({.logits = logits,
                       .params = device->params,
                       .biases = device->biases,
                       .token_table = device->sampled,
                       .results = device->results,
                       .scratch = static_cast<float*>(scratch_.get())});
      backend_.CopyToHost(&host, device, sizeof(Step));
    }
    backend_.Synchronize();
    for (int i = 0; i < num_scored; ++i) {
      logprobs.push_back(host.results[i].token == targets[i] ? host.results[i].logprob : NAN);
    }
  }

  Backend& backend_;
  Decoder& decoder_;
  const int vocab_size_;
  std::vector<KvCache> caches_;

  Buffer tokens_;
  // 0, 1, 2 and so on. With the blocks in order, it is every index that a step needs.
  Buffer counting_;
  Buffer step_;
  Buffer scratch_;
};

class LossSum {
 public:
  void Add(double loss) {
    ++count_;
    sum_ += loss;
    squares_ += loss * loss;
  }

  Perplexity Result(int num_chunks) const {
    const double mean = sum_ / count_;
    const double variance = std::max(squares_ / count_ - mean * mean, 0.0);
    const double value = std::exp(mean);
    return {.value = value,
            .standard_error = value * std::sqrt(variance / std::max<int64_t>(count_ - 1, 1)),
            .num_scored_tokens = count_,
            .num_chunks = num_chunks};
  }

 private:
  int64_t count_ = 0;
  double sum_ = 0;
  double squares_ = 0;
};

absl::StatusOr<LoadedModel> LoadForOneSequence(EngineOptions engine, int context) {
  engine.max_model_len = context;
  engine.kv_cache_tokens = RoundUp(context, kBlockSize) + kBlockSize;
  engine.max_num_batched_tokens = kMaxStepTokens;
  engine.max_num_seqs = kMaxScoredPerStep;  // It is also the most rows of logits.
  engine.enforce_eager = true;
  engine.handoff_buffer_mb = 0;
  engine.swap_space = 0;
  ABSL_ASSIGN_OR_RETURN(std::unique_ptr<Backend> backend, OpenBackend(engine));
  return LoadModel(engine, std::move(backend));
}

}  // namespace

absl::StatusOr<Perplexity> MeasurePerplexity(EngineOptions engine, std::span<const int32_t> tokens,
                                             const PerplexityOptions& options) {
  const int context = options.context;
  CHECK(context >= kMinPerplexityContext && std::ssize(tokens) >= context);
  ABSL_ASSIGN_OR_RETURN(const ModelSpec spec, ReadModelSpec(engine.model_folder));
  const int32_t highest = std::max(std::ranges::max(tokens), options.bos_token.value_or(0));
  if (highest >= spec.vocab_size) {
    return absl::InvalidArgumentError(absl::StrCat("the text has the token ", highest,
                                                   ", but the model has only ", spec.vocab_size));
  }
  ABSL_ASSIGN_OR_RETURN(LoadedModel model, LoadForOneSequence(std::move(engine), context));
  ChunkScorer scorer(spec, model);
  ABSL_RETURN_IF_ERROR(scorer.Allocate(context));

  LossSum losses;
  int num_chunks = 0;
  for (; std::ssize(tokens) >= context; tokens = tokens.subspan(context)) {
    std::vector<int32_t> chunk(tokens.begin(), tokens.begin() + context);
    chunk.front() = options.bos_token.value_or(chunk.front());
    ++num_chunks;
    for (const float logprob : scorer.Score(chunk)) {
      if (!std::isfinite(logprob)) {
        return absl::DataLossError(absl::StrCat("the logits of chunk ", num_chunks,
                                                " are not finite: the weights are damaged, or the "
                                                "model overflows its --dtype"));
      }
      losses.Add(-logprob);
    }
    if (options.on_chunk) options.on_chunk(losses.Result(num_chunks));
  }
  return losses.Result(num_chunks);
}

}  // namespace baton
