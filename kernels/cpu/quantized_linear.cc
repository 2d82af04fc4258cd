// From the outside in: a slab of tokens is rounded once; a task multiplies a bunch of those tokens
// by a few panels; it walks the columns a stretch at a time, so that the panels share that stretch
// of the input in the cache; and quantized_kernels.h does the rest.
#include "kernels/cpu/quantized_linear.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "absl/log/check.h"
#include "kernels/cpu/quantized_kernels.h"
#include "kernels/cpu/quantized_panels.h"
#include "kernels/cpu/rowwise.h"
#include "kernels/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/quantized_linear.cc"
#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "hwy/highway.h"
#include "kernels/cpu/activation-inl.h"
#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace baton::cpu::HWY_NAMESPACE {
namespace {

// The inputs of the block at `col`: in place if they lie in order, or else gathered in `spare`.
HWY_INLINE const float* BlockInputs(const InputForm& form, const float* in, int in_cols, int col,
                                    FloatBlock& spare) {
  if (form.sources.empty() && col + kBlockCols <= in_cols) return in + col;
  for (int i = 0; i < kBlockCols; ++i) {
    const int source = form.sources.empty() ? col + i : form.sources[col + i];
    spare.values[i] = source >= 0 && source < in_cols ? in[source] : 0;
  }
  return spare.values;
}

HWY_INLINE void RoundBlock(const InputForm& form, const float* in, RoundedBlock& out) {
  Floats sizes = hn::Abs(hn::LoadU(kFloats, in));
  for (int i = kLanes; i < kBlockCols; i += kLanes) {
    sizes = hn::Max(sizes, hn::Abs(hn::LoadU(kFloats, in + i)));
  }
  // The floor keeps the reciprocal finite.
  const float largest = std::max(hn::ReduceMax(kFloats, sizes), 1e-30F);
  out.scale = largest / INT8_MAX;
  const Floats factor = Splat(INT8_MAX / largest);

  const hn::Rebind<int8_t, FloatTag> narrow;
  const int group_cols = form.half_blocks ? kBlockCols / 2 : kBlockCols;
  for (int start = 0, group = 0; start < kBlockCols; start += group_cols, ++group) {
    Ints sums = hn::Zero(kInts);
    for (int i = start; i < start + group_cols; i += kLanes) {
      const Ints levels = hn::NearestInt(hn::Mul(hn::LoadU(kFloats, in + i), factor));
      hn::StoreU(hn::DemoteTo(narrow, levels), narrow, out.levels + i);
      sums = hn::Add(sums, levels);
    }
    const int sum = hn::ReduceSum(kInts, sums);
    if (form.level_bias != 0) {
      out.groups[group].start = -form.level_bias * sum;
    } else {
      out.groups[group].sum = static_cast<float>(sum);
    }
  }
}

// Writes one token's blocks to `out`, `stride` blocks apart.
void PrepareToken(const InputForm& form, const float* in, int in_cols, int64_t stride, void* out) {
  for (int col = 0; col < form.cols; col += kBlockCols) {
    FloatBlock spare;
    const float* values = BlockInputs(form, in, in_cols, col, spare);
    const int64_t index = col / kBlockCols * stride;
    if (form.floats) {
      std::memcpy(static_cast<FloatBlock*>(out) + index, values, sizeof(FloatBlock));
    } else {
      RoundBlock(form, values, static_cast<RoundedBlock*>(out)[index]);
    }
  }
}

// Turns one panel's sums into outputs. Each run has [tokens][kPanelRows] of them, `run_stride`
// floats after the last's.
void WriteOutputs(const LinearArgs& args, const Section& section, int panel, Range tokens,
                  const float* sums, int run_stride) {
  const int first = panel * kPanelRows;
  const int count = std::min(kPanelRows, section.outputs - first);
  for (int i = 0; i < count; i += kLanes) {
    Floats scales[2] = {hn::Zero(kFloats), hn::Zero(kFloats)};
    Floats biases[2] = {hn::Zero(kFloats), hn::Zero(kFloats)};
    for (int side = 0; side < std::ssize(section.runs); ++side) {
      const PanelRun& run = section.runs[side];
      scales[side] = hn::LoadU(kFloats, RowScales(args.weight, run, panel) + i);
      if (args.bias != nullptr) {
        biases[side] = LoadUpTo(args.bias + run.first_row + first + i, count - i);
      }
    }
    for (int token = 0; token < tokens.count; ++token) {
      const float* from = sums + token * kPanelRows + i;
      Floats y =
          Activate(args.activation, hn::MulAdd(hn::Load(kFloats, from), scales[0], biases[0]));
      if (args.gated) {
        y = hn::Mul(y, hn::MulAdd(hn::Load(kFloats, from + run_stride), scales[1], biases[1]));
      }
      float* out = RowOf(args.out, tokens.first + token) + section.runs[0].first_row + first;
      StoreUpTo(y, out + i, count - i);
    }
  }
}

}  // namespace
}  // namespace baton::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace baton::cpu {
namespace {

// Tokens prepared at a time, which bounds the workspace.
constexpr int kSlabTokens = 512;
// Enough to make decoding a block cheap, and few enough that a stretch of their inputs (22 KiB) and
// a panel's sums (8 KiB) fit the L1 cache.
constexpr int kMaxBunchTokens = 64;
// Tokens that a task prepares; their blocks are neighbours, and share cache lines.
constexpr int kPrepareTokens = 4;
constexpr int kMaxTaskPanels = 4;
// Up to here the weights are the traffic, and they stream best a panel at a time.
constexpr int kMaxStreamingTokens = 8;
// Enough that the last task to finish keeps the other threads waiting only briefly.
constexpr int kTasksPerThread = 8;

HWY_EXPORT(PrepareToken);
HWY_EXPORT(WriteOutputs);

size_t BlockBytes(const InputForm& form) {
  return form.floats ? sizeof(FloatBlock) : sizeof(RoundedBlock);
}

size_t TokenBytes(const InputForm& form) { return form.cols / kBlockCols * BlockBytes(form); }

Stretch StretchAt(const Weight& weight, const PanelRun& run, int panel, int col) {
  const auto* first = reinterpret_cast<const uint8_t*>(RowScales(weight, run, panel) + kPanelRows);
  return {.format = &run.format,
          .data = first + col / kStretchCols * run.format.StretchBytes(kStretchCols),
          .cols = std::min(kStretchCols, LayoutOf(weight).inputs[run.input].cols - col)};
}

// Some tokens of one Linear. The workspace holds [input form][bunch][block][token of the bunch].
class Slab {
 public:
  Slab(const LinearArgs& args, Range tokens, void* workspace)
      : args_(args),
        layout_(LayoutOf(args.weight)),
        tokens_(tokens),
        num_bunches_(CeilDiv(tokens.count, kMaxBunchTokens)),
        bunch_tokens_(RoundUp(CeilDiv(tokens.count, num_bunches_), kAmxTokens)),
        workspace_(static_cast<char*>(workspace)) {}

