#include "tests/kernels/op_test.h"

#include <cstdlib>
#include <string_view>
#include <utility>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/cpu/targets.h"
#include "kernels/cuda_loader.h"
// Highway's list of targets follows ours.
#include "hwy/targets.h"

namespace baton {

std::vector<BackendKind> CpuBackends() {
  std::vector<BackendKind> kinds;
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    kinds.push_back({.name = absl::StrCat("Cpu", hwy::TargetName(target)), .cpu_target = target});
  }
  return kinds;
}

std::vector<BackendKind> AllBackends() {
  std::vector<BackendKind> kinds = CpuBackends();
  kinds.push_back({.name = "CudaBf16", .dtype = DType::kBF16});
  kinds.push_back({.name = "CudaF16", .dtype = DType::kF16});
  return kinds;
}

std::vector<BackendKind> AllKernelChoices() {
  std::vector<BackendKind> kinds = AllBackends();
  kinds.push_back({.name = "CudaPortable", .portable = true});
  kinds.push_back({.name = "CudaInvariant", .batch_invariant = true});
  kinds.push_back({.name = "CudaInvariantF16", .dtype = DType::kF16, .batch_invariant = true});
  kinds.push_back({.name = "CudaInvariantPortable", .batch_invariant = true, .portable = true});
  return kinds;
}

std::vector<BackendKind> InvariantBackends() {
  std::vector<BackendKind> kinds = AllKernelChoices();
  std::erase_if(
      kinds, [](const BackendKind& kind) { return kind.cpu_target == 0 && !kind.batch_invariant; });
  return kinds;
}

void OpTest::SetUp() {
  setenv("BATON_CUDA_PORTABLE", GetParam().portable ? "1" : "0", /*replace=*/1);
  hwy::SetSupportedTargetsForTest(GetParam().cpu_target);
  if (GetParam().cpu_target != 0 || CountCudaDevices() > 0) return;

  const absl::Status reason = CreateCudaBackend(0).status();
  const char* required = std::getenv("BATON_REQUIRE_GPU");
  if (required != nullptr && std::string_view(required) == "1") FAIL() << reason;
  GTEST_SKIP() << reason;
}

void OpTest::TearDown() {
  backend_.reset();
  hwy::SetSupportedTargetsForTest(0);
}

void OpTest::Restart(const Heads& heads, int num_threads) {
  backend_.reset();
  if (GetParam().cpu_target != 0) {
    backend_ = CreateCpuBackend(num_threads);
  } else {
    absl::StatusOr<std::unique_ptr<Backend>> created = CreateCudaBackend(0);
    CHECK_OK(created);
    backend_ = *std::move(created);
  }
  CHECK_OK(backend_->Prepare({.dtype = GetParam().dtype,
                              .num_heads = heads.num_heads,
                              .num_kv_heads = heads.num_kv_heads,
                              .head_dim = heads.head_dim,
                              .max_num_tokens = kMaxNumTokens,
                              .max_num_seqs = kMaxNumSeqs,
                              .batch_invariant = GetParam().batch_invariant,
                              .fp8_kv_cache = fp8_kv_cache_}));
}

Backend& OpTest::backend() {
  if (backend_ == nullptr) Restart({.num_heads = 4, .num_kv_heads = 2, .head_dim = 64});
  return *backend_;
}

}  // namespace baton
