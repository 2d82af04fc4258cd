// One row of logits on its way through the sampler chain, and what the stages do with it. Written
// once for host and device code: the threads of a team make each call together, and every one of
// them gets the same result.
//
// A dropped token is at minus infinity, and every other is finite. No stage drops them all, and
// none separates ties. In the stages' files, p is the softmax of the row as a stage finds it, and H
// its entropy.
//
// A Team has:
//   rank(), size()           This thread's number, and how many there are.
//   ForEach(values, body)    Calls body(index, value) where index % size() == rank(), unless the
//                            value is NaN or minus infinity.
//   Sync()                   A barrier, after which all see what all wrote.
//   Sum(x), SumBefore(x)     Of a double, over all threads and over those of lower rank.
//   Best(ScoredToken)        The highest score, and the lowest token among equals.
//   Add(to, x), Raise(to, x), Take(from)
//                            Atomic: adds, takes the maximum, and exchanges for zero.
//   KthLargest(values, k)    For k up to the number of those that ForEach visits.
//   KeyAtMass(values, key_of, mass_of, share)
//                            The largest key such that the values with at least that key have
//                            `share` of the mass, and some. The masses add up to 1.
//   SortDescending(values, room)
//                            The values that ForEach visits, somewhere in twice as much room.
#pragma once

#include <cmath>
#include <cstdint>
#include <span>

#include "kernels/ops.h"
#include "kernels/sampling_noise.h"

namespace baton::samplers {

// Any two kept logits can be subtracted.
inline constexpr float kLargestLogit = 1e30F;

BATON_HOST_DEVICE inline float Finite(float logit) {
  return fmaxf(fminf(logit, kLargestLogit), -kLargestLogit);
}

struct ScoredToken {
  float score = -INFINITY;
  int32_t token = 0;
};

struct Softmax {
  BATON_HOST_DEVICE float Logprob(float logit) const { return logit - best - log_mass; }
  BATON_HOST_DEVICE float LogitAt(float logprob) const { return logprob + log_mass + best; }

  float best = 0;
  float log_mass = 0;
  float entropy = 0;
};

// A draw's random numbers besides those of the tokens. The order decides what a seed produces.
enum class Coin : uint8_t { kXtc, kSkew };

template <typename Team>
class Row {
 public:
  // `index` is a row of args.logits, and `scratch` has kChainScratchRows rows.
  BATON_HOST_DEVICE Row(Team team, const SampleArgs& args, int index, float* scratch)
      : team_(team),
        args_(args),
        params_(args.params[index]),
        given_(static_cast<const float*>(args.logits.data) + int64_t{index} * args.logits.cols),
        history_(args.token_table + params_.token_start),
        logits_(scratch, args.logits.cols),
        room_(scratch + args.logits.cols) {}

  BATON_HOST_DEVICE Team& team() { return team_; }
  BATON_HOST_DEVICE const SampleParams& params() const { return params_; }
  BATON_HOST_DEVICE int size() const { return static_cast<int>(logits_.size()); }
  BATON_HOST_DEVICE float operator[](int token) const { return logits_[token]; }

  // Copies the allowed logits and adds the biases. Returns whether any token is kept.
  BATON_HOST_DEVICE bool Load(int allowed_start) {
    team_.Sync();  // An earlier chain may have had this scratch.
    for (int token = team_.rank(); token < size(); token += team_.size()) {
      logits_[token] = -INFINITY;
    }
    team_.ForEach({given_, logits_.size()}, [&](int token, float logit) {
      if (allowed_start == kNoTokenSet || IsIn(allowed_start, token)) {
        logits_[token] = Finite(logit);
      }
    });
    team_.Sync();
    for (int i = team_.rank(); i < params_.num_biases; i += team_.size()) {
      const LogitBias& bias = args_.biases[params_.bias_start + i];
      logits_[bias.token] += bias.bias;
    }
    team_.Sync();
    return Best().score > -INFINITY;
  }

  // Whether a set in ChainArgs::token_sets has the token.
  BATON_HOST_DEVICE bool IsIn(int set_start, int token) const {
    return (args_.chains.token_sets[set_start + token / 32] >> (token % 32) & 1) != 0;
  }

  // From 0 up to, but not including, 1.
  BATON_HOST_DEVICE double Uniform(Coin coin) const {
    const uint64_t index = (uint64_t{1} << 32) + static_cast<uint64_t>(coin);
    const uint64_t bits = SplitMix(DrawKey(params_.seed, params_.position), index);
    return static_cast<double>(bits >> 11) * 0x1p-53;
  }

  // Reading the row.