  void Prepare(ThreadPool& pool) const {
    pool.ParallelFor(CeilDiv(tokens_.count, kPrepareTokens), [&](int task, int /*thread*/) {
      const int end = std::min(tokens_.count, (task + 1) * kPrepareTokens);
      for (int token = task * kPrepareTokens; token < end; ++token) {
        const Range bunch = Bunch(token / bunch_tokens_);
        for (int input = 0; input < std::ssize(layout_.inputs); ++input) {
          const InputForm& form = layout_.inputs[input];
          HWY_DYNAMIC_DISPATCH(PrepareToken)(
              form, RowOf(args_.in, tokens_.first + token), args_.in.cols, bunch.count,
              Prepared(input, bunch) + (token - bunch.first) * BlockBytes(form));
        }
      }
    });
  }

  void Multiply(ThreadPool& pool) const {
    int panels = tokens_.count <= kMaxStreamingTokens ? 1 : kMaxTaskPanels;
    while (panels > 1 && NumTasks(panels) < kTasksPerThread * pool.num_threads()) panels /= 2;
    pool.ParallelFor(NumTasks(panels), [&](int task, int /*thread*/) {
      int first = task / num_bunches_ * panels;
      const Section* section = layout_.sections.data();
      for (; first >= section->num_panels(); ++section) {
        first -= RoundUp(section->num_panels(), panels);
      }
      RunTask(*section, {first, std::min(panels, section->num_panels() - first)},
              Bunch(task % num_bunches_));
    });
  }

