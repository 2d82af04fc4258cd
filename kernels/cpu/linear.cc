// From the outside in: a slab of input rows is repacked once; a task multiplies a block of those
// rows by a few panels; it walks the input features a stretch at a time, so that the stretch of a
// panel stays in the L1 cache; and a tile of rows keeps its sums in registers along that stretch.
#include "kernels/cpu/linear.h"

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "kernels/cpu/panels.h"
#include "kernels/cpu/quantized_linear.h"
#include "kernels/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/linear.cc"
#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "hwy/highway.h"
#include "kernels/cpu/activation-inl.h"
#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace baton::cpu::HWY_NAMESPACE {
namespace {

// A tile holds a vector of each half of a panel for each of its rows.
constexpr int kTileRows = kSumRegisters / 2;
// With kStretch, 192 KiB of input, which stays in the L2 cache for all of a task's panels.
constexpr int kMaxBlockRows = 192;
constexpr int kMaxTaskPanels = 4;
// Input features: 16 KiB of a 16-bit panel.
constexpr int kStretch = 256;
// Blocks are not cut below this many rows, under which a task mostly waits for its weights.
constexpr int kMinBlockRows = 24;
// Enough that the last task to finish keeps the other threads waiting only briefly.
constexpr int kTasksPerThread = 6;
// How far ahead weights are fetched when they are used only once.
constexpr int kStreamAheadBytes = 2048;

// Widens, exactly, the vectors that start at `lane` in both halves of one column of a panel.
template <typename T>
HWY_INLINE void LoadHalves(const T* column, int lane, Floats& low, Floats& high) {
  if constexpr (std::is_same_v<T, hwy::bfloat16_t>) {
    const hn::RebindToUnsigned<FloatTag> words;
    const auto pairs = hn::BitCast(words, hn::Load(hn::ScalableTag<T>(), column + 2 * lane));
    low = hn::BitCast(kFloats, hn::ShiftLeft<16>(pairs));
    high = hn::BitCast(kFloats, hn::And(pairs, hn::Set(words, 0xFFFF0000U)));
  } else if constexpr (std::is_same_v<T, hwy::float16_t>) {
    const hn::Rebind<T, FloatTag> narrow;
    low = hn::PromoteTo(kFloats, hn::Load(narrow, column + lane));
    high = hn::PromoteTo(kFloats, hn::Load(narrow, column + kHalfPanelRows + lane));
  } else {
    low = hn::Load(kFloats, column + lane);
    high = hn::Load(kFloats, column + kHalfPanelRows + lane);
  }
}

// One tile of rows times one stretch of one panel.
template <typename T>
struct Tile {
  const float* in;   // [depth][rows]
  const T* weights;  // [depth][kPanelRows]
  int depth;
  float* sums;  // [rows][kPanelRows]; added to.
  // The tile fetches depth * prefetch_step bytes from here, a little at a time, for later tiles.
  const char* prefetch;
  int prefetch_step;
};

template <typename T, int kRows>
HWY_NOINLINE void MultiplyTile(const Tile<T>& tile) {
  // Few rows leave registers for more of the panel's width, which hides the multipliers' latency.
  constexpr int kVectors = kLanes < kHalfPanelRows && 3 * kRows <= kTileRows ? 2 : 1;
  constexpr int kPasses = kHalfPanelRows / (kVectors * kLanes);
  const char* prefetch = tile.prefetch;
  const int prefetch_step = CeilDiv(tile.prefetch_step, kPasses);

  for (int lane = 0; lane < kHalfPanelRows; lane += kVectors * kLanes) {
    Floats low_sums[kRows * kVectors];
    Floats high_sums[kRows * kVectors];
    HWY_UNROLL(16)
    for (int i = 0; i < kRows * kVectors; ++i) {
      const float* sums = tile.sums + i / kVectors * kPanelRows + lane + i % kVectors * kLanes;
      low_sums[i] = hn::Load(kFloats, sums);
      high_sums[i] = hn::Load(kFloats, sums + kHalfPanelRows);
    }
    const float* in = tile.in;
    const T* const end = tile.weights + tile.depth * kPanelRows;
    for (const T* column = tile.weights; column != end; column += kPanelRows, in += kRows) {
      __builtin_prefetch(prefetch, /*rw=*/0, /*locality=*/2);
      prefetch += prefetch_step;
      HWY_UNROLL(2)
      for (int vector = 0; vector < kVectors; ++vector) {
        Floats low;
        Floats high;
        LoadHalves(column, lane + vector * kLanes, low, high);
        HWY_UNROLL(16)
        for (int row = 0; row < kRows; ++row) {
          const int i = row * kVectors + vector;
          const Floats x = Splat(in[row]);
          low_sums[i] = hn::MulAdd(x, low, low_sums[i]);
          high_sums[i] = hn::MulAdd(x, high, high_sums[i]);
        }
      }
    }
    HWY_UNROLL(16)
    for (int i = 0; i < kRows * kVectors; ++i) {
      float* sums = tile.sums + i / kVectors * kPanelRows + lane + i % kVectors * kLanes;
      hn::Store(low_sums[i], kFloats, sums);
      hn::Store(high_sums[i], kFloats, sums + kHalfPanelRows);
    }
  }
}

// Calls the MultiplyTile for `rows`, which is at most kRows.
template <typename T, int kRows = kTileRows>
HWY_INLINE void MultiplyTileOf(int rows, const Tile<T>& tile) {
  if (rows == kRows) {
    MultiplyTile<T, kRows>(tile);
  } else if constexpr (kRows > 1) {
    MultiplyTileOf<T, kRows - 1>(rows, tile);
  }
}

// What one task computes.
struct Block {
  const float* in;  // The rows, as PackTile leaves them.
  int first_row;
  int rows;
  int first_panel;
  int panels;
};

// Turns a panel's finished `sums`, [block.rows][kPanelRows], into its columns of the output.
void WriteOutputs(const LinearArgs& args, const Block& block, int panel, const float* sums) {
  HWY_ALIGN float bias[kPanelRows] = {};
  for (int index = 0; args.bias != nullptr && index < kPanelRows; ++index) {
    const int weight_row = WeightRowAt(args.weight, args.gated, panel, index);
    if (weight_row >= 0) bias[index] = args.bias[weight_row];
  }
  const int width = args.gated ? kHalfPanelRows : kPanelRows;
  const int count = std::min(width, args.out.cols - panel * width);
  for (int row = 0; row < block.rows; ++row, sums += kPanelRows) {
    float* out = static_cast<float*>(args.out.data) +
                 int64_t{block.first_row + row} * args.out.cols + panel * width;
    for (int i = 0; i < count; i += kLanes) {
      const Floats y = hn::Add(hn::Load(kFloats, sums + i), hn::Load(kFloats, bias + i));
      Floats result = Activate(args.activation, y);
      if (args.gated) {
        const int high = kHalfPanelRows + i;
        result = hn::Mul(result,
                         hn::Add(hn::Load(kFloats, sums + high), hn::Load(kFloats, bias + high)));
      }
      StoreUpTo(result, out + i, count - i);
    }
  }
}

template <typename T>
void MultiplyBlock(const LinearArgs& args, const Block& block) {
  constexpr int kColumnBytes = kPanelRows * sizeof(T);
  const int64_t cols = args.weight.cols;
  const int sums_per_panel = block.rows * kPanelRows;
  HWY_ALIGN float sums[kMaxTaskPanels * kMaxBlockRows * kPanelRows];
  std::fill_n(sums, block.panels * sums_per_panel, 0.0F);

  // The tiles that share a stretch fetch the next between them, so memory is busy all the while.
  const int num_tiles = CeilDiv(block.rows, kTileRows);
  const int prefetch_step = CeilDiv(kColumnBytes, num_tiles);
  for (int col = 0; col < cols; col += kStretch) {
    const int depth = std::min<int>(kStretch, cols - col);
    for (int panel = 0; panel < block.panels; ++panel) {
      const T* weights = static_cast<const T*>(args.weight.data) +
                         ((block.first_panel + panel) * cols + col) * kPanelRows;
      const char* prefetch =
          reinterpret_cast<const char*>(weights) +
          (block.rows <= kTileRows / 3 ? kStreamAheadBytes : depth * kColumnBytes);
      for (int row = 0; row < block.rows; row += kTileRows) {
        const int rows = std::min(kTileRows, block.rows - row);
        MultiplyTileOf<T>(rows, {.in = block.in + row * cols + col * rows,
                                 .weights = weights,
                                 .depth = depth,
                                 .sums = sums + panel * sums_per_panel + row * kPanelRows,
                                 .prefetch = prefetch,
                                 .prefetch_step = prefetch_step});
        prefetch += depth * prefetch_step;
      }
    }
  }
  for (int panel = 0; panel < block.panels; ++panel) {
    WriteOutputs(args, block, block.first_panel + panel, sums + panel * sums_per_panel);
  }
}

// Transposes [rows][cols] to [cols][rows], so that a tile reads its input as one stream.
void PackTile(const float* in, int rows, int64_t cols, float* packed) {
  for (int64_t col = 0; col < cols; ++col) {
    for (int row = 0; row < rows; ++row) *packed++ = in[row * cols + col];
  }
}

// The size of the tasks: as large as leaves every thread several.
struct Blocking {
  int rows = kMaxBlockRows;
  int panels = kMaxTaskPanels;
};

Blocking ChooseBlocking(int rows, int num_panels, int num_threads) {
  Blocking blocking;
  const auto too_few_tasks = [&] {
    return CeilDiv(rows, blocking.rows) * CeilDiv(num_panels, blocking.panels) <
           kTasksPerThread * num_threads;
  };
  // With few rows the weights are the traffic, and they stream best a panel at a time.
  if (rows <= kMinBlockRows) blocking.panels = 1;
  while (blocking.panels > 1 && too_few_tasks()) blocking.panels /= 2;
  while (blocking.rows > kMinBlockRows && too_few_tasks()) blocking.rows /= 2;
  // Evens out the blocks.
  blocking.rows = RoundUp(CeilDiv(rows, CeilDiv(rows, blocking.rows)), kTileRows);
  return blocking;
}

void MultiplySlab(const LinearArgs& args, int first_row, int rows, float* workspace,
                  ThreadPool& pool) {
  const int64_t cols = args.weight.cols;
  const float* in = static_cast<const float*>(args.in.data) + first_row * cols;
  if (rows > 1) {
    pool.ParallelFor(CeilDiv(rows, kTileRows), [&](int tile, int /*thread*/) {
      const int row = tile * kTileRows;
      PackTile(in + row * cols, std::min(kTileRows, rows - row), cols, workspace + row * cols);
    });
    in = workspace;
  }

  const int num_panels = NumPanels(args.weight);
  const Blocking blocking = ChooseBlocking(rows, num_panels, pool.num_threads());
  const int num_row_blocks = CeilDiv(rows, blocking.rows);
  const int num_tasks = num_row_blocks * CeilDiv(num_panels, blocking.panels);
  pool.ParallelFor(num_tasks, [&](int task, int /*thread*/) {
    const int row = task % num_row_blocks * blocking.rows;
    const int panel = task / num_row_blocks * blocking.panels;
    const Block block{.in = in + row * cols,
                      .first_row = first_row + row,
                      .rows = std::min(blocking.rows, rows - row),
                      .first_panel = panel,
                      .panels = std::min(blocking.panels, num_panels - panel)};
    switch (args.weight.dtype) {
      case DType::kF32:
        return MultiplyBlock<float>(args, block);
      case DType::kF16:
        return MultiplyBlock<hwy::float16_t>(args, block);
      case DType::kBF16:
        return MultiplyBlock<hwy::bfloat16_t>(args, block);
      case DType::kFp8:
        return;  // No plain weight has it.
    }
  });
}

}  // namespace
}  // namespace baton::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace baton::cpu {
namespace {

// Input rows repacked at a time, which bounds the workspace.
constexpr int kSlabRows = 768;

HWY_EXPORT(MultiplySlab);

}  // namespace

size_t LinearWorkspaceBytes(const Weight& weight) {
  if (weight.layout != nullptr) return QuantizedWorkspaceBytes(weight);
  return sizeof(float) * kSlabRows * weight.cols;
}

void Linear(const LinearArgs& args, float* workspace, ThreadPool& pool, bool repeats_input) {
  if (args.weight.layout != nullptr) return QuantizedLinear(args, workspace, pool, repeats_input);
  for (int row = 0; row < args.in.rows; row += kSlabRows) {
    const int rows = std::min(kSlabRows, args.in.rows - row);
    HWY_DYNAMIC_DISPATCH(MultiplySlab)(args, row, rows, workspace, pool);
  }
}

}  // namespace baton::cpu
#endif
