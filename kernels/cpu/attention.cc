#include "kernels/cpu/attention.h"

#include <algorithm>
#include <cstdint>

#include "absl/log/check.h"
#include "kernels/cpu/rowwise.h"
#include "kernels/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/attention.cc"
#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "hwy/highway.h"
#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace baton::cpu::HWY_NAMESPACE {
namespace {

constexpr int kTileVectors = 4;
constexpr int kTileRows = kSumRegisters / kTileVectors;

// c += a * b. The rows of b are given one by one, because values lie wherever their blocks do.
struct Product {
  const float* a;  // [rows][a_stride]
  int a_stride;
  const float* const* b_rows;  // [depth], each of `cols` floats.
  int depth;
  float* c;  // [rows][cols]
  int cols;
};

template <int kRows, int kVectors, typename Tag>
HWY_INLINE void MultiplyTile(Tag tag, const Product& product, int col) {
  constexpr int kWidth = hn::MaxLanes(Tag());
  float* c = product.c + col;
  const int64_t c_stride = product.cols;
  hn::Vec<Tag> sums[kRows * kVectors];
  HWY_UNROLL(24)
  for (int i = 0; i < kRows * kVectors; ++i) {
    sums[i] = hn::LoadU(tag, c + i / kVectors * c_stride + i % kVectors * kWidth);
  }
  for (int64_t k = 0; k < product.depth; ++k) {
    hn::Vec<Tag> a[kRows];
    HWY_UNROLL(8)
    for (int row = 0; row < kRows; ++row)
      a[row] = hn::Set(tag, product.a[row * product.a_stride + k]);
    HWY_UNROLL(4)
    for (int vector = 0; vector < kVectors; ++vector) {
      const hn::Vec<Tag> b = hn::LoadU(tag, product.b_rows[k] + col + vector * kWidth);
      HWY_UNROLL(8)
      for (int row = 0; row < kRows; ++row) {
        sums[row * kVectors + vector] = hn::MulAdd(a[row], b, sums[row * kVectors + vector]);
      }
    }
  }
  HWY_UNROLL(24)
  for (int i = 0; i < kRows * kVectors; ++i) {
    hn::StoreU(sums[i], tag, c + i / kVectors * c_stride + i % kVectors * kWidth);
  }
}

// `rows` is at most kRows.
template <int kRows = kTileRows>
HWY_NOINLINE void Multiply(int rows, const Product& product) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return Multiply<kRows - 1>(rows, product);
  }
  int col = 0;
  for (; col + kTileVectors * kLanes <= product.cols; col += kTileVectors * kLanes) {
    MultiplyTile<kRows, kTileVectors>(kFloats, product, col);
  }
  const hn::CappedTag<float, kHeadDimMultiple> narrow;
  for (; col < product.cols; col += hn::Lanes(narrow)) MultiplyTile<kRows, 1>(narrow, product, col);
}

// Four floats from column `col` of rows[0], rows[4], rows[8] and so on, to fill a vector.
template <typename Tag>
HWY_INLINE hn::Vec<Tag> LoadQuads(Tag tag, const float* const* rows, int col) {
  if constexpr (hn::MaxLanes(Tag()) == 4) {
    return hn::LoadU(tag, rows[0] + col);
  } else {
    const hn::Half<Tag> half;
    return hn::Combine(tag, LoadQuads(half, rows + hn::MaxLanes(half), col),
                       LoadQuads(half, rows, col));
  }
}

// Writes [head_dim][kChunkTokens], so that each vector lane sums one token's score by itself.
void TransposeKeys(const float* const* keys, int head_dim, float* transposed) {
  for (int token = 0; token < kChunkTokens; token += kLanes) {
    for (int col = 0; col < head_dim; col += 4) {
      // A 4 x 4 transpose within each 128 bits.
      const Floats key0 = LoadQuads(kFloats, keys + token, col);
      const Floats key1 = LoadQuads(kFloats, keys + token + 1, col);
      const Floats key2 = LoadQuads(kFloats, keys + token + 2, col);
      const Floats key3 = LoadQuads(kFloats, keys + token + 3, col);
      const Floats lower02 = hn::InterleaveLower(kFloats, key0, key2);
      const Floats lower13 = hn::InterleaveLower(kFloats, key1, key3);
      const Floats upper02 = hn::InterleaveUpper(kFloats, key0, key2);
      const Floats upper13 = hn::InterleaveUpper(kFloats, key1, key3);
      float* to = transposed + col * kChunkTokens + token;
      hn::Store(hn::InterleaveLower(kFloats, lower02, lower13), kFloats, to);
      hn::Store(hn::InterleaveUpper(kFloats, lower02, lower13), kFloats, to + kChunkTokens);
      hn::Store(hn::InterleaveLower(kFloats, upper02, upper13), kFloats, to + 2 * kChunkTokens);
      hn::Store(hn::InterleaveUpper(kFloats, upper02, upper13), kFloats, to + 3 * kChunkTokens);
    }
  }
}

