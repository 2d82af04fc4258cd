// The fixture of the op suite, which runs each test on every back end: every instruction set of
// this CPU, and CUDA in both 16-bit types. Select with --gtest_filter='*Cpu*' or '*Cuda*'.
// Without a GPU the CUDA tests skip, or fail if the variable BATON_REQUIRE_GPU is 1.
#pragma once

#include <cstdint>
#include <memory>
#include <ostream>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "kernels/backend.h"
#include "tests/kernels/support/host_matrix.h"
#include "tests/kernels/support/paged_batch.h"

namespace baton {

struct BackendKind {
  std::string name;
  int64_t cpu_target = 0;  // A Highway target, or 0 for CUDA.
  DType dtype = DType::kBF16;
  bool batch_invariant = false;
  bool portable = false;  // Only the kernels that every supported GPU has.

  friend std::ostream& operator<<(std::ostream& out, const BackendKind& kind) {
    return out << kind.name;
  }
};

std::vector<BackendKind> CpuBackends();
std::vector<BackendKind> AllBackends();
// All, and also CUDA's other kernels for Linear and Attention.
std::vector<BackendKind> AllKernelChoices();
// Those of the kernel choices whose results do not depend on the batch.
std::vector<BackendKind> InvariantBackends();

class OpTest : public testing::TestWithParam<BackendKind> {
 protected:
  static constexpr int kMaxNumTokens = 2048;
  static constexpr int kMaxNumSeqs = 256;
  // Odd, so that work never divides evenly.
  static constexpr int kNumThreads = 3;

  void SetUp() override;
  void TearDown() override;

  // Replaces the back end, which must have no buffers left, with one prepared for `heads`.
  void Restart(const Heads& heads, int num_threads = kNumThreads);

  Backend& backend();
  DType dtype() { return backend().activation_dtype(); }
  DType kv_dtype() { return backend().kv_dtype(); }

  Random random_{1};
  bool fp8_kv_cache_ = false;  // For the next Restart.

 private:
  std::unique_ptr<Backend> backend_;
};

// Runs the tests of `suite`, an alias or a subclass of OpTest, on each of `kinds`.
#define BATON_INSTANTIATE_OP_TEST(suite, kinds) \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::ValuesIn(kinds), testing::PrintToStringParamName())

}  // namespace baton
