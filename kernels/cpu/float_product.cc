// A task fills some rows of a panel of columns. It packs a stretch of the right operand's panel
// into the L1 cache, and a tile of rows keeps its sums in registers along that stretch.
#include "kernels/cpu/float_product.h"

#include <algorithm>
#include <cstdint>

#include "kernels/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/float_product.cc"
#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "hwy/highway.h"
#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace baton::cpu::HWY_NAMESPACE {
namespace {

constexpr int kTileRows = 6;
constexpr int kVectors = kSumRegisters / kTileRows;
constexpr int kPanelCols = kVectors * kLanes;
constexpr int kStretch = 8192 / kPanelCols;
constexpr int kTaskRows = 40 * kTileRows;

// Leaves `right` as [rows][kPanelCols], padded with zeros.
void PackPanel(const View& right, float* panel) {
  for (int row = 0; row < right.rows; ++row, panel += kPanelCols) {
    if (right.col_stride == 1 && right.cols == kPanelCols) {
      std::copy_n(&right.At(row, 0), kPanelCols, panel);
      continue;
    }
    for (int col = 0; col < kPanelCols; ++col) {
      panel[col] = col < right.cols ? right.At(row, col) : 0;
    }
  }
}

// `out` and `left` have at most kTileRows rows.
HWY_NOINLINE void MultiplyTile(const View& out, const View& left, const float* panel, float factor,
                               bool accumulate) {
  const float* rows[kTileRows];
  for (int row = 0; row < kTileRows; ++row) rows[row] = &left.At(std::min(row, left.rows - 1), 0);
  Floats sums[kTileRows * kVectors];
  HWY_UNROLL(24)
  for (Floats& sum : sums) sum = hn::Zero(kFloats);
  const int64_t step = left.col_stride;
  for (int64_t at = 0; at != left.cols * step; at += step, panel += kPanelCols) {
    HWY_UNROLL(24)
    for (int i = 0; i < kTileRows * kVectors; ++i) {
      sums[i] = hn::MulAdd(Splat(rows[i / kVectors][at]),
                           hn::Load(kFloats, panel + i % kVectors * kLanes), sums[i]);
    }
  }
  HWY_ALIGN float tile[kTileRows * kPanelCols];
  HWY_UNROLL(24)
  for (int i = 0; i < kTileRows * kVectors; ++i) hn::Store(sums[i], kFloats, tile + i * kLanes);
  for (int row = 0; row < out.rows; ++row) {
    for (int col = 0; col < out.cols; col += kLanes) {
      float* to = &out.At(row, col);
      const Floats before = accumulate ? LoadUpTo(to, out.cols - col) : hn::Zero(kFloats);
      const Floats sum = hn::Load(kFloats, tile + row * kPanelCols + col);
      StoreUpTo(hn::MulAdd(sum, Splat(factor), before), to, out.cols - col);
    }
  }
}

void MultiplyPanel(const MultiplyArgs& args, const View& out, const View& left, const View& right) {
  HWY_ALIGN float panel[kStretch * kPanelCols];
  for (int first = 0; first < left.cols; first += kStretch) {
    const int depth = std::min(kStretch, left.cols - first);
    PackPanel(right.Rows(first, depth), panel);
    for (int row = 0; row < out.rows; row += kTileRows) {
      const int rows = std::min(kTileRows, out.rows - row);
      MultiplyTile(out.Rows(row, rows), left.Rows(row, rows).Cols(first, depth), panel, args.factor,
                   args.accumulate || first > 0);
    }
  }
}

void MultiplyAll(const MultiplyArgs& args, ThreadPool& pool) {
  const int num_panels = CeilDiv(args.out.cols, kPanelCols);
  const int num_blocks = CeilDiv(args.out.rows, kTaskRows);
  pool.ParallelFor(args.count * num_blocks * num_panels, [&](int task, int /*thread*/) {
    const auto operand = [index = task / num_panels / num_blocks](View view, int64_t step) {
      view.data = view.floats() + index * step;
      return view;
    };
    const int row = task / num_panels % num_blocks * kTaskRows;
    const int col = task % num_panels * kPanelCols;
    const int rows = std::min(kTaskRows, args.out.rows - row);
    const int cols = std::min(kPanelCols, args.out.cols - col);
    MultiplyPanel(args, operand(args.out, args.out_step).Rows(row, rows).Cols(col, cols),
                  operand(args.left, args.left_step).Rows(row, rows),
                  operand(args.right, args.right_step).Cols(col, cols));
  });
}

}  // namespace
}  // namespace baton::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace baton::cpu {
namespace {

HWY_EXPORT(MultiplyAll);

}  // namespace

void MultiplyFloats(const MultiplyArgs& args, ThreadPool& pool) {
  HWY_DYNAMIC_DISPATCH(MultiplyAll)(args, pool);
}

}  // namespace baton::cpu
#endif
