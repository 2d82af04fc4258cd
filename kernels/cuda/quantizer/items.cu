// One thread per item. Items that walk along a row rely on the L1 cache to merge their accesses,
// which is fast enough beside the products between them.
#include <variant>

#include "kernels/cuda/device/dependency.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/quantizer/items.h"
#include "kernels/quantizer_items.h"

namespace baton::cuda {
namespace {

// Small blocks spread an op with one item for each row over all the SMs.
constexpr int kThreads = 64;

template <typename Args>
__global__ void __launch_bounds__(kThreads) ItemKernel(const Args args, int64_t count) {
  WaitForEarlierKernels();
  const int64_t item = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (item < count) RunItem(args, item);
}

template <typename Args>
void LaunchAll(const Stream& stream, const Args& args) {
  const int64_t count = NumItems(args);
  if (count == 0) return;
  Launch(stream, ItemKernel<Args>, {dim3(CeilDiv<int64_t>(count, kThreads)), kThreads}, args,
         count);
}

}  // namespace

void LaunchItems(const Stream& stream, const ItemOp& op) {
  std::visit([&stream](const auto& args) { LaunchAll(stream, args); }, op);
}

}  // namespace baton::cuda
