// A block fetches one stretch of one panel from the host in whole lines, and then each lane decodes
// a row of it and each warp a block of columns. PCIe is far slower than even this plain decoding.
#include "kernels/cuda/device/dependency.cuh"
#include "kernels/cuda/device/reduce.cuh"
#include "kernels/cuda/device/vector.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/moe/host_panels.h"
#include "kernels/formats/small_float.h"

namespace baton::cuda {
namespace {

using cpu::kBlockCols;
using cpu::kPanelRows;
using cpu::kStretchCols;
using cpu::Number;
using cpu::PanelFormat;

constexpr int kThreads = kStretchCols / kBlockCols * kWarpSize;
static_assert(kPanelRows == kWarpSize);

__constant__ std::array<int8_t, 16> iq4_levels = kIq4Levels;
__constant__ std::array<float, 16> e2m1_levels = kE2M1Levels;

__device__ float ReadNumber(Number number, const uint8_t* numbers, int index) {
  switch (number) {
    case Number::kF32:
      return reinterpret_cast<const float*>(numbers)[index];
    case Number::kF16:
      return __half2float(reinterpret_cast<const __half*>(numbers)[index]);
    case Number::kBF16:
      return __bfloat162float(reinterpret_cast<const __nv_bfloat16*>(numbers)[index]);
    case Number::kE4M3:
      return E4M3ToFloat(numbers[index]);
    case Number::kE8M0:
      return E8M0ToFloat(numbers[index]);
    case Number::kI8:
      return static_cast<int8_t>(numbers[index]);
    case Number::kLowNibble:
      return static_cast<float>(numbers[index] & 15);
    case Number::kHighNibble:
      return static_cast<float>(numbers[index] >> 4);
    case Number::kU8:
      break;
  }
  return numbers[index];
}

// The level of this lane's code at a column of a block.
__device__ float ReadLevel(const PanelFormat& format, const uint8_t* block, int col) {
  if (format.widened) return ReadNumber(format.code, block, col * kPanelRows + LaneIndex());
  const int quad = col / cpu::kQuadCols;
  const uint8_t* own = block + LaneIndex() * cpu::kQuadCols + col % cpu::kQuadCols;
  const auto field = [&](int first_plane, int width) {
    const int byte = own[(first_plane + cpu::PlaneOf(width, quad)) * cpu::kPlaneBytes];
    return byte >> cpu::ShiftOf(width, quad) & ((1 << width) - 1);
  };
  const int low_bits = cpu::LowBits(format.bits);
  int code = field(0, low_bits);
  if (format.bits > low_bits) code |= field(low_bits, format.bits - low_bits) << low_bits;
  if (format.codebook == Codebook::kIq4) return iq4_levels[code];
  if (format.codebook == Codebook::kE2M1) return 2 * e2m1_levels[code];
  return static_cast<float>(code - format.level_bias());
}

// Eight of this lane's weights, from `col` of a stretch of so many columns, before its row's scale.
__device__ Floats ReadQuantized(const PanelFormat& format, const uint8_t* stretch, int cols,
                                int col) {
  const int row = LaneIndex();
  const uint8_t* group =
      stretch + format.nested_bytes() + col / format.group_cols * format.group_bytes();
  float scale = ReadNumber(format.scale, group, row);
  if (format.nested) scale *= ReadNumber(Number::kF16, stretch, row);
  float zero = 0;
  float min = 0;
  if (format.offset != Offset::kNone) {
    const float offset = ReadNumber(format.offset_number, group + format.offsets_start(), row);
    (format.offset == Offset::kMin ? min : zero) = offset;
  }
  if (format.nested && format.offset == Offset::kMin) {
    min *= ReadNumber(Number::kF16, stretch, kPanelRows + row);
  }
  const uint8_t* block =
      stretch + format.HeaderBytes(cols) + col / kBlockCols * format.block_bytes();
  Floats weights;
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) {
    weights[i] = (ReadLevel(format, block, col % kBlockCols + i) - zero) * scale - min;
  }
  return weights;
}

__device__ Floats ReadPlain(Number number, const uint8_t* stretch, int col) {
  const Weight panel = {.dtype = number == Number::kBF16 ? DType::kBF16 : DType::kF32};
  const auto first = static_cast<int>(cpu::PanelRowOffset(panel, 0, LaneIndex()));
  Floats weights;
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) {
    weights[i] = ReadNumber(number, stretch, (col + i) * kPanelRows + first);
  }
  return weights;
}

constexpr int StretchBytes(const HostPanels& panels, int cols) {
  return panels.is_plain ? cols / kBlockCols * panels.format.block_bytes()
                         : panels.format.StretchBytes(cols);
}

// Grid: (stretches, an expert's panels, experts).
template <typename T>
__global__ void __launch_bounds__(kThreads)
    WidenPanelsKernel(const Matrix out, const __grid_constant__ HostPanels panels) {
  extern __shared__ __align__(16) uint8_t stretch[];
  LetNextKernelStart();
  const int first_col = blockIdx.x * kStretchCols;
  const int cols = min(kStretchCols, out.cols - first_col);
  const char* panel =
      panels.first + blockIdx.z * panels.expert_bytes + blockIdx.y * panels.panel_bytes;
  const float row_scale = panels.is_plain ? 1 : reinterpret_cast<const float*>(panel)[LaneIndex()];
  const char* source = panel + (panels.is_plain ? 0 : cpu::kRowScalesBytes) +
                       blockIdx.x * StretchBytes(panels, kStretchCols);
  const int size = StretchBytes(panels, cols);
  for (int i = threadIdx.x * sizeof(uint4); i < size; i += kThreads * sizeof(uint4)) {
    StorePacked(stretch + i, LoadPacked(source + i));
  }
  __syncthreads();
  WaitForEarlierKernels();

  const int run = panels.is_gated ? cpu::kHalfPanelRows : kPanelRows;
  const int row = (blockIdx.z * gridDim.y + blockIdx.y) * run + LaneIndex() % run +
                  LaneIndex() / run * (out.rows / 2);
  const int end = min(cols, (WarpIndex() + 1) * kBlockCols);
#pragma unroll 1
  for (int col = WarpIndex() * kBlockCols; col < end; col += kVectorSize) {
    const Floats weights = panels.is_plain ? ReadPlain(panels.format.code, stretch, col)
                                           : ReadQuantized(panels.format, stretch, cols, col);
    StoreVector(Row<T>(out, row) + first_col + col, weights * row_scale);
  }
}

}  // namespace

void LaunchWidenPanels(const Stream& stream, const Matrix& out, const HostPanels& panels,
                       Range experts) {
  HostPanels some = panels;
  some.first += experts.first * panels.expert_bytes;
  const LaunchShape shape = {
      dim3(CeilDiv(out.cols, kStretchCols), panels.num_panels, experts.count), kThreads,
      StretchBytes(panels, kStretchCols), kLargestCarveout};
  WithElementType(out.dtype,
                  [&]<typename T>(T) { Launch(stream, WidenPanelsKernel<T>, shape, out, some); });
}

}  // namespace baton::cuda
