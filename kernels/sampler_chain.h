// The sampler chain, written once for host and device code. The threads of a team run it together
// on one row, and every one of them reaches the same result.
//
// The row is a copy of the logits, in which a dropped token is at minus infinity and every other is
// finite. No stage drops them all, and none separates ties. Below, p is the softmax of the row as a
// stage finds it, and H its entropy.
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
#include <numbers>
#include <span>

#include "kernels/ops.h"
#include "kernels/sampler_chain_params.h"
#include "kernels/sampling_noise.h"

namespace baton {

struct ScoredToken {
  float score = -INFINITY;
  int32_t token = 0;
};

template <typename Team>
class ChainSampler {
 public:
  // `scratch` has kChainScratchRows rows.
  BATON_HOST_DEVICE ChainSampler(Team team, const SampleArgs& args, const ChainParams& chain,
                                 float* scratch)
      : team_(team),
        args_(args),
        chain_(chain),
        params_(args.params[chain.row]),
        history_(args.token_table + params_.token_start),
        row_(scratch, args.logits.cols),
        room_(scratch + args.logits.cols) {}

  // Fills in the row's result, but for its logprobs, and leaves the token table alone.
  BATON_HOST_DEVICE void Run() {
    float mu = chain_.mu_is_in_state ? args_.chains.states[chain_.state_index] : chain_.mirostat_mu;
    int token = 0;
    if (Load()) {
      for (const Stage stage : chain_.stages) RunStage(stage);
      token = chain_.mirostat ? DrawWithMirostat(mu) : Draw();
    }
    if (team_.rank() != 0) return;
    args_.results[chain_.row].token = token;
    args_.results[chain_.row].mirostat_mu = mu;
    if (chain_.mirostat) args_.chains.states[chain_.state_index] = mu;
  }

 private:
  // Any two kept logits can be subtracted.
  static constexpr float kLargestLogit = 1e30F;
  static constexpr float kLeastDynamicTemperature = 2e-5F;
  static constexpr int kLongestDryMatch = 100;
  // Indices of a draw's random numbers that no token has.
  static constexpr uint64_t kXtcCoin = uint64_t{1} << 32;
  static constexpr uint64_t kSkewPoint = kXtcCoin + 1;

  struct Softmax {
    BATON_HOST_DEVICE float Logprob(float logit) const { return logit - best - log_mass; }
    BATON_HOST_DEVICE float LogitAt(float logprob) const { return logprob + log_mass + best; }

    float best = 0;
    float log_mass = 0;
    float entropy = 0;
  };

  BATON_HOST_DEVICE void RunStage(Stage stage) {
    switch (stage) {
      case Stage::kDry:
        return Dry();
      case Stage::kPenalties:
        return Penalize();
      case Stage::kNoRepeatNgram:
        return BanRepeatedNgrams();
      case Stage::kTemperature:
        return Temper();
      case Stage::kTopNSigma:
        return KeepTopNSigma();
      case Stage::kTopPTopK:
        return KeepTopKAndTopP();
      case Stage::kTopA:
        return KeepTopA();
      case Stage::kMinP:
        return KeepMinP();
      case Stage::kTailFree:
        return KeepTailFree();
      case Stage::kEta:
        return KeepEta();
      case Stage::kEpsilon:
        return KeepEpsilon();
      case Stage::kTypical:
        return KeepTypical();
      case Stage::kQuadratic:
        return Smooth();
      case Stage::kXtc:
        return ExcludeTopChoices();
    }
  }

  // Copies the allowed logits and adds the biases. Returns whether any token is kept.
  BATON_HOST_DEVICE bool Load() {
    team_.Sync();  // An earlier chain may have had this scratch.
    for (int token = team_.rank(); token < size(); token += team_.size()) row_[token] = -INFINITY;
    const auto* given = static_cast<const float*>(args_.logits.data);
    team_.ForEach({given + int64_t{chain_.row} * size(), row_.size()}, [&](int token, float logit) {
      if (chain_.allowed_start == kNoTokenSet || IsIn(chain_.allowed_start, token)) {
        row_[token] = Finite(logit);
      }
    });
    team_.Sync();
    for (int i = team_.rank(); i < params_.num_biases; i += team_.size()) {
      const LogitBias& bias = args_.biases[params_.bias_start + i];
      row_[bias.token] += bias.bias;
    }
    team_.Sync();
    return Best().score > -INFINITY;
  }

  // The stages that read the sequence.

