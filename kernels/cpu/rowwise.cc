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

// `sum` may be either input.
void Add(const float* a, const float* b, int size, float* sum) {
  for (int i = 0; i < size; i += kLanes) {
    StoreUpTo(hn::Add(LoadUpTo(a + i, size - i), LoadUpTo(b + i, size - i)), sum + i, size - i);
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
    if (args.delta_gain != nullptr) {
      std::copy_n(delta, size, out);
      Normalize(out, size, /*center=*/0, args.epsilon, args.delta_gain, nullptr);
      delta = out;
    }
    Add(residual, delta, size, out);
    if (args.row_indices != nullptr) {
      if (args.norm_before_add) std::copy_n(residual, size, out);
    } else if (args.norm_before_add) {
      std::swap_ranges(out, out + size, residual);
    } else {
      std::copy_n(out, size, residual);
    }
  }
  const float center = args.kind == NormKind::kLayer ? Mean(out, size) : 0.0F;
  Normalize(out, size, center, args.epsilon, args.gain, args.bias);
}

// Turns the first `rotary_dim` elements of `head` by the angles of `position`.
void Rotate(const float* table, int64_t position, int rotary_dim, float* head) {
  const int half = rotary_dim / 2;
  const float* cos_sin = table + position * rotary_dim;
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

// Normalises and rotates one query or key head in place.
void EncodeHead(const RopeStoreArgs& args, int token, const float* gain, float* head) {
  const int head_dim = args.cache.head_dim;
  if (gain != nullptr) Normalize(head, head_dim, /*center=*/0, args.epsilon, gain, nullptr);
  if (args.cos_sin == nullptr) return;
  const int rotary_dim = args.rotary_dim == 0 ? head_dim : args.rotary_dim;
  Rotate(args.cos_sin, args.batch.positions[token], rotary_dim, head);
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

void LatentStoreRow(const LatentAttentionArgs& args, const Matrix& absorbed, int token) {
  const LatentShape& shape = args.shape;
  const int head_dim = args.cache.head_dim;
  const int position = args.batch.positions[token];
  for (int head = 0; head < shape.num_heads; ++head) {
    const float* query = RowOf(args.queries, token) + head * (shape.key_dim + shape.rotary_dim);
    float* rotated = RowOf(absorbed, token) + head * head_dim + shape.latent_dim;
    std::copy_n(query + shape.key_dim, shape.rotary_dim, rotated);
    Rotate(args.cos_sin, position, shape.rotary_dim, rotated);
  }

  const int slot = args.batch.slots[token];
  if (slot < 0) return;
  const float* given = RowOf(args.latents, token) + args.latent_col;
  absl::FixedArray<float, 1024> entry(given, given + head_dim);
  Normalize(entry.data(), shape.latent_dim, /*center=*/0, args.epsilon, args.latent_gain, nullptr);
  Rotate(args.cos_sin, position, shape.rotary_dim, entry.data() + shape.latent_dim);
  StoreHead(entry.data(), args.cache, int64_t{slot} * head_dim);
}

void CapRow(float* x, int size, float softcap) {
  const Floats reciprocal = Splat(1 / softcap);
  for (int i = 0; i < size; i += kLanes) {
    const Floats tanh = hn::Tanh(kFloats, hn::Mul(LoadUpTo(x + i, size - i), reciprocal));
    StoreUpTo(hn::Mul(tanh, Splat(softcap)), x + i, size - i);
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
HWY_EXPORT(LatentStoreRow);
HWY_EXPORT(CapRow);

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
    for (int col = 0; args.scale != 1 && col < args.out.cols; ++col) out[col] *= args.scale;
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

void LatentStore(const LatentAttentionArgs& args, const Matrix& absorbed, ThreadPool& pool) {
  ForEachRow(absorbed, pool,
             [&](int row) { HWY_DYNAMIC_DISPATCH(LatentStoreRow)(args, absorbed, row); });
}

void CapSoftly(float* x, int size, float softcap) {
  HWY_DYNAMIC_DISPATCH(CapRow)(x, size, softcap);
}

void CapSoftly(const Matrix& matrix, float softcap, ThreadPool& pool) {
  // Logits are few rows, and long ones.
  constexpr int64_t kTaskElements = 8192;
  const int64_t size = int64_t{matrix.rows} * matrix.cols;
  pool.ParallelFor(static_cast<int>(CeilDiv(size, kTaskElements)), [&](int task, int /*thread*/) {
    const int64_t start = task * kTaskElements;
    CapSoftly(RowOf(matrix, 0) + start, static_cast<int>(std::min(kTaskElements, size - start)),
              softcap);
  });
}

}  // namespace baton::cpu
#endif
