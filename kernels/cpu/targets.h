// The instruction sets that the kernels are compiled for: AVX-512, AVX2 and the architecture's
// baseline. The others would add compile time and nothing that the kernels use.
// Include this before any Highway header.
#pragma once

#define HWY_DISABLED_TARGETS \
  (~(HWY_AVX3 | HWY_AVX2 | HWY_SSE2 | HWY_NEON_WITHOUT_AES | HWY_EMU128 | HWY_SCALAR))