  // A token that would extend a repeat of the last L tokens loses multiplier * base^(L - allowed).
  // A breaker is in no repeat, and loses nothing.
  BATON_HOST_DEVICE void Dry() {
    if (chain_.dry_multiplier == 0) return;
    const int end = params_.position;
    const int first = chain_.dry_range > 0 && chain_.dry_range < end ? end - chain_.dry_range : 0;
    const auto tally = [&](int index, int* longest) {
      if (index <= first || IsBreaker(history_[index])) return;
      const int limit = index - first < kLongestDryMatch ? index - first : kLongestDryMatch;
      const int length = MatchLength(index, limit, /*stops_at_breakers=*/true);
      if (length >= chain_.dry_allowed_length) team_.Raise(longest, length);
    };
    ForEachTallied(tally, [&](float& logit, int length) {
      const float growth = powf(chain_.dry_base, length - chain_.dry_allowed_length);
      logit = Finite(logit - chain_.dry_multiplier * growth);
    });
  }

  BATON_HOST_DEVICE void Penalize() {
    const float penalty = params_.repetition_penalty;
    if (penalty == 1 && params_.frequency_penalty == 0 && params_.presence_penalty == 0) return;
    // One for being anywhere in the sequence, and one more for each time in the output.
    const auto tally = [&](int index, int* count) {
      team_.Raise(count, 1);
      if (index >= params_.num_prompt_tokens) team_.Add(count, 1);
    };
    ForEachTallied(tally, [&](float& logit, int count) {
      logit = logit > 0 ? logit / penalty : logit * penalty;
      if (count > 1) logit -= params_.frequency_penalty * (count - 1) + params_.presence_penalty;
      logit = Finite(logit);
    });
  }

  BATON_HOST_DEVICE void BanRepeatedNgrams() {
    const int length = chain_.no_repeat_ngram_size - 1;
    if (length < 0) return;
    const auto tally = [&](int index, int* banned) {
      if (index >= length && MatchLength(index, length, false) == length) team_.Raise(banned, 1);
    };
    int num_banned = 0;
    ForEachTallied(tally, [&](float& /*logit*/, int /*banned*/) { ++num_banned; });
    if (team_.Sum(num_banned) == NumKept()) return;
    ForEachTallied(tally, [](float& logit, int /*banned*/) { logit = -INFINITY; });
  }

  // How many of the tokens before `index` equal the sequence's last ones, up to `limit`.
  BATON_HOST_DEVICE int MatchLength(int index, int limit, bool stops_at_breakers) const {
    int length = 0;
    for (; length < limit; ++length) {
      const int32_t token = history_[params_.position - 1 - length];
      if (token != history_[index - 1 - length] || (stops_at_breakers && IsBreaker(token))) break;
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
      if (count != 0 && row_[token] > -INFINITY) apply(row_[token], count);
    });
    team_.Sync();
  }

  // The stages that reshape the row.

  // A temperature of 0 keeps only the best token. A dynamic one is min + (max - min) *
  // (H / log(number of tokens))^exponent.
  BATON_HOST_DEVICE void Temper() {
    float temperature = params_.temperature;
    if (temperature == 0) {
      const int best = Best().token;
      return team_.ForEach(row_, [&](int token, float /*logit*/) {
        if (token != best) row_[token] = -INFINITY;
      });
    }
    if (chain_.dynatemp_max > 0) {
      const float most_entropy = logf(NumKept());
      if (most_entropy == 0) return;
      const float flatness = fminf(Normalize().entropy / most_entropy, 1);
      const float range = chain_.dynatemp_max - chain_.dynatemp_min;
      temperature = fmaxf(chain_.dynatemp_min + range * powf(flatness, chain_.dynatemp_exponent),
                          kLeastDynamicTemperature);
    }
    if (temperature == 1) return;
    team_.ForEach(row_, [&](int token, float logit) { row_[token] = Finite(logit / temperature); });
  }

  // At a distance d below the best, the logit becomes best - f (3 - c) / 2 d^2 - f (c - 1) / 2 d^3.
  BATON_HOST_DEVICE void Smooth() {
    if (chain_.smoothing_factor == 0) return;
    const double square = chain_.smoothing_factor * (3.0 - chain_.smoothing_curve) / 2;
    const double cube = chain_.smoothing_factor * (chain_.smoothing_curve - 1.0) / 2;
    const double best = Best().score;
    team_.ForEach(row_, [&](int token, float logit) {
      const double distance = best - logit;
      const double smoothed = best - distance * distance * (square + cube * distance);
      row_[token] = static_cast<float>(fmax(fmin(smoothed, +kLargestLogit), -kLargestLogit));
    });
  }

  // The stages that drop tokens.

