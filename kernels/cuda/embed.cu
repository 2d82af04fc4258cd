#include "kernels/cuda/device/dependency.cuh"
#include "kernels/cuda/device/vector.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/launchers.h"

namespace baton::cuda {
namespace {

constexpr int kThreads = 512;

// One block per token. A quantized table adds nothing here.
template <typename T>
__global__ void EmbedKernel(const EmbedArgs args) {
  LetNextKernelStart();
  WaitForEarlierKernels();
  const int row = blockIdx.x;
  const int entry = args.token_table[args.token_indices[row]] - args.first_token;
  const bool is_held = args.table.layout == nullptr && entry >= 0 && entry < args.table.rows;
  for (int col = threadIdx.x * kVectorSize; col < args.out.cols; col += kThreads * kVectorSize) {
    Floats x = is_held ? LoadVector(Row<T>(args.table, entry) + col) : Floats{};
    if (args.position_table.data != nullptr && args.position_table.layout == nullptr) {
      x = x + LoadVector(Row<T>(args.position_table, args.positions[row]) + col);
    }
    StoreVector(Row<T>(args.out, row) + col, x);
  }
}

}  // namespace

void LaunchEmbed(const Stream& stream, const EmbedArgs& args) {
  WithElementType(args.out.dtype, [&]<typename T>(T) {
    Launch(stream, EmbedKernel<T>, {dim3(args.out.rows), kThreads}, args);
  });
}

}  // namespace baton::cuda