 private:
  Range Bunch(int index) const {
    const int first = index * bunch_tokens_;
    return {first, std::min(bunch_tokens_, tokens_.count - first)};
  }

  char* Prepared(int input, Range bunch) const {
    char* start = workspace_;
    for (int i = 0; i < input; ++i) start += tokens_.count * TokenBytes(layout_.inputs[i]);
    return start + bunch.first * TokenBytes(layout_.inputs[input]);
  }

  int NumTasks(int task_panels) const {
    int count = 0;
    for (const Section& section : layout_.sections) {
      count += CeilDiv(section.num_panels(), task_panels);
    }
    return count * num_bunches_;
  }

  void RunTask(const Section& section, Range panels, Range bunch) const {
    alignas(64) float sums[2 * kMaxTaskPanels * kMaxBunchTokens * kPanelRows];
    const int panel_stride = bunch.count * kPanelRows;
    const int run_stride = panels.count * panel_stride;
    std::fill_n(sums, section.runs.size() * run_stride, 0.0F);

    float* run_sums = sums;
    for (const PanelRun& run : section.runs) {
      const InputForm& form = layout_.inputs[run.input];
      const auto multiply = KernelsFor(run.format).multiply;
      const char* in = Prepared(run.input, bunch);
      for (int col = 0; col < form.cols; col += kStretchCols) {
        Stretch stretch = StretchAt(args_.weight, run, panels.first, col);
        for (int panel = 0; panel < panels.count; ++panel, stretch.data += run.panel_bytes) {
          multiply(stretch, in, bunch.count, run_sums + panel * panel_stride);
        }
        in += kStretchCols / kBlockCols * bunch.count * BlockBytes(form);
      }
      run_sums += run_stride;
    }
    for (int panel = 0; panel < panels.count; ++panel) {
      HWY_DYNAMIC_DISPATCH(WriteOutputs)(args_, section, panels.first + panel,
                                         {tokens_.first + bunch.first, bunch.count},
                                         sums + panel * panel_stride, run_stride);
    }
  }

  const LinearArgs& args_;
  const QuantizedLayout& layout_;
  Range tokens_;
  int num_bunches_;
  int bunch_tokens_;
  char* workspace_;
};

}  // namespace

size_t QuantizedWorkspaceBytes(const Weight& weight) {
  size_t bytes = 0;
  for (const InputForm& form : LayoutOf(weight).inputs) bytes += kSlabTokens * TokenBytes(form);
  return bytes;
}

void QuantizedLinear(const LinearArgs& args, void* workspace, ThreadPool& pool,
                     bool repeats_input) {
  const bool is_prepared = repeats_input && args.in.rows <= kSlabTokens;
  for (int token = 0; token < args.in.rows; token += kSlabTokens) {
    const Slab slab(args, {token, std::min(kSlabTokens, args.in.rows - token)}, workspace);
    if (!is_prepared) slab.Prepare(pool);
    slab.Multiply(pool);
  }
}

void AddQuantizedRow(const Weight& weight, int row, float* out) {
  CHECK(row >= 0 && row < weight.rows) << "row " << row << " of a table of " << weight.rows;
  const QuantizedLayout& layout = LayoutOf(weight);
  const Section* section = layout.sections.data();
  for (; row >= section->outputs; ++section) row -= section->outputs;
  const PanelRun& run = section->runs.front();
  const InputForm& form = layout.inputs[run.input];
  const auto read_row = KernelsFor(run.format).read_row;
  const int panel = row / kPanelRows;
  const float row_scale = RowScales(weight, run, panel)[row % kPanelRows];

  for (int col = 0; col < form.cols; col += kStretchCols) {
    const Stretch stretch = StretchAt(weight, run, panel, col);
    float values[kStretchCols];
    read_row(stretch, row % kPanelRows, values);
    for (int i = 0; i < stretch.cols; ++i) {
      const int to = form.sources.empty() ? col + i : form.sources[col + i];
      if (to >= 0 && to < weight.cols) out[to] += row_scale * values[i];
    }
  }
}

}  // namespace baton::cpu
#endif