  BATON_HOST_DEVICE void KeepTopNSigma() {
    if (chain_.nsigma == 0) return;
    const double count = NumKept();
    if (count < 2) return;
    const double mean = SumOf([](double logit) { return logit; }) / count;
    const double squares = SumOf([&](double logit) { return (logit - mean) * (logit - mean); });
    const double floor = Best().score - chain_.nsigma * sqrt(squares / (count - 1));
    DropIf([&](float logit) { return logit < floor; });
  }

  BATON_HOST_DEVICE void KeepTopKAndTopP() {
    if (params_.top_k > 0 && params_.top_k < NumKept()) {
      DropBelow(team_.KthLargest(row_, params_.top_k));
    }
    if (params_.top_p < 1) DropBelow(LogitAtMass(params_.top_p));
  }

  BATON_HOST_DEVICE void KeepTopA() {
    if (chain_.top_a == 0) return;
    const Softmax softmax = Normalize();
    DropLessLikely(softmax, logf(chain_.top_a) + 2 * softmax.Logprob(softmax.best));
  }

  BATON_HOST_DEVICE void KeepMinP() {
    if (params_.min_p > 0) DropBelow(Best().score + logf(fminf(params_.min_p, 1)));
  }

  BATON_HOST_DEVICE void KeepEta() {
    if (chain_.eta_cutoff == 0) return;
    const Softmax softmax = Normalize();
    const float log_eta = logf(chain_.eta_cutoff);
    DropLessLikely(softmax, fminf(log_eta, log_eta / 2 - softmax.entropy));
  }

  BATON_HOST_DEVICE void KeepEpsilon() {
    if (chain_.epsilon_cutoff > 0) DropLessLikely(Normalize(), logf(chain_.epsilon_cutoff));
  }

  // Keeps the fewest tokens, those whose surprise is closest to H, that hold typical_p.
  BATON_HOST_DEVICE void KeepTypical() {
    if (chain_.typical_p >= 1) return;
    const Softmax softmax = Normalize();
    const auto closeness = [=](float logit) {
      return 0 - fabsf(softmax.Logprob(logit) + softmax.entropy);
    };
    const auto mass = [=](float logit) { return expf(softmax.Logprob(logit)); };
    const float least = team_.KeyAtMass(row_, closeness, mass, chain_.typical_p);
    DropIf([&](float logit) { return closeness(logit) < least; });
  }

  // The bend at rank r is |p[r] - 2 p[r + 1] + p[r + 2]|, over the whole vocabulary in falling
  // order. Keeps the ranks up to the first at which the bends so far exceed tfs of them all.
  BATON_HOST_DEVICE void KeepTailFree() {
    if (chain_.tfs >= 1) return;
    const std::span<const float> sorted = team_.SortDescending(row_, room_);
    const int num_kept = static_cast<int>(sorted.size());
    const int num_bends = num_kept < size() - 2 ? num_kept : size() - 2;
    const int per_thread = (num_bends + team_.size() - 1) / team_.size();
    const int first = team_.rank() * per_thread;
    // In double, or rounding would add more than the bends of a long tail.
    const auto weight = [&](int rank) {
      return rank < num_kept ? exp(double{sorted[rank]} - sorted[0]) : 0;
    };
    const auto for_each_bend = [&](auto body) {
      double here = weight(first);
      double next = weight(first + 1);
      for (int rank = first; rank < first + per_thread && rank < num_bends; ++rank) {
        const double after = weight(rank + 2);
        body(rank, fabs(here - 2 * next + after));
        here = next;
        next = after;
      }
    };

    double own = 0;
    for_each_bend([&](int /*rank*/, double bend) { own += bend; });
    const double limit = chain_.tfs * team_.Sum(own);
    double so_far = team_.SumBefore(own);
    ScoredToken last;
    for_each_bend([&](int rank, double bend) {
      so_far += bend;
      if (so_far > limit) last.score = fmaxf(last.score, sorted[rank]);
    });
    DropBelow(team_.Best(last).score);
  }

  BATON_HOST_DEVICE void ExcludeTopChoices() {
    if (Uniform(kXtcCoin) >= chain_.xtc_probability) return;
    const float floor = Normalize().LogitAt(logf(chain_.xtc_threshold));
    ScoredToken lowest;  // Negated.
    team_.ForEach(row_, [&](int /*token*/, float logit) {
      if (logit >= floor) lowest.score = fmaxf(lowest.score, -logit);
    });
    const float ceiling = -team_.Best(lowest).score;
    DropIf([&](float logit) { return logit > ceiling; });
  }

  // Drawing.