// to = from * factor
HWY_INLINE void Scale(const float* from, float factor, int size, float* to) {
  for (int i = 0; i < size; i += kLanes) {
    StoreUpTo(hn::Mul(LoadUpTo(from + i, size - i), Splat(factor)), to + i, size - i);
  }
}

// A running softmax for each of some rows, over the tokens that it has seen so far: a view of
// SoftmaxFloats(rows, head_dim) floats.
struct Softmax {
  Softmax(float* data, int rows, int head_dim)
      : rows(rows),
        head_dim(head_dim),
        outputs(data),
        maxima(data + rows * head_dim),
        masses(maxima + rows) {}

  void Clear() const {
    std::fill_n(outputs, rows * head_dim, 0.0F);
    std::fill_n(maxima, rows, -kInfinity);
    std::fill_n(masses, rows, 0.0F);
  }

  // Makes `maximum` the row's reference, if it is above the present one.
  HWY_INLINE void Raise(int row, float maximum) const {
    if (maximum <= maxima[row]) return;
    const float factor = hn::GetLane(SoftmaxExp(Splat(maxima[row] - maximum)));
    Scale(outputs + row * head_dim, factor, head_dim, outputs + row * head_dim);
    masses[row] *= factor;
    maxima[row] = maximum;
  }

  // Turns a chunk's scores into weights and counts their mass. The row sees only [begin, end).
  HWY_INLINE void Weigh(int row, int begin, int end, float* scores) const {
    if (begin >= end) {
      std::fill_n(scores, kChunkTokens, 0.0F);
      return;
    }
    std::fill(scores, scores + begin, -kInfinity);
    std::fill(scores + end, scores + kChunkTokens, -kInfinity);
    Floats maximum = Splat(-kInfinity);
    for (int i = 0; i < kChunkTokens; i += kLanes) {
      maximum = hn::Max(maximum, hn::Load(kFloats, scores + i));
    }
    Raise(row, hn::ReduceMax(kFloats, maximum));
    const Floats reference = Splat(maxima[row]);
    Floats mass = hn::Zero(kFloats);
    for (int i = 0; i < kChunkTokens; i += kLanes) {
      const Floats weights = SoftmaxExp(hn::Sub(hn::Load(kFloats, scores + i), reference));
      hn::Store(weights, kFloats, scores + i);
      mass = hn::Add(mass, weights);
    }
    masses[row] += hn::ReduceSum(kFloats, mass);
  }

  // Adds the tokens that `other` has seen, which it leaves rescaled.
  void Merge(const Softmax& other) const {
    for (int row = 0; row < rows; ++row) {
      if (other.masses[row] == 0) continue;
      Raise(row, other.maxima[row]);
      other.Raise(row, maxima[row]);
      masses[row] += other.masses[row];
      float* to = outputs + row * head_dim;
      const float* from = other.outputs + row * head_dim;
      for (int i = 0; i < head_dim; i += kLanes) {
        const int count = head_dim - i;
        StoreUpTo(hn::Add(LoadUpTo(to + i, count), LoadUpTo(from + i, count)), to + i, count);
      }
    }
  }

  int rows;
  int head_dim;
  float* outputs;  // [rows][head_dim]: the sum of weight * value.
  float* maxima;   // The largest score; a token's weight is exp(score - this).
  float* masses;   // The sum of the weights.
};

// One task of the plan, on one thread.
class TaskRunner {
 public:
  TaskRunner(const AttentionArgs& args, int value_dim, const AttentionTask& task,
             AttentionScratch& scratch)
      : args_(args),
        task_(task),
        scratch_(scratch),
        head_dim_(args.cache.head_dim),
        value_dim_(value_dim),
        group_size_(args.num_heads / args.cache.num_kv_heads),
        rows_(task.num_tokens * group_size_) {}

