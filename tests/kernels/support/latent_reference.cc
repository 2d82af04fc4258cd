#include "tests/kernels/support/latent_reference.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <span>

#include "tests/kernels/support/reference.h"

namespace baton {
namespace {

// A float sum of some hundreds of terms, relative to the root of the sum of their squares.
constexpr double kFloatError = 16 * UnitRoundoff(DType::kF32);

double Square(double x) { return x * x; }

std::vector<double> Rotate(std::span<const float> x, std::span<const float> cos_sin) {
  const size_t half = x.size() / 2;
  std::vector<double> rotated(x.size());
  for (size_t i = 0; i < half; ++i) {
    const double cos = cos_sin[i];
    const double sin = cos_sin[half + i];
    rotated[i] = x[i] * cos - x[half + i] * sin;
    rotated[half + i] = x[half + i] * cos + x[i] * sin;
  }
  return rotated;
}

// The query of `head`, scaled, as a row of the cache meets it.
std::vector<double> Absorb(const LatentInputs& inputs, int token, int position, int head) {
  const LatentShape& shape = inputs.shape;
  const int size = shape.key_dim + shape.rotary_dim;
  const std::span<const float> query = inputs.rows[token].subspan(head * size, size);
  std::vector<double> absorbed = Rotate(query.last(shape.rotary_dim), inputs.cos_sin[position]);
  absorbed.insert(absorbed.begin(), shape.latent_dim, 0);
  for (int i = 0; i < shape.latent_dim; ++i) {
    const std::span<const float> weights = inputs.key_up[head * shape.latent_dim + i];
    absorbed[i] = std::transform_reduce(weights.begin(), weights.end(), query.begin(), 0.0,
                                        std::plus<>(), std::multiplies<double>());
  }
  for (double& value : absorbed) value *= inputs.scale;
  return absorbed;
}

// A weighted sum of latents, and its squared errors.
struct Mixture {
  std::vector<double> values;
  std::vector<double> variances;
};

Mixture Attend(const std::vector<double>& query, std::span<const std::span<const float>> context,
               int latent_dim, DType dtype) {
  const double rounding = UnitRoundoff(dtype) + kFloatError;
  std::vector<double> weights;
  std::vector<double> variances;  // Of the weights, relative to their sizes.
  for (const std::span<const float> key : context) {
    double score = 0;
    double variance = Square(rounding);
    for (size_t i = 0; i < query.size(); ++i) {
      score += query[i] * key[i];
      // The running sum is rounded too, and for the keys that matter it outgrows its terms.
      variance += Square(rounding * query[i] * key[i]) + Square(UnitRoundoff(DType::kF32) * score);
    }
    weights.push_back(score);
    variances.push_back(variance);
  }
  const double maximum = std::ranges::max(weights);
  for (double& weight : weights) weight = std::exp(weight - maximum);
  const double mass = std::accumulate(weights.begin(), weights.end(), 0.0);

  Mixture sum{std::vector<double>(latent_dim), std::vector<double>(latent_dim)};
  for (size_t key = 0; key < context.size(); ++key) {
    const double share = weights[key] / mass;
    const double variance = variances[key];
    for (int i = 0; i < latent_dim; ++i) {
      sum.values[i] += share * context[key][i];
      sum.variances[i] += Square(share * context[key][i]) * variance;
    }
  }
  for (int i = 0; i < latent_dim; ++i) sum.variances[i] += Square(rounding * sum.values[i]);
  return sum;
}

Estimate Project(const Mixture& sum, std::span<const float> weights, DType dtype) {
  double value = 0;
  double variance = 0;
  for (size_t i = 0; i < weights.size(); ++i) {
    value += weights[i] * sum.values[i];
    variance += Square(weights[i]) * sum.variances[i];
  }
  const double error = 6 * std::sqrt(variance);
  return Estimate{value, error}.RoundedTo(dtype);
}

}  // namespace

ExpectedMatrix ReferenceLatentStore(const LatentInputs& inputs, const HostBatch& batch,
                                    const HostMatrix& before, DType kv_dtype) {
  const int latent_dim = inputs.shape.latent_dim;
  ExpectedMatrix cache(before);
  for (int token = 0; token < batch.num_tokens(); ++token) {
    if (batch.slots[token] < 0) continue;
    const std::span<Estimate> out = cache[batch.slots[token]];
    const std::span<const float> given = inputs.rows[token].subspan(inputs.latent_col, cache.cols);
    HostMatrix latent(1, latent_dim);
    std::ranges::copy(given.first(latent_dim), latent.values.begin());
    const NormInputs norm = {.gain = inputs.latent_gain, .epsilon = inputs.epsilon};
    std::ranges::copy(ReferenceNorm(latent, norm, kv_dtype).cells, out.begin());
    const std::vector<double> key =
        Rotate(given.subspan(latent_dim), inputs.cos_sin[batch.positions[token]]);
    for (size_t i = 0; i < key.size(); ++i) {
      const double length = std::hypot(key[i], key[(i + key.size() / 2) % key.size()]);
      out[latent_dim + i] = Estimate{key[i], kFloatError * length}.RoundedTo(kv_dtype);
    }
  }
  return cache;
}

ExpectedMatrix ReferenceLatentAttention(const LatentInputs& inputs, const HostBatch& batch,
                                        const HostMatrix& cache, DType dtype) {
  const LatentShape& shape = inputs.shape;
  ExpectedMatrix out(batch.num_tokens(), shape.num_heads * shape.value_dim);
  for (int seq = 0; seq < batch.num_seqs(); ++seq) {
    std::vector<std::span<const float>> context(batch.seq_lens[seq]);
    if (context.empty()) continue;
    for (int i = 0; i < batch.seq_lens[seq]; ++i) context[i] = cache[batch.SlotOf(seq, i)];
    for (int token = batch.query_starts[seq]; token < batch.query_starts[seq + 1]; ++token) {
      const int position = batch.positions[token];
      for (int head = 0; head < shape.num_heads; ++head) {
        const Mixture sum = Attend(Absorb(inputs, token, position, head),
                                   std::span(context).first(position + 1), shape.latent_dim, dtype);
        for (int col = head * shape.value_dim; col < (head + 1) * shape.value_dim; ++col) {
          out[token][col] = Project(sum, inputs.value_up[col], dtype);
        }
      }
    }
  }
  return out;
}

}  // namespace baton