  // Calls body(token, logit) for this thread's share of the kept tokens.
  template <typename Body>
  BATON_HOST_DEVICE void ForEach(Body body) {
    team_.ForEach(logits_, body);
  }

  BATON_HOST_DEVICE ScoredToken Best() {
    ScoredToken best;
    ForEach([&](int token, float logit) {
      if (logit > best.score) best = {logit, token};
    });
    return team_.Best(best);
  }

  template <typename Term>
  BATON_HOST_DEVICE double SumOf(Term term) {
    double sum = 0;
    ForEach([&](int /*token*/, float logit) { sum += term(logit); });
    return team_.Sum(sum);
  }

  BATON_HOST_DEVICE int NumKept() {
    return static_cast<int>(SumOf([](float /*logit*/) { return 1; }));
  }

  BATON_HOST_DEVICE Softmax Normalize() {
    const float best = Best().score;
    double mass = 0;
    double distance = 0;
    ForEach([&](int /*token*/, float logit) {
      const float weight = expf(logit - best);
      mass += weight;
      distance += weight * (best - logit);
    });
    mass = team_.Sum(mass);
    return {.best = best,
            .log_mass = static_cast<float>(log(mass)),
            .entropy = static_cast<float>(log(mass) + team_.Sum(distance) / mass)};
  }

  BATON_HOST_DEVICE float KthLargest(int k) { return team_.KthLargest(logits_, k); }

  // The least key of the fewest tokens, those of the largest keys, that hold `share` of the mass.
  template <typename KeyOf>
  BATON_HOST_DEVICE float KeyAtMass(const Softmax& softmax, KeyOf key_of, double share) {
    const auto mass = [=](float logit) { return expf(softmax.Logprob(logit)); };
    return team_.KeyAtMass(logits_, key_of, mass, share);
  }

  BATON_HOST_DEVICE float LogitAtMass(double share) {
    return KeyAtMass(Normalize(), [](float logit) { return logit; }, share);
  }

  // The kept logits in falling order. They last until the next sort or tally.
  BATON_HOST_DEVICE std::span<const float> Sorted() { return team_.SortDescending(logits_, room_); }

  // Changing the row.

  // Replaces each kept logit with change(token, logit).
  template <typename Change>
  BATON_HOST_DEVICE void Transform(Change change) {
    ForEach([&](int token, float logit) { logits_[token] = change(token, logit); });
  }

  template <typename Predicate>
  BATON_HOST_DEVICE void DropIf(Predicate drops) {
    ForEach([&](int token, float logit) {
      if (drops(logit)) logits_[token] = -INFINITY;
    });
  }

  BATON_HOST_DEVICE void DropBelow(float floor) {
    DropIf([&](float logit) { return logit < floor; });
  }

  // The best token stays.
  BATON_HOST_DEVICE void DropLessLikely(const Softmax& softmax, float logprob) {
    DropBelow(fminf(softmax.LogitAt(logprob), softmax.best));
  }

  // Reading the sequence, which has params().position tokens.

  BATON_HOST_DEVICE int32_t TokenAt(int index) const { return history_[index]; }

  // How many of the tokens before `index` equal the sequence's last ones, up to `limit`, and back
  // to any for which breaks(token) holds.
  template <typename Predicate>
  BATON_HOST_DEVICE int MatchLength(int index, int limit, Predicate breaks) const {
    int length = 0;
    for (; length < limit; ++length) {
      const int32_t token = history_[params_.position - 1 - length];
      if (token != history_[index - 1 - length] || breaks(token)) break;
    }
    return length;
  }

  // Calls tally(index, counter) with the counter of each token of the sequence, and then
  // apply(logit, count) once for each kept token whose count is not 0.
  template <typename Tally, typename Apply>
  BATON_HOST_DEVICE void ForEachTallied(Tally tally, Apply apply) {
    auto* counters = reinterpret_cast<int*>(room_);
    const auto for_each_index = [&](auto body) {
      team_.Sync();
      for (int index = team_.rank(); index < params_.position; index += team_.size()) {
        body(index, history_[index]);
      }
    };
    for_each_index([&](int /*index*/, int token) { team_.Take(counters + token); });
    for_each_index([&](int index, int token) { tally(index, counters + token); });
    for_each_index([&](int /*index*/, int token) {
      const int count = team_.Take(counters + token);
      if (count != 0 && logits_[token] > -INFINITY) apply(logits_[token], count);
    });
    team_.Sync();
  }

 private:
  Team team_;
  const SampleArgs& args_;
  const SampleParams& params_;
  const float* given_;
  const int32_t* history_;
  std::span<float> logits_;
  float* room_;  // Two more rows.
};

}  // namespace baton::samplers