  void Attend(float* partials) {
    for (int row = 0; row < rows_; ++row) {
      Scale(HeadOf(args_.qkv, row), args_.scale, head_dim_, &scratch_.queries[row * head_dim_]);
    }
    if (task_.partial >= 0) {
      AttendToSegment(task_.first_segment, Partial(partials, task_.partial));
      return;
    }
    const Softmax total(scratch_.total.data(), rows_, value_dim_);
    const Softmax part(scratch_.segment.data(), rows_, value_dim_);
    total.Clear();
    const int first_segment = FirstVisible(task_.first_position) / kSegmentTokens;
    for (int segment = first_segment; segment < task_.num_segments; ++segment) {
      AttendToSegment(segment, part);
      total.Merge(part);
    }
    WriteOutput(total);
  }

  void MergePartials(float* partials) {
    const Softmax total(scratch_.total.data(), rows_, value_dim_);
    total.Clear();
    for (int i = 0; i < task_.num_segments; ++i) total.Merge(Partial(partials, task_.partial + i));
    WriteOutput(total);
  }

 private:
  // Where one of the task's rows lies in the queries or in the output.
  float* HeadOf(const Matrix& matrix, int row) const {
    const int head = task_.kv_head * group_size_ + row % group_size_;
    return RowOf(matrix, task_.first_token + row / group_size_) + head * head_dim_;
  }

  Softmax Partial(float* partials, int index) const {
    return {partials + index * SoftmaxFloats(rows_, value_dim_), rows_, value_dim_};
  }

  int FirstVisible(int position) const {
    return args_.sliding_window > 0 ? std::max(0, position + 1 - args_.sliding_window) : 0;
  }

  void AttendToSegment(int segment, const Softmax& softmax) {
    softmax.Clear();
    const int begin = std::max(segment * kSegmentTokens, FirstVisible(task_.first_position));
    const int end =
        std::min((segment + 1) * kSegmentTokens, task_.first_position + task_.num_tokens);
    for (int start = begin - begin % kChunkTokens; start < end; start += kChunkTokens) {
      AttendToChunk(start, std::max(begin - start, 0), std::min(end - start, kChunkTokens),
                    softmax);
    }
  }

  // The head at `offset` of the cache: in place, or widened into row `spare` of the scratch.
  HWY_INLINE const float* CachedHead(int64_t offset, int spare) const {
    const KvCache& cache = args_.cache;
    if (cache.dtype != DType::kFp8) return static_cast<const float*>(cache.data) + offset;
    const uint8_t* codes = static_cast<const uint8_t*>(cache.data) + offset;
    float* head = &scratch_.widened[spare * head_dim_];
    int i = 0;
    for (; i + kLanes <= head_dim_; i += kLanes) {
      hn::StoreU(LoadE4M3(kFloats, codes + i), kFloats, head + i);
    }
    const hn::CappedTag<float, kHeadDimMultiple> narrow;
    if (i < head_dim_) hn::StoreU(LoadE4M3(narrow, codes + i), narrow, head + i);
    return head;
  }

  // Attends to the positions start + [begin, end), and reads no other slot of the cache.
  void AttendToChunk(int start, int begin, int end, const Softmax& softmax) {
    const KvCache& cache = args_.cache;
    const int32_t* blocks = args_.batch.block_tables + args_.batch.block_table_starts[task_.seq];
    const float* keys[kChunkTokens];
    const float* values[kChunkTokens];
    for (int i = 0; i < kChunkTokens; ++i) {
      const int position = start + std::clamp(i, begin, end - 1);
      const int block = blocks[position / kBlockSize];
      const int64_t offset = position % kBlockSize * head_dim_;
      keys[i] = CachedHead(cache.KeyOffset(block, task_.kv_head) + offset, 2 * i);
      values[i] = cache.latent
                      ? keys[i]
                      : CachedHead(cache.ValueOffset(block, task_.kv_head) + offset, 2 * i + 1);
    }
    TransposeKeys(keys, head_dim_, scratch_.keys.data());

    for (int row = 0; row < rows_; row += kTileRows) {
      const int rows = std::min(kTileRows, rows_ - row);
      HWY_ALIGN float scores[kTileRows * kChunkTokens] = {};
      Multiply(rows, {.a = &scratch_.queries[row * head_dim_],
                      .a_stride = head_dim_,
                      .b_rows = scratch_.key_rows.data(),
                      .depth = head_dim_,
                      .c = scores,
                      .cols = kChunkTokens});
      if (args_.softcap != 0) CapSoftly(scores, rows * kChunkTokens, args_.softcap);
      for (int i = 0; i < rows; ++i) {
        const int position = task_.first_position + (row + i) / group_size_;
        softmax.Weigh(row + i, std::max(begin, FirstVisible(position) - start),
                      std::min(end, position + 1 - start), scores + i * kChunkTokens);
      }
      Multiply(rows, {.a = scores + begin,
                      .a_stride = kChunkTokens,
                      .b_rows = values + begin,
                      .depth = end - begin,
                      .c = softmax.outputs + row * value_dim_,
                      .cols = value_dim_});
    }
  }

