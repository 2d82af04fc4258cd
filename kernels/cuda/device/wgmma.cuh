// Thin wrappers of Hopper's asynchronous product, which a warpgroup (four warps) issues together.
#pragma once

#include <cstdint>

#include "kernels/cuda/device/sm90.cuh"

namespace baton::cuda {

// Describes an operand in shared memory that is made of 1 KiB atoms: 8 rows of 128 bytes, with the
// TMA's 128-byte swizzle. `row_stride` is the bytes to the atom of the next 8 rows, and
// `column_stride` to the atom of the next 128 bytes of the same rows.
__device__ inline uint64_t SwizzledOperand(uint32_t shared, uint32_t column_stride,
                                           uint32_t row_stride) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  const uint32_t low = Uniform((shared & 0x3FFFF) >> 4 | (column_stride >> 4) << 16);
  return low | uint64_t{row_stride >> 4} << 32 | kSwizzle128;
}

__device__ inline uint64_t AdvanceOperand(uint64_t operand, uint32_t bytes) {
  return (operand & 0xFFFFFFFF00000000) | (static_cast<uint32_t>(operand) + (bytes >> 4));
}

// Comes before a batch of products whose registers ordinary instructions have touched.
__device__ inline void BeginWgmmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void CommitWgmmas() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Keeps the compiler from moving accesses to `c` across this point: it cannot see that the tensor
// cores write them until the wait.
template <int kTiles>
__device__ inline void PinRegisters(float (&c)[kTiles][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kTiles; ++i) asm volatile("" : "+f"(c[i / 4][i % 4])::"memory");
}

// Likewise for operands, which must be complete before a batch begins.
template <int kCount>
__device__ inline void PinRegisters(uint4 (&a)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    asm volatile("" : "+r"(a[i].x), "+r"(a[i].y), "+r"(a[i].z), "+r"(a[i].w)::"memory");
  }
}

// Waits until at most kPending committed batches are unfinished.
template <int kPending>
__device__ inline void WaitForWgmmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The same; `c` is what the finished ones wrote.
template <int kPending, int kTiles>
__device__ inline void WaitForWgmmas(float (&c)[kTiles][4]) {
  WaitForWgmmas<kPending>();
  PinRegisters(c);
}

// The operands of a product's sums, and their numbers, for so many tiles of 8 columns.
#define BATON_SUMS_1(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define BATON_SUMS_2(i) BATON_SUMS_1(i), BATON_SUMS_1((i) + 1)
#define BATON_SUMS_4(i) BATON_SUMS_2(i), BATON_SUMS_2((i) + 2)
#define BATON_SUMS_8(i) BATON_SUMS_4(i), BATON_SUMS_4((i) + 4)
#define BATON_SUMS_16(i) BATON_SUMS_8(i), BATON_SUMS_8((i) + 8)
#define BATON_NUMBERS_1 "%0, %1, %2, %3"
#define BATON_NUMBERS_2 BATON_NUMBERS_1 ", %4, %5, %6, %7"
#define BATON_NUMBERS_4 BATON_NUMBERS_2 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define BATON_NUMBERS_6 BATON_NUMBERS_4 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define BATON_NUMBERS_8 BATON_NUMBERS_6 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define BATON_NUMBERS_11 \
  BATON_NUMBERS_8 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43"
#define BATON_NUMBERS_14 \
  BATON_NUMBERS_11 ", %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55"
#define BATON_NUMBERS_16 BATON_NUMBERS_14 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define BATON_WGMMA(type, tiles, columns, factors, accumulate_number, layout_number)         \
  asm volatile("{\n.reg .pred accumulate;\nsetp.ne.b32 accumulate, " accumulate_number       \
               ", 0;\n"                                                                      \
               "wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type         \
               " {" BATON_NUMBERS_##tiles "}, " factors ", accumulate, 1, 1, " layout_number \
                                          ";\n}"                                             \
               : BATON_SUMS_##tiles(0)                                                       \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b),                             \
                 "r"(static_cast<int>(accumulate)), "n"(static_cast<int>(kRowMajorB)))
#define BATON_WGMMA_CASE(tiles, ...)                                                      \
  if constexpr (kTiles == (tiles) && kIsBf16<T>) BATON_WGMMA("bf16", tiles, __VA_ARGS__); \
  if constexpr (kTiles == (tiles) && !kIsBf16<T>) BATON_WGMMA("f16", tiles, __VA_ARGS__)

// Starts c[64xN] = a[64x16] * b[16xN] (+ c if `accumulate`), for N = 8 * kTiles. Each warp holds 16
// rows of `a` and of `c`, laid out as for Mma. The rows of `b` in memory are its columns, or with
// kRowMajorB its rows.
template <typename T, bool kRowMajorB, int kTiles>
__device__ inline void Wgmma(float (&c)[kTiles][4], uint4 a, uint64_t b, bool accumulate) {
  static_assert(16 % kTiles == 0);
  BATON_WGMMA_CASE(1, 8, "{%4, %5, %6, %7}, %8", "%9", "%10");
  BATON_WGMMA_CASE(2, 16, "{%8, %9, %10, %11}, %12", "%13", "%14");
  BATON_WGMMA_CASE(4, 32, "{%16, %17, %18, %19}, %20", "%21", "%22");
  BATON_WGMMA_CASE(8, 64, "{%32, %33, %34, %35}, %36", "%37", "%38");
  BATON_WGMMA_CASE(16, 128, "{%64, %65, %66, %67}, %68", "%69", "%70");
}

}  // namespace baton::cuda
