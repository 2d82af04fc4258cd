// How far one model's prediction of a token is from another's. Safe from any thread.
#pragma once

#include <span>
#include <vector>

namespace baton {

struct Divergence {
  // Kullback-Leibler, in nats: the mean of log(reference / model) under the reference.
  double kl = 0;
  bool same_best_token = false;
};

// For each row of two matrices of finite logits. Uses several threads.
std::vector<Divergence> CompareLogits(std::span<const float> reference,
                                      std::span<const float> model, int vocab_size);

}  // namespace baton
