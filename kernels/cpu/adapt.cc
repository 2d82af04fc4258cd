#include "kernels/cpu/adapt.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/cpu/rowwise.h"
#include "kernels/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/adapt.cc"
#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "hwy/highway.h"
#include "kernels/cpu/activation-inl.h"
#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace baton::cpu::HWY_NAMESPACE {
namespace {

// out[i] += rows[i] . x, for rows of `size` elements that follow each other.
void AddProducts(std::span<float> out, const float* rows, const float* x, int size) {
  constexpr int kRowsAtOnce = 4;
  const int count = static_cast<int>(out.size());
  for (int first = 0; first < count; first += kRowsAtOnce) {
    Floats sums[kRowsAtOnce];
    const float* starts[kRowsAtOnce];
    for (int j = 0; j < kRowsAtOnce; ++j) {
      sums[j] = hn::Zero(kFloats);
      starts[j] = rows + int64_t{std::min(first + j, count - 1)} * size;
    }
    for (int i = 0; i < size; i += kLanes) {
      const Floats inputs = LoadUpTo(x + i, size - i);
      for (int j = 0; j < kRowsAtOnce; ++j) {
        sums[j] = hn::MulAdd(LoadUpTo(starts[j] + i, size - i), inputs, sums[j]);
      }
    }
    for (int j = 0; j < kRowsAtOnce && first + j < count; ++j) {
      out[first + j] += hn::ReduceSum(kFloats, sums[j]);
    }
  }
}

void ActivateRow(const ActivateArgs& args, int row) {
  const float* in = RowOf(args.in, row);
  float* out = RowOf(args.out, row);
  const int cols = args.out.cols;
  for (int i = 0; i < cols; i += kLanes) {
    Floats y = Activate(args.activation, LoadUpTo(in + i, cols - i));
    if (args.in.cols > cols) y = hn::Mul(y, LoadUpTo(in + cols + i, cols - i));
    StoreUpTo(y, out + i, cols - i);
  }
}

}  // namespace
}  // namespace baton::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace baton::cpu {
namespace {

HWY_EXPORT(AddProducts);
HWY_EXPORT(ActivateRow);

// Few enough that a piece of A or B stays in the cache for all the tokens of a tile.
constexpr int kRanksPerTask = 4;
constexpr int kColsPerTask = 256;

// One tile's view of the op.
class TileWork {
 public:
  TileWork(const AdaptArgs& args, int num_parts, int index)
      : args_(args), tile_(args.tiles.tiles[index]) {
    if (tile_.slot < 0) return;
    const std::byte* slot =
        static_cast<const std::byte*>(args.slots) + tile_.slot * args.slot_bytes;
    const AdapterSite& site = reinterpret_cast<const AdapterSite*>(slot)[args.site];
    a_ = reinterpret_cast<const float*>(slot + site.a_offset);
    b_ = reinterpret_cast<const float*>(slot + site.b_offset);
    rank_ = static_cast<int>(site.rank);
    num_inner_ = num_parts * rank_;
    inner_ = args.scratch + int64_t{index} * kAdapterTileTokens * num_parts * args.max_rank;
  }

  // From this row of the parts' A, stacked.
  void Shrink(int first) const {
    const int cols = args_.in.cols;
    for (int i = 0; first < num_inner_ && HasToken(i); ++i) {
      const std::span<float> inner(inner_ + i * num_inner_ + first, kRanksPerTask);
      std::ranges::fill(inner, 0.0F);
      HWY_DYNAMIC_DISPATCH(AddProducts)(inner, a_ + int64_t{first} * cols,
                                        RowOf(args_.in, tile_.tokens[i]), cols);
    }
  }

  // From this column of the output.
  void Expand(int first) const {
    int part_start = 0;
    for (int part = 0; rank_ > 0 && part < kMaxAdapterParts; ++part) {
      const int begin = std::max(first, part_start);
      part_start += args_.part_cols[part];
      const int end = std::min(first + kColsPerTask, part_start);
      for (int i = 0; begin < end && HasToken(i); ++i) {
        float* out = RowOf(args_.out, tile_.tokens[i]);
        HWY_DYNAMIC_DISPATCH(AddProducts)({out + begin, out + end}, b_ + int64_t{begin} * rank_,
                                          inner_ + i * num_inner_ + part * rank_, rank_);
      }
    }
  }

 private:
  bool HasToken(int i) const { return i < kAdapterTileTokens && tile_.tokens[i] >= 0; }

  const AdaptArgs& args_;
  const AdapterTile& tile_;
  const float* a_ = nullptr;
  const float* b_ = nullptr;
  int rank_ = 0;
  int num_inner_ = 0;
  float* inner_ = nullptr;  // [tokens][parts][rank]
};

}  // namespace

void Adapt(const AdaptArgs& args, ThreadPool& pool) {
  const int num_parts = kMaxAdapterParts - static_cast<int>(std::ranges::count(args.part_cols, 0));
  const int shrinks = num_parts * args.max_rank / kRanksPerTask;
  pool.ParallelFor(args.tiles.count * shrinks, [&](int task, int /*thread*/) {
    TileWork(args, num_parts, task / shrinks).Shrink(task % shrinks * kRanksPerTask);
  });
  const int expands = CeilDiv(args.out.cols, kColsPerTask);
  pool.ParallelFor(args.tiles.count * expands, [&](int task, int /*thread*/) {
    TileWork(args, num_parts, task / expands).Expand(task % expands * kColsPerTask);
  });
}

void Activate(const ActivateArgs& args, ThreadPool& pool) {
  pool.ParallelFor(args.out.rows,
                   [&](int row, int /*thread*/) { HWY_DYNAMIC_DISPATCH(ActivateRow)(args, row); });
}

}  // namespace baton::cpu
#endif
