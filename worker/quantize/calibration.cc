#include "worker/quantize/calibration.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace baton {
namespace {

constexpr int kCpuBatchTokens = 512;
constexpr int kGpuBatchTokens = 8192;
constexpr int kMaxBatchSeqs = 256;
// Beyond this, a token's part in a Gram matrix grows only as the root of its energy.
constexpr float kMostEnergyOverMedian = 9;

// The projection that stands for all those with the same input.
Projection FirstReader(Projection projection) {
  if (projection == Projection::kSharedUp) return Projection::kExpertUp;
  return projection == Projection::kQueryDown ? Projection::kQkv : projection;
}

Matrix MatrixOf(const View& view) { return {view.data, view.dtype, view.rows, view.cols}; }

float FiniteMedian(std::vector<float> values) {
  std::erase_if(values, [](float value) { return !std::isfinite(value); });
  if (values.empty()) return 0;
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

template <typename Function>
std::vector<int32_t> Tabulate(int count, Function function) {
  std::vector<int32_t> values(count);
  for (int i = 0; i < count; ++i) values[i] = function(i);
  return values;
}

}  // namespace

DecoderLimits Calibration::Limits(const CalibrationText& text, bool is_host) {
  const int64_t tokens =
      std::min<int64_t>(is_host ? kCpuBatchTokens : kGpuBatchTokens, std::ssize(text.tokens));
  const int num_seqs = std::clamp<int>(tokens / text.length, 1, kMaxBatchSeqs);
  return {.max_num_tokens = num_seqs * text.length,
          .max_num_seqs = num_seqs,
          .max_model_len = text.length};
}

absl::Status Calibration::Embed(const Checkpoint& checkpoint, const CalibrationText& text) {
  Backend& backend = bench_.backend();
  limits_ = Limits(text, backend.device().is_host);
  ABSL_ASSIGN_OR_RETURN(decoder_, LayerDecoder::Create(spec_, backend, limits_));
  ABSL_RETURN_IF_ERROR(MakeBatch(text.length));
  const auto num_tokens = static_cast<int>(text.tokens.size());
  for (View* states : {&hidden_, &expert_inputs_}) {
    if (states == &expert_inputs_ && !spec_.has_experts()) continue;
    ABSL_ASSIGN_OR_RETURN(*states,
                          bench_.Empty(num_tokens, spec_.hidden_size, backend.activation_dtype()),
                          _ << "lower --num-samples");
  }
  ABSL_ASSIGN_OR_RETURN(const int32_t* tokens, bench_.Upload(text.tokens));
  ABSL_ASSIGN_OR_RETURN(const int32_t* indices,
                        bench_.Upload(Tabulate(num_tokens, std::identity())));
  ABSL_RETURN_IF_ERROR(decoder_->LoadEmbeddings(checkpoint));
  for (int first = 0; first < num_tokens; first += limits_.max_num_tokens) {
    const auto [batch, hidden] = BatchAt(first);
    decoder_->Embed(batch, tokens, indices + first, hidden);
  }
  return absl::OkStatus();
}

// Each sequence of a batch has a run of blocks of its own.
absl::Status Calibration::MakeBatch(int length) {
  const int num_seqs = limits_.max_num_seqs;
  const int num_tokens = limits_.max_num_tokens;
  const int blocks = CeilDiv(length, kBlockSize);
  const auto slot = [=](int token) {
    return token / length * blocks * kBlockSize + token % length;
  };
  Batch& batch = full_batch_;
  const std::pair<const int32_t**, std::vector<int32_t>> arrays[] = {
      {&batch.positions, Tabulate(num_tokens, [=](int token) { return token % length; })},
      {&batch.slots, Tabulate(num_tokens, slot)},
      {&batch.query_starts, Tabulate(num_seqs + 1, [=](int seq) { return seq * length; })},
      {&batch.seq_lens, std::vector(num_seqs, length)},
      {&batch.block_table_starts, Tabulate(num_seqs, [=](int seq) { return seq * blocks; })},
      {&batch.block_tables, Tabulate(num_seqs * blocks, std::identity())}};
  for (const auto& [field, values] : arrays) {
    ABSL_ASSIGN_OR_RETURN(*field, bench_.Upload(values));
  }
  cache_ = LayerCache(spec_, bench_.backend().kv_dtype());
  cache_.num_blocks = num_seqs * blocks;
  const size_t bytes = cache_.num_blocks * cache_.block_bytes();
  ABSL_ASSIGN_OR_RETURN(cache_.data, bench_.Array<std::byte>(static_cast<int64_t>(bytes)));
  bench_.backend().Zero(cache_.data, bytes);
  return absl::OkStatus();
}

std::pair<Batch, Matrix> Calibration::BatchAt(int first) const {
  Batch batch = full_batch_;
  batch.num_tokens = std::min(limits_.max_num_tokens, hidden_.rows - first);
  batch.num_seqs = batch.num_tokens / limits_.max_model_len;
  return {batch, MatrixOf(hidden_.Rows(first, batch.num_tokens))};
}

absl::Status Calibration::RunLayer(const Checkpoint& checkpoint, int layer) {
  ABSL_RETURN_IF_ERROR(decoder_->LoadLayer(checkpoint, layer));
  grams_.clear();
  layer_bench_.emplace(bench_.device());
  routed_.assign(spec_.mixture.rule.num_experts, {});
  for (int first = 0; first < hidden_.rows; first += limits_.max_num_tokens) {
    absl::Status status;
    const auto [batch, hidden] = BatchAt(first);
    decoder_->Run(batch, cache_, hidden,
                  [&](const ProjectionInput& input) { status.Update(Observe(input, first)); });
    bench_.backend().Synchronize();
    ABSL_RETURN_IF_ERROR(status);
    ABSL_RETURN_IF_ERROR(check_());
  }
  return absl::OkStatus();
}

absl::Status Calibration::Observe(const ProjectionInput& input, int first_token) {
  if (FirstReader(input.projection) != input.projection) return absl::OkStatus();
  if (input.projection == Projection::kExpertUp) KeepRoutes(input, first_token);
  View& gram = grams_[input.projection];
  if (gram.data == nullptr && layer_bench_) {
    ABSL_ASSIGN_OR_RETURN(gram, layer_bench_->Zeros(input.in.cols, input.in.cols));
  }
  return AddToGram(gram, input.in, {});
}

void Calibration::KeepRoutes(const ProjectionInput& input, int first_token) {
  const Matrix& in = input.in;
  bench_.Run(CopyArgs{expert_inputs_.Rows(first_token, in.rows), View::Of(in)});
  const int top_k = input.routes.top_k;
  const std::vector<int32_t> experts = bench_.Read(input.routes.experts, int64_t{in.rows} * top_k);
  const std::vector<float> weights = bench_.Read(input.routes.weights, int64_t{in.rows} * top_k);
  for (int i = 0; i < std::ssize(experts); ++i) {
    Routed& routed = routed_.at(experts[i]);
    routed.tokens.push_back(first_token + i / top_k);
    routed.weights.push_back(weights[i]);
  }
}

// A few tokens, such as a text's first, have inputs a thousand times the usual size. All others
// attend to them, so their errors matter, but at full size they would drown the rest of the text.
absl::Status Calibration::AddToGram(const View& gram, const Matrix& inputs,
                                    std::span<const float> weights) {
  Workbench scratch(bench_.device());
  ABSL_ASSIGN_OR_RETURN(const View room, scratch.Empty(limits_.max_num_tokens, inputs.cols));
  ABSL_ASSIGN_OR_RETURN(float* row_scales, scratch.Array<float>(limits_.max_num_tokens));
  const View floats = room.Rows(0, inputs.rows);
  scratch.Run(CopyArgs{floats, View::Of(inputs)});
  ABSL_ASSIGN_OR_RETURN(std::vector<float> scales, scratch.RowDots(floats, floats));
  const float most = kMostEnergyOverMedian * FiniteMedian(scales);
  for (size_t row = 0; row < scales.size(); ++row) {
    const float limit = most > 0 && scales[row] > most ? std::pow(most / scales[row], 0.25F) : 1;
    scales[row] = limit * (weights.empty() ? 1 : weights[row]);
  }
  scratch.Write(row_scales, scales);
  scratch.Run(CopyArgs{.out = floats, .in = floats, .row_scales = row_scales});
  scratch.Multiply({.out = gram,
                    .left = floats.Transposed(),
                    .right = floats,
                    .accumulate = true,
                    .approximate = true});
  return absl::OkStatus();
}

// The decoder keeps these inputs inside an op, so they are computed again.
absl::StatusOr<View> Calibration::ExpertGram(const Site& up, Workbench& bench) {
  const int width = spec_.mixture.expert_width;
  ABSL_ASSIGN_OR_RETURN(const View gram, bench.Zeros(width, width));
  Backend& backend = bench.backend();
  ABSL_ASSIGN_OR_RETURN(const LoadedWeight loaded,
                        backend.LoadWeight({.parts = {up.modules[0].part, up.modules[1].part},
                                            .cols = spec_.hidden_size,
                                            .gated = true}));
  Workbench scratch(bench.device());
  const int most = limits_.max_num_tokens;
  ABSL_ASSIGN_OR_RETURN(const View in, scratch.Empty(most, spec_.hidden_size, hidden_.dtype));
  ABSL_ASSIGN_OR_RETURN(const View bare, scratch.Empty(most, 2 * width, hidden_.dtype));
  ABSL_ASSIGN_OR_RETURN(const View out, scratch.Empty(most, width, hidden_.dtype));
  ABSL_ASSIGN_OR_RETURN(int32_t* tokens, scratch.Array<int32_t>(hidden_.rows));
  const Routed& routed = routed_[up.expert];
  scratch.Write(tokens, routed.tokens);
  absl::Status status;
  for (int first = 0; first < std::ssize(routed.tokens); first += most) {
    const int count = std::min<int>(most, std::ssize(routed.tokens) - first);
    scratch.Run(
        CopyArgs{.out = in.Rows(0, count), .in = expert_inputs_, .row_indices = tokens + first});
    backend.Linear({.out = MatrixOf(out).Top(count),
                    .in = MatrixOf(in).Top(count),
                    .weight = loaded.weight,
                    .activation = spec_.activation,
                    .gated = true,
                    .scratch = bare.data});
    status.Update(
        AddToGram(gram, MatrixOf(out).Top(count), std::span(routed.weights).subspan(first)));
  }
  backend.Synchronize();  // Before the weight is freed.
  ABSL_RETURN_IF_ERROR(status);
  return gram;
}

absl::StatusOr<View> Calibration::GramOf(const InputGroup& group, const LayerOutline& outline,
                                         Workbench& bench) {
  const Site& site = group.sites.front();
  if (site.projection != Projection::kExpertDown) return grams_.at(FirstReader(site.projection));
  const Site* up = FindSite(outline, Projection::kExpertUp, site.expert);
  CHECK(up != nullptr);
  return ExpertGram(*up, bench);
}

double Calibration::ShareOf(const Site& site) const {
  if (site.projection != Projection::kExpertUp) return 1;
  return static_cast<double>(routed_[site.expert].tokens.size()) / hidden_.rows;
}

absl::StatusOr<std::vector<float>> ReadGramDiagonal(const View& gram, const InputGroup& group,
                                                    Device& device) {
  Workbench bench(device);
  ABSL_ASSIGN_OR_RETURN(const View column, bench.Empty(gram.rows, 1));
  bench.Run(CopyArgs{column, DiagonalOf(gram)});
  std::vector<float> diagonal = bench.Read(column.floats(), gram.rows);
  if (std::isfinite(std::accumulate(diagonal.begin(), diagonal.end(), 0.0))) return diagonal;
  return absl::DataLossError(
      absl::StrCat("the inputs of ", group.sites[0].modules[0].name,
                   " are not finite: the weights are damaged, or the model overflows its --dtype"));
}

}  // namespace baton
