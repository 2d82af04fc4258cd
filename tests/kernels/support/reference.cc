#include "tests/kernels/support/reference.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>
#include <numeric>
#include <span>

namespace baton {
namespace {

constexpr double kFunctionError = 16 * UnitRoundoff(DType::kF32);

// The error of a float sum of `count` terms, relative to the sum of their sizes.
double SumError(size_t count) { return (2 * std::sqrt(count) + 8) * UnitRoundoff(DType::kF32); }

double Dot(std::span<const float> a, std::span<const float> b) {
  return std::transform_reduce(a.begin(), a.end(), b.begin(), 0.0, std::plus<>(),
                               [](double x, double y) { return x * y; });
}

// The product of two rows' lengths bounds the sum of the sizes of their dot product's terms.
std::vector<double> RowLengths(const HostMatrix& matrix) {
  std::vector<double> lengths(matrix.rows);
  for (int row = 0; row < matrix.rows; ++row)
    lengths[row] = std::sqrt(Dot(matrix[row], matrix[row]));
  return lengths;
}

std::vector<Estimate> Normalize(std::span<const float> x, const NormInputs& norm) {
  const auto size = static_cast<double>(x.size());
  double mean = 0;
  double mean_error = 0;
  if (norm.kind == NormKind::kLayer) {
    mean = std::accumulate(x.begin(), x.end(), 0.0) / size;
    mean_error = SumError(x.size()) * std::sqrt(Dot(x, x) / size);
  }
  double variance = 0;
  for (const float value : x) variance += (value - mean) * (value - mean) / size;

  std::vector<Estimate> out(x.size());
  for (size_t i = 0; i < x.size(); ++i) {
    const double factor = norm.gain[i] / std::sqrt(variance + norm.epsilon);
    const double scaled = (x[i] - mean) * factor;
    out[i].value = scaled + (norm.bias.empty() ? 0 : norm.bias[i]);
    out[i].error =
        std::abs(scaled) * (SumError(x.size()) + kFunctionError) + std::abs(factor) * mean_error;
  }
  return out;
}

double Activate(Activation activation, double x) {
  switch (activation) {
    case Activation::kNone:
      break;
    case Activation::kSilu:
      return x / (1 + std::exp(-x));
    case Activation::kGeluTanh:
      return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
    case Activation::kGeluErf:
      return x / 2 * (1 + std::erf(x / std::numbers::sqrt2));
    case Activation::kRelu:
      return std::max(x, 0.0);
  }
  return x;
}

Estimate Activate(Activation activation, Estimate x) {
  constexpr double kSteepestSlope = 1.13;  // GELU's.
  return {Activate(activation, x.value),
          kSteepestSlope * x.error + kFunctionError * std::abs(x.value)};
}

Estimate Multiply(Estimate a, Estimate b) {
  return {a.value * b.value,
          a.error * std::abs(b.value) + b.error * std::abs(a.value) + a.error * b.error};
}

// Normalises and rotates one query or key head into `out`.
void EncodeHead(std::span<const float> head, const std::vector<float>& gain,
                const RopeInputs& inputs, int position, DType dtype, std::span<Estimate> out) {
  std::vector<Estimate> x;
  if (gain.empty()) {
    for (const float value : head) x.push_back({value, 0});
  } else {
    x = Normalize(head, {.gain = gain, .epsilon = inputs.epsilon});
  }
  const size_t half = inputs.cos_sin.cols / 2;
  for (size_t i = 0; inputs.cos_sin.rows > 0 && i < half; ++i) {
    const double cos = inputs.cos_sin[position][i];
    const double sin = inputs.cos_sin[position][half + i];
    const Estimate a = x[i];
    const Estimate b = x[half + i];
    const double error = a.error + b.error + SumError(2) * std::hypot(a.value, b.value);
    x[i] = {a.value * cos - b.value * sin, error};
    x[half + i] = {b.value * cos + a.value * sin, error};
  }
  for (size_t i = 0; i < x.size(); ++i) out[i] = x[i].RoundedTo(dtype);
}

// The tokens that one query sees.
struct Context {
  std::vector<std::span<const float>> keys;
  std::vector<std::span<const float>> values;
  double longest_key = 0;
};

void Attend(std::span<const float> query, const Context& context, double scale, double softcap,
            DType dtype, std::span<Estimate> out) {
  std::vector<double> weights(context.keys.size());
  for (size_t i = 0; i < weights.size(); ++i) weights[i] = scale * Dot(query, context.keys[i]);
  if (softcap != 0) {
    for (double& weight : weights) weight = softcap * std::tanh(weight / softcap);
  }
  const double maximum = std::ranges::max(weights);
  for (double& weight : weights) weight = std::exp(weight - maximum);
  const double mass = std::accumulate(weights.begin(), weights.end(), 0.0);

  // An error in a score is a relative error in its weight, above and below the fraction bar.
  const double score_error =
      SumError(query.size()) * scale * std::sqrt(Dot(query, query)) * context.longest_key +
      kFunctionError * softcap;
  const double relative_error =
      2 * (score_error + kFunctionError + SumError(weights.size()) + UnitRoundoff(dtype));
  for (size_t i = 0; i < weights.size(); ++i) {
    const double share = weights[i] / mass;
    for (size_t col = 0; col < out.size(); ++col) {
      const double term = share * context.values[i][col];
      out[col].value += term;
      out[col].error += std::abs(term);
    }
  }
  // A weight below the normal range of float16 is rounded to a fixed step instead.
  const double underflow = Estimate().RoundedTo(dtype).error * std::sqrt(weights.size());
  for (Estimate& cell : out) {
    cell = Estimate{cell.value, cell.error * relative_error + 2 * underflow}.RoundedTo(dtype);
  }
}

}  // namespace

HostMatrix RoundedSum(const HostMatrix& a, const HostMatrix& b, DType dtype) {
  HostMatrix sum(a.rows, a.cols);
  for (size_t i = 0; i < sum.values.size(); ++i) {
    sum.values[i] = RoundTo(dtype, a.values[i] + b.values[i]);
  }
  return sum;
}

HostMatrix GatherRows(const HostMatrix& matrix, const std::vector<int32_t>& rows) {
  HostMatrix out(static_cast<int>(rows.size()), matrix.cols);
  for (int i = 0; i < out.rows; ++i) std::ranges::copy(matrix[rows[i]], out[i].begin());
  return out;
}

ExpectedMatrix ReferenceNorm(const HostMatrix& x, const NormInputs& norm, DType dtype) {
  ExpectedMatrix out(x.rows, x.cols);
  for (int row = 0; row < x.rows; ++row) {
    const std::vector<Estimate> normalized = Normalize(x[row], norm);
    for (int col = 0; col < x.cols; ++col) {
      out[row][col] = normalized[col].RoundedTo(DType::kF32).RoundedTo(dtype);
    }
  }
  return out;
}

void CapSoftly(ExpectedMatrix& matrix, float softcap) {
  for (Estimate& cell : matrix.cells) {
    cell.value = softcap * std::tanh(cell.value / softcap);
    cell.error += kFunctionError * std::abs(cell.value);
  }
}

ExpectedMatrix ReferenceLinear(const LinearInputs& inputs, DType out_dtype) {
  const std::vector<double> in_lengths = RowLengths(inputs.in);
  const std::vector<double> weight_lengths = RowLengths(inputs.weight);
  const auto affine = [&](int row, int feature) {
    Estimate product{Dot(inputs.in[row], inputs.weight[feature]),
                     SumError(inputs.in.cols) * in_lengths[row] * weight_lengths[feature]};
    if (inputs.product_errors.rows > 0) product.error += inputs.product_errors[row][feature];
    Estimate y = product.RoundedTo(out_dtype);
    if (inputs.bias.empty()) return y;
    y.value += inputs.bias[feature];
    return y.RoundedTo(out_dtype);
  };

  ExpectedMatrix out(inputs.in.rows, inputs.weight.rows / (inputs.gated ? 2 : 1));
  for (int col = 0; col < out.cols; ++col) {
    for (int row = 0; row < out.rows; ++row) {
      Estimate y = affine(row, col);
      if (inputs.activation != Activation::kNone) y = Activate(inputs.activation, y);
      if (inputs.gated) y = Multiply(y, affine(row, out.cols + col));
      if (inputs.activation != Activation::kNone || inputs.gated) y = y.RoundedTo(out_dtype);
      out[row][col] = y;
    }
  }
  return out;
}

RopeOutputs ReferenceRopeStore(const RopeInputs& inputs, const HostBatch& batch, const Heads& heads,
                               DType dtype) {
  const int head_dim = heads.head_dim;
  RopeOutputs out{ExpectedMatrix(batch.num_tokens(), heads.num_heads * head_dim),
                  ExpectedMatrix(HostMatrix(heads.CacheRows(batch.num_blocks), head_dim, NAN))};
  for (int token = 0; token < batch.num_tokens(); ++token) {
    const auto head_at = [&](int i) { return inputs.qkv[token].subspan(i * head_dim, head_dim); };
    const int position = batch.positions[token];
    for (int head = 0; head < heads.num_heads; ++head) {
      EncodeHead(head_at(head), inputs.query_gain, inputs, position, dtype,
                 out.queries[token].subspan(head * head_dim, head_dim));
    }
    const int slot = batch.slots[token];
    for (int head = 0; slot >= 0 && head < heads.num_kv_heads; ++head) {
      EncodeHead(head_at(heads.num_heads + head), inputs.key_gain, inputs, position, dtype,
                 out.cache[heads.KeyRow(slot, head)]);
      const std::span<const float> value = head_at(heads.num_heads + heads.num_kv_heads + head);
      for (int i = 0; i < head_dim; ++i) out.cache[heads.ValueRow(slot, head)][i] = {value[i], 0};
    }
  }
  return out;
}

ExpectedMatrix ReferenceAttention(const HostMatrix& qkv, const HostMatrix& cache,
                                  const HostBatch& batch, const Heads& heads, float scale,
                                  int sliding_window, DType dtype, float softcap) {
  const int head_dim = heads.head_dim;
  const std::vector<double> lengths = RowLengths(cache);
  ExpectedMatrix out(batch.num_tokens(), heads.num_heads * head_dim);
  for (int seq = 0; seq < batch.num_seqs(); ++seq) {
    if (batch.seq_lens[seq] == 0) continue;
    for (int token = batch.query_starts[seq]; token < batch.query_starts[seq + 1]; ++token) {
      const int last = batch.positions[token];
      const int first = sliding_window > 0 ? std::max(0, last + 1 - sliding_window) : 0;
      for (int kv_head = 0; kv_head < heads.num_kv_heads; ++kv_head) {
        Context context;
        for (int position = first; position <= last; ++position) {
          const int slot = batch.SlotOf(seq, position);
          context.keys.push_back(cache[heads.KeyRow(slot, kv_head)]);
          context.values.push_back(cache[heads.ValueRow(slot, kv_head)]);
          context.longest_key = std::max(context.longest_key, lengths[heads.KeyRow(slot, kv_head)]);
        }
        for (int member = 0; member < heads.group_size(); ++member) {
          const int col = (kv_head * heads.group_size() + member) * head_dim;
          Attend(qkv[token].subspan(col, head_dim), context, scale, softcap, dtype,
                 out[token].subspan(col, head_dim));
        }
      }
    }
  }
  return out;
}

}  // namespace baton
