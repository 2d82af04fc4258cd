#include "kernels/cpu/sample_chain.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <span>
#include <utility>
#include <vector>

#include "kernels/samplers/chain.h"

namespace baton::cpu {
namespace {

using samplers::ScoredToken;

// A Team of one thread.
struct Alone {
  static int rank() { return 0; }
  static int size() { return 1; }
  static void Sync() {}
  static double Sum(double value) { return value; }
  static double SumBefore(double /*value*/) { return 0; }
  static ScoredToken Best(ScoredToken own) { return own; }
  static void Add(int* to, int value) { *to += value; }
  static void Raise(int* to, int value) { *to = std::max(*to, value); }
  static int Take(int* from) { return std::exchange(*from, 0); }

  template <typename Body>
  static void ForEach(std::span<const float> values, Body body) {
    for (int index = 0; index < std::ssize(values); ++index) {
      if (values[index] > -INFINITY) body(index, values[index]);
    }
  }

  static float KthLargest(std::span<const float> values, int k) {
    std::vector<float> kept;
    ForEach(values, [&](int /*index*/, float value) { kept.push_back(value); });
    std::ranges::nth_element(kept, kept.begin() + k - 1, std::greater());
    return kept[k - 1];
  }

  // Halves the candidates by selection, so nothing is sorted.
  template <typename KeyOf, typename MassOf>
  static float KeyAtMass(std::span<const float> values, KeyOf key_of, MassOf mass_of,
                         double share) {
    struct Item {
      float key;
      float mass;
    };
    std::vector<Item> items;
    double total = 0;
    ForEach(values, [&](int /*index*/, float value) {
      const float mass = mass_of(value);
      if (mass > 0) items.push_back({key_of(value), mass});
      total += mass;
    });
    double missing = share * total;
    std::span<Item> undecided = items;
    while (undecided.size() > 1) {
      const size_t half = undecided.size() / 2;
      std::ranges::nth_element(undecided, undecided.begin() + half, std::greater(), &Item::key);
      double mass = 0;
      for (const Item& item : undecided.first(half)) mass += item.mass;
      if (mass >= missing) {
        undecided = undecided.first(half);
      } else {
        missing -= mass;
        undecided = undecided.subspan(half);
      }
    }
    return undecided.front().key;
  }

  static std::span<const float> SortDescending(std::span<const float> values, float* room) {
    float* end = room;
    ForEach(values, [&](int /*index*/, float value) { *end++ = value; });
    std::sort(room, end, std::greater());
    return {room, end};
  }
};

}  // namespace

void RunChains(const SampleArgs& args, ThreadPool& pool) {
  const ChainArgs& chains = args.chains;
  if (chains.count == 0) return;
  const int stride = std::min(chains.count, chains.num_at_once);
  pool.ParallelFor(stride, [&](int first, int /*thread*/) {
    float* scratch = args.scratch + int64_t{first} * kChainScratchRows * args.logits.cols;
    for (int index = first; index < chains.count; index += stride) {
      RunChain(Alone(), args, chains.params[index], scratch);
    }
  });
  // Afterwards, since the rows of a draft are of one sequence, and read each other's positions.
  for (const ChainParams& chain : std::span(chains.params, chains.count)) {
    const SampleParams& params = args.params[chain.row];
    args.token_table[params.token_start + params.position] = args.results[chain.row].token;
  }
}

}  // namespace baton::cpu
