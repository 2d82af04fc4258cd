#include "worker/perplexity/divergence.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstddef>
#include <thread>

namespace baton {
namespace {

constexpr unsigned kMaxThreads = 16;

Divergence CompareRow(std::span<const float> reference, std::span<const float> model) {
  const auto reference_best = std::ranges::max_element(reference);
  const auto model_best = std::ranges::max_element(model);
  double reference_sum = 0;
  double model_sum = 0;
  double gaps = 0;
  for (size_t token = 0; token < reference.size(); ++token) {
    const float of_reference = reference[token] - *reference_best;
    const float of_model = model[token] - *model_best;
    const double weight = std::exp(of_reference);
    reference_sum += weight;
    model_sum += std::exp(of_model);
    gaps += weight * (of_reference - of_model);
  }
  return {gaps / reference_sum + std::log(model_sum / reference_sum),
          reference_best - reference.begin() == model_best - model.begin()};
}

}  // namespace

std::vector<Divergence> CompareLogits(std::span<const float> reference,
                                      std::span<const float> model, int vocab_size) {
  std::vector<Divergence> rows(reference.size() / vocab_size);
  std::atomic<size_t> next_row = 0;
  const auto compare = [&] {
    for (size_t row = next_row++; row < rows.size(); row = next_row++) {
      rows[row] = CompareRow(reference.subspan(row * vocab_size, vocab_size),
                             model.subspan(row * vocab_size, vocab_size));
    }
  };
  {
    std::vector<std::jthread> threads(
        std::clamp(std::thread::hardware_concurrency(), 1U, kMaxThreads));
    for (std::jthread& thread : threads) thread = std::jthread(compare);
  }
  return rows;
}

}  // namespace baton
