// Choosing an instantiation of the portable attention kernels.
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/launchers.h"
#include "kernels/ops.h"

namespace baton::cuda {

// Calls body<T, kHeadDim, kIsGeneral>(). A general kernel caps scores, and takes any head size up
// to its own: it fills the rest of each row with zeros on the way into shared memory.
template <typename Body>
void WithVariant(const AttentionArgs& args, Body body) {
  const int head_dim = args.cache.head_dim;
  if (IsUsualHeadDim(head_dim) && args.softcap == 0) {
    return WithHeadType(args.out.dtype, head_dim, [&]<typename T, typename HeadDim>(T, HeadDim) {
      body.template operator()<T, HeadDim::value, false>();
    });
  }
  WithElementType(args.out.dtype, [&]<typename T>(T) {
    if (head_dim <= 128) {
      body.template operator()<T, 128, true>();
    } else {
      body.template operator()<T, kMaxHeadDim, true>();
    }
  });
}

}  // namespace baton::cuda
