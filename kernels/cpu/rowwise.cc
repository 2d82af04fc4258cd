#include "kernels/cpu/rowwise.h"

#include <algorithm>
#include <cmath>

#include "absl/container/fixed_array.h"
#include "absl/functional/function_ref.h"
#include "kernels/cpu/attention.h"
#include "kernels/cpu/panels.h"
#include "kernels/cpu/quantized_linear.h"
#include "kernels/cpu/targets.h"
#include "kernels/formats/small_float.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/rowwise.cc"
#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "hwy/highway.h"
#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace baton::cpu::HWY_NAMESPACE {
namespace {

float Mean(const float* x, int size) {
  Floats sum = hn::Zero(kFloats);
  for (int i = 0; i < size; i += kLanes) sum = hn::Add(sum, LoadUpTo(x + i, size - i));
  return hn::ReduceSum(kFloats, sum) / size;
}

// x = (x - center) / its root mean square * gain + bias. `bias` may be null.
void Normalize(float* x, int size, float center, float epsilon, const float* gain,
               const float* bias) {
  Floats squares = hn::Zero(kFloats);
  for (int i = 0; i < size; i += kLanes) {
    const Floats deviation = hn::Sub(LoadUpTo(x + i, size - i, center), Splat(center));
    squares = hn::MulAdd(deviation, deviation, squares);
  }
  const Floats scale = Splat(1 / std::sqrt(hn::ReduceSum(kFloats, squares) / size + epsilon));
  for (int i = 0; i < size; i += kLanes) {
    const Floats deviation = hn::Sub(LoadUpTo(x + i, size - i), Splat(center));
    Floats y = hn::Mul(hn::Mul(deviation, scale), LoadUpTo(gain + i, size - i));
    if (bias != nullptr) y = hn::Add(y, LoadUpTo(bias + i, size - i));
    StoreUpTo(y, x + i, size - i);
  }
}

void AddNormRow(const AddNormArgs& args, int row) {
  const int size = args.out.cols;
  const int source_row = args.row_indices == nullptr ? row : args.row_indices[row];
  float* residual = RowOf(args.residual, source_row);
  float* out = RowOf(args.out, row);
  if (args.delta.data == nullptr) {
    std::copy_n(residual, size, out);
  } else {
    const float* delta = RowOf(args.delta, source_row);
    for (int i = 0; i < size; i += kLanes) {
      const Floats sum = hn::Add(LoadUpTo(residual + i, size - i), LoadUpTo(delta + i, size - i));
      StoreUpTo(sum, out + i, size - i);
    }
    if (args.row_indices == nullptr) std::copy_n(out, size, residual);
  }
  const float center = args.kind == NormKind::kLayer ? Mean(out, size) : 0.0F;
  Normalize(out, size, center, args.epsilon, args.gain, args.bias);
}

// Normalises and rotates one query or key head in place.
void EncodeHead(const RopeStoreArgs& args, int token, const float* gain, float* head) {
  const int head_dim = args.cache.head_dim;
  if (gain != nullptr) Normalize(head, head_dim, /*center=*/0, args.epsilon, gain, nullptr);
  if (args.cos_sin == nullptr) return;

  const int half = head_dim / 2;
  const float* cos_sin = args.cos_sin + int64_t{args.batch.positions[token]} * head_dim;
  for (int i = 0; i < half; i += kLanes) {
    const int count = half - i;
    const Floats cos = LoadUpTo(cos_sin + i, count);
    const Floats sin = LoadUpTo(cos_sin + half + i, count);
    const Floats x = LoadUpTo(head + i, count);
    const Floats y = LoadUpTo(head + half + i, count);
    StoreUpTo(hn::NegMulAdd(y, sin, hn::Mul(x, cos)), head + i, count);
    StoreUpTo(hn::MulAdd(x, sin, hn::Mul(y, cos)), head + half + i, count);
  }
}

// `offset` is in elements of the cache.
void StoreHead(const float* head, const KvCache& cache, int64_t offset) {
  const int size = cache.head_dim;
  if (cache.dtype == DType::kFp8) {
    uint8_t* codes = static_cast<uint8_t*>(cache.data) + offset;
    // The compiler vectorizes a loop of a fixed length.
    for (int start = 0; start < size; start += kHeadDimMultiple) {
      uint8_t some[kHeadDimMultiple];
      for (int i = 0; i < kHeadDimMultiple; ++i) some[i] = FloatToE4M3(head[start + i]);
      std::copy_n(some, kHeadDimMultiple, codes + start);
    }
  } else {
    std::copy_n(head, size, static_cast<float*>(cache.data) + offset);
  }
}

void RopeStoreRow(const RopeStoreArgs& args, int token) {
  const KvCache& cache = args.cache;
  const int head_dim = cache.head_dim;
  float* queries = RowOf(args.qkv, token);
  for (int head = 0; head < args.num_heads; ++head) {
    EncodeHead(args, token, args.query_gain, queries + head * head_dim);
  }

  const int slot = args.batch.slots[token];
  if (slot < 0) return;
  const int block = slot / kBlockSize;
  const float* keys = queries + args.num_heads * head_dim;
  const float* values = keys + cache.num_kv_heads * head_dim;
  const int64_t offset = slot % kBlockSize * head_dim;
  absl::FixedArray<float, 256> key(head_dim);
  for (int head = 0; head < cache.num_kv_heads; ++head) {
    std::copy_n(keys + head * head_dim, head_dim, key.data());
    EncodeHead(args, token, args.key_gain, key.data());
    StoreHead(key.data(), cache, cache.KeyOffset(block, head) + offset);
    StoreHead(values + head * head_dim, cache, cache.ValueOffset(block, head) + offset);
  }
}

}  // namespace
}  // namespace baton::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace baton::cpu {
namespace {

HWY_EXPORT(AddNormRow);
HWY_EXPORT(RopeStoreRow);

// Calls `function` for each row of `matrix`, in tasks large enough to be worth handing to a thread.
void ForEachRow(const Matrix& matrix, ThreadPool& pool, absl::FunctionRef<void(int)> function) {
  constexpr int kMinTaskElements = 4096;
  const int task_rows = CeilDiv(kMinTaskElements, matrix.cols);
  pool.ParallelFor(CeilDiv(matrix.rows, task_rows), [&](int task, int /*thread*/) {
    const int end = std::min(matrix.rows, (task + 1) * task_rows);
    for (int row = task * task_rows; row < end; ++row) function(row);
  });
}

void AddRow(const Weight& table, int row, float* out) {
  if (table.layout != nullptr) return AddQuantizedRow(table, row, out);
  AddWeightRow(table, row, out);
}

}  // namespace

void Embed(const EmbedArgs& args, ThreadPool& pool) {
  ForEachRow(args.out, pool, [&](int row) {
    float* out = RowOf(args.out, row);
    std::fill_n(out, args.out.cols, 0.0F);
    const int entry = args.token_table[args.token_indices[row]] - args.first_token;
    if (entry >= 0 && entry < args.table.rows) AddRow(args.table, entry, out);
    if (args.position_table.data != nullptr) {
      AddRow(args.position_table, args.positions[row], out);
    }
  });
}

void AddNorm(const AddNormArgs& args, ThreadPool& pool) {
  ForEachRow(args.out, pool, [&](int row) { HWY_DYNAMIC_DISPATCH(AddNormRow)(args, row); });
}

void RopeStore(const RopeStoreArgs& args, ThreadPool& pool) {
  ForEachRow(args.qkv, pool, [&](int row) { HWY_DYNAMIC_DISPATCH(RopeStoreRow)(args, row); });
}

}  // namespace baton::cpu
#endif