  void WriteOutput(const Softmax& total) const {
    for (int row = 0; row < rows_; ++row) {
      // Only padding has no mass.
      const float factor = total.masses[row] == 0 ? 0.0F : 1 / total.masses[row];
      Scale(total.outputs + row * value_dim_, factor, value_dim_, HeadOf(args_.out, row));
    }
  }

  const AttentionArgs& args_;
  const AttentionTask& task_;
  AttentionScratch& scratch_;
  int head_dim_;
  int value_dim_;
  int group_size_;
  int rows_;
};

void Attend(const AttentionArgs& args, int value_dim, const AttentionTask& task,
            AttentionScratch& scratch, float* partials) {
  TaskRunner(args, value_dim, task, scratch).Attend(partials);
}

void MergePartials(const AttentionArgs& args, int value_dim, const AttentionTask& task,
                   AttentionScratch& scratch, float* partials) {
  TaskRunner(args, value_dim, task, scratch).MergePartials(partials);
}

}  // namespace
}  // namespace baton::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace baton::cpu {
namespace {

HWY_EXPORT(Attend);
HWY_EXPORT(MergePartials);

}  // namespace

AttentionScratch::AttentionScratch(int rows, int head_dim)
    : queries(rows * head_dim),
      widened(2 * kChunkTokens * head_dim),
      keys(head_dim * kChunkTokens),
      segment(SoftmaxFloats(rows, head_dim)),
      total(SoftmaxFloats(rows, head_dim)) {
  for (int i = 0; i < head_dim; ++i) key_rows.push_back(&keys[i * kChunkTokens]);
}

PagedAttention::PagedAttention(const OpShapes& shapes, int value_dim, ThreadPool& pool)
    : pool_(pool),
      num_kv_heads_(shapes.num_kv_heads),
      group_size_(shapes.num_heads / shapes.num_kv_heads),
      head_dim_(shapes.head_dim),
      value_dim_(value_dim) {
  for (int thread = 0; thread < pool.num_threads(); ++thread) {
    scratch_.push_back(
        std::make_unique<AttentionScratch>(MaxTaskTokens(group_size_) * group_size_, head_dim_));
  }
}

void PagedAttention::Plan(const Batch& batch) {
  PlanAttention(batch, num_kv_heads_, group_size_, plan_);
  const size_t size = plan_.num_partials * SoftmaxFloats(group_size_, value_dim_);
  if (size > partials_.size()) partials_.resize(size);
}

void PagedAttention::Run(const AttentionArgs& args) {
  CHECK(args.cache.head_dim == head_dim_ && args.cache.num_kv_heads == num_kv_heads_ &&
        args.num_heads == num_kv_heads_ * group_size_)
      << "attention was prepared for other heads";
  pool_.ParallelFor(std::ssize(plan_.tasks), [&](int i, int thread) {
    HWY_DYNAMIC_DISPATCH(Attend)(args, value_dim_, plan_.tasks[i], *scratch_[thread],
                                 partials_.data());
  });
  pool_.ParallelFor(std::ssize(plan_.merges), [&](int i, int thread) {
    HWY_DYNAMIC_DISPATCH(MergePartials)(args, value_dim_, plan_.merges[i], *scratch_[thread],
                                        partials_.data());
  });
}

}  // namespace baton::cpu
#endif