  // Drops tokens whose surprise is over mu bits, and moves mu by that of the token drawn.
  BATON_HOST_DEVICE int DrawWithMirostat(float& mu) {
    constexpr float kNatsPerBit = std::numbers::ln2_v<float>;
    const Softmax softmax = Normalize();
    DropLessLikely(softmax, -mu * kNatsPerBit);
    const int token = Draw();
    const float surprise = -softmax.Logprob(row_[token]) / kNatsPerBit;
    mu = Finite(mu - chain_.mirostat_eta * (surprise - chain_.mirostat_tau));
    return token;
  }

  // With skew, the mass up to each token, in falling order, is raised to the power exp(skew). So
  // the draw is the token at which the plain mass reaches that root of a uniform number.
  BATON_HOST_DEVICE int Draw() {
    if (chain_.skew > 0) {
      const float drawn = LogitAtMass(pow(Uniform(kSkewPoint), exp(-double{chain_.skew})));
      DropIf([&](float logit) { return logit != drawn; });
    }
    const float best = Best().score;
    const uint64_t draw_key = DrawKey(params_.seed, params_.position);
    ScoredToken winner;
    team_.ForEach(row_, [&](int token, float logit) {
      if (logit - best + NoiseBound(draw_key, token) <= winner.score) return;
      const float score = logit - best + GumbelNoise(draw_key, token);
      if (score > winner.score) winner = {score, token};
    });
    return team_.Best(winner).token;
  }

  // What the stages share.

  BATON_HOST_DEVICE int size() const { return static_cast<int>(row_.size()); }

  BATON_HOST_DEVICE static float Finite(float logit) {
    return fmaxf(fminf(logit, kLargestLogit), -kLargestLogit);
  }

  BATON_HOST_DEVICE bool IsIn(int set_start, int token) const {
    return (args_.chains.token_sets[set_start + token / 32] >> (token % 32) & 1) != 0;
  }

  BATON_HOST_DEVICE bool IsBreaker(int token) const {
    return chain_.breakers_start != kNoTokenSet && IsIn(chain_.breakers_start, token);
  }

  // From 0 up to, but not including, 1.
  BATON_HOST_DEVICE double Uniform(uint64_t index) const {
    const uint64_t bits = SplitMix(DrawKey(params_.seed, params_.position), index);
    return static_cast<double>(bits >> 11) * 0x1p-53;
  }

  BATON_HOST_DEVICE ScoredToken Best() {
    ScoredToken best;
    team_.ForEach(row_, [&](int token, float logit) {
      if (logit > best.score) best = {logit, token};
    });
    return team_.Best(best);
  }

  template <typename Term>
  BATON_HOST_DEVICE double SumOf(Term term) {
    double sum = 0;
    team_.ForEach(row_, [&](int /*token*/, float logit) { sum += term(logit); });
    return team_.Sum(sum);
  }

  BATON_HOST_DEVICE int NumKept() {
    return static_cast<int>(SumOf([](float /*logit*/) { return 1; }));
  }

  BATON_HOST_DEVICE Softmax Normalize() {
    const float best = Best().score;
    double mass = 0;
    double distance = 0;
    team_.ForEach(row_, [&](int /*token*/, float logit) {
      const float weight = expf(logit - best);
      mass += weight;
      distance += weight * (best - logit);
    });
    mass = team_.Sum(mass);
    return {.best = best,
            .log_mass = static_cast<float>(log(mass)),
            .entropy = static_cast<float>(log(mass) + team_.Sum(distance) / mass)};
  }

  // The least of the fewest largest logits that hold `share` of the mass.
  BATON_HOST_DEVICE float LogitAtMass(double share) {
    const Softmax softmax = Normalize();
    const auto mass = [=](float logit) { return expf(softmax.Logprob(logit)); };
    return team_.KeyAtMass(row_, [](float logit) { return logit; }, mass, share);
  }

  template <typename Predicate>
  BATON_HOST_DEVICE void DropIf(Predicate drops) {
    team_.ForEach(row_, [&](int token, float logit) {
      if (drops(logit)) row_[token] = -INFINITY;
    });
  }

  BATON_HOST_DEVICE void DropBelow(float floor) {
    DropIf([&](float logit) { return logit < floor; });
  }

  // The best token stays.
  BATON_HOST_DEVICE void DropLessLikely(const Softmax& softmax, float logprob) {
    DropBelow(fminf(softmax.LogitAt(logprob), softmax.best));
  }

  Team team_;
  const SampleArgs& args_;
  const ChainParams& chain_;
  const SampleParams& params_;
  const int32_t* history_;
  std::span<float> row_;
  float* room_;  // Two more rows.
};

}  // namespace baton
