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
#include "worker/model/shapes.h"
#include "worker/perplexity/divergence.h"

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

// Of the positions that a step scores.
struct Scores {
  std::vector<float> logprobs;  // Of the text's tokens. NaN stands for logits that are no numbers.
  std::vector<float> logits;    // Only if they were asked for.
};

// Runs one chunk at a time as a single sequence, in the model's own KV cache.
class ChunkScorer {
 public:
  static absl::StatusOr<ChunkScorer> Load(const EngineOptions& engine, int context) {
    ABSL_ASSIGN_OR_RETURN(const ModelSpec spec, ReadModelSpec(engine.model_folder));
    ABSL_ASSIGN_OR_RETURN(LoadedModel model, LoadForOneSequence(engine, context));
    ChunkScorer scorer(spec, std::move(model));
    ABSL_RETURN_IF_ERROR(scorer.Allocate(context));
    return scorer;
  }

  int vocab_size() const { return vocab_size_; }

  // `chunk` must last until its steps have run.
  void Begin(std::span<const int32_t> chunk) {
    backend_.CopyToDevice(tokens_.get(), chunk.data(), chunk.size_bytes());
  }

  // Computes positions [start, end), the last of which predict `targets`.
  Scores RunStep(int start, int end, std::span<const int32_t> targets, bool keep_logits) {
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
        model_.decoder->Forward(batch, static_cast<const int32_t*>(tokens_.get()), counting + start,
                                counting + (num_tokens - num_scored), num_scored, caches_);
    Scores scores;
    if (num_scored > 0 && keep_logits) {
      scores.logits.resize(logits.size_bytes() / sizeof(float));
      backend_.CopyToHost(scores.logits.data(), logits.data, logits.size_bytes());
    }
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
      const SampleResult& result = host.results[i];
      scores.logprobs.push_back(result.token == targets[i] ? result.logprob : NAN);
    }
    return scores;
  }

 private:
  ChunkScorer(const ModelSpec& spec, LoadedModel model)
      : model_(std::move(model)),
        backend_(*model_.backend),
        vocab_size_(spec.vocab_size),
        caches_(LayerCaches(spec, backend_.kv_dtype(), model_.executor->kv_pool())) {}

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

  LoadedModel model_;
  Backend& backend_;
  const int vocab_size_;
  std::vector<KvCache> caches_;

  Buffer tokens_;
  // 0, 1, 2 and so on. With the blocks in order, it is every index that a step needs.
  Buffer counting_;
  Buffer step_;
  Buffer scratch_;
};

class Mean {
 public:
  void Add(double value) {
    ++count_;
    sum_ += value;
    squares_ += value * value;
  }

  int64_t count() const { return count_; }
  double value() const { return sum_ / count_; }
  double standard_error() const {
    const double variance = std::max(squares_ / count_ - value() * value(), 0.0);
    return std::sqrt(variance / std::max<int64_t>(count_ - 1, 1));
  }

 private:
  int64_t count_ = 0;
  double sum_ = 0;
  double squares_ = 0;
};

class Measurement {
 public:
  // `reference` may be null.
  Measurement(ChunkScorer& model, ChunkScorer* reference) : model_(model), reference_(reference) {}

  // Scores the tokens that follow the positions of the chunk's second half.
  absl::Status Add(std::span<const int32_t> chunk) {
    ++num_chunks_;
    model_.Begin(chunk);
    if (reference_ != nullptr) reference_->Begin(chunk);
    const auto length = static_cast<int>(chunk.size());
    // The last token predicts nothing, so it is not run.
    for (int start = 0; start < length - 1;) {
      const int first_scored = std::max(start, length / 2);
      const int end =
          std::min({start + kMaxStepTokens, first_scored + kMaxScoredPerStep, length - 1});
      ABSL_RETURN_IF_ERROR(
          AddStep(start, end, chunk.subspan(first_scored + 1, std::max(end - first_scored, 0))));
      start = end;
    }
    return absl::OkStatus();
  }

  Perplexity Result() const {
    const double value = std::exp(losses_.value());
    Perplexity result = {value, value * losses_.standard_error(), losses_.count(), num_chunks_};
    if (reference_ != nullptr) {
      result.comparison = {std::exp(reference_losses_.value()), divergences_.value(),
                           divergences_.standard_error(), agreements_.value()};
    }
    return result;
  }

 private:
  absl::Status AddStep(int start, int end, std::span<const int32_t> targets) {
    const Scores own = model_.RunStep(start, end, targets, reference_ != nullptr);
    ABSL_RETURN_IF_ERROR(AddLosses(own, losses_));
    if (reference_ == nullptr) return absl::OkStatus();
    const Scores other = reference_->RunStep(start, end, targets, /*keep_logits=*/true);
    ABSL_RETURN_IF_ERROR(AddLosses(other, reference_losses_)).SetPrepend() << "the reference: ";
    for (const Divergence& row : CompareLogits(other.logits, own.logits, model_.vocab_size())) {
      divergences_.Add(row.kl);
      agreements_.Add(row.same_best_token ? 1 : 0);
    }
    return absl::OkStatus();
  }

  absl::Status AddLosses(const Scores& scores, Mean& losses) const {
    for (const float logprob : scores.logprobs) {
      if (!std::isfinite(logprob)) {
        return absl::DataLossError(absl::StrCat("the logits of chunk ", num_chunks_,
                                                " are not finite: the weights are damaged, or the "
                                                "model overflows its --dtype"));
      }
      losses.Add(-logprob);
    }
    return absl::OkStatus();
  }

  ChunkScorer& model_;
  ChunkScorer* const reference_;
  int num_chunks_ = 0;
  Mean losses_;
  Mean reference_losses_;
  Mean divergences_;
  Mean agreements_;
};

}  // namespace

absl::StatusOr<Perplexity> MeasurePerplexity(const EngineOptions& engine,
                                             std::span<const int32_t> tokens,
                                             const PerplexityOptions& options) {
  const int context = options.context;
  CHECK(context >= kMinPerplexityContext && std::ssize(tokens) >= context);
  ABSL_ASSIGN_OR_RETURN(ChunkScorer model, ChunkScorer::Load(engine, context));
  std::optional<ChunkScorer> reference;
  if (options.reference) {
    ABSL_ASSIGN_OR_RETURN(ChunkScorer loaded, ChunkScorer::Load(*options.reference, context),
                          _.SetPrepend() << "the reference: ");
    CHECK_EQ(loaded.vocab_size(), model.vocab_size());
    reference.emplace(std::move(loaded));
  }
  Measurement measurement(model, reference ? &*reference : nullptr);
  for (; std::ssize(tokens) >= context; tokens = tokens.subspan(context)) {
    std::vector<int32_t> chunk(tokens.begin(), tokens.begin() + context);
    chunk.front() = options.bos_token.value_or(chunk.front());
    ABSL_RETURN_IF_ERROR(measurement.Add(chunk));
    if (options.on_chunk) options.on_chunk(measurement.Result());
  }
  return measurement.Result();
}

}  // namespace baton
