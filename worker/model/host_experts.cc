#include "worker/model/host_experts.h"

#include <cstdint>
#include <cstring>

#include "absl/status/status_macros.h"
#include "kernels/float16.h"

namespace baton {
namespace {

size_t RouteArrayBytes(int num_tokens, int top_k) {
  return RoundUp<size_t>(sizeof(int32_t) * num_tokens * top_k, 16);
}

template <auto kConvert, typename From, typename To>
void ConvertAll(const Matrix& from, const Matrix& to) {
  const auto* in = static_cast<const From*>(from.data);
  auto* out = static_cast<To*>(to.data);
  const int64_t count = int64_t{from.rows} * from.cols;
  for (int64_t i = 0; i < count; ++i) out[i] = kConvert(in[i]);
}

// One of the two is float.
void Convert(const Matrix& from, const Matrix& to) {
  if (from.dtype == DType::kBF16) return ConvertAll<Bf16ToFloat, uint16_t, float>(from, to);
  if (from.dtype == DType::kF16) return ConvertAll<F16ToFloat, uint16_t, float>(from, to);
  if (to.dtype == DType::kBF16) return ConvertAll<FloatToBf16, float, uint16_t>(from, to);
  if (to.dtype == DType::kF16) return ConvertAll<FloatToF16, float, uint16_t>(from, to);
  std::memcpy(to.data, from.data, from.size_bytes());
}

}  // namespace

size_t PackedRoutesBytes(int num_tokens, int top_k) {
  return 2 * RouteArrayBytes(num_tokens, top_k);
}

Routes PackedRoutes(void* memory, int num_tokens, int top_k) {
  const size_t stride = RouteArrayBytes(num_tokens, top_k) / sizeof(float);
  return {static_cast<int32_t*>(memory), static_cast<float*>(memory) + stride, top_k};
}

absl::Status HostExperts::Allocate(int max_num_tokens) {
  device_dtype_ = device_.activation_dtype();
  const size_t num_values = size_t{1} * max_num_tokens * spec_.hidden_size;
  ABSL_ASSIGN_OR_RETURN(rows_, device_.AllocateHost(num_values * SizeOf(device_dtype_)));
  ABSL_ASSIGN_OR_RETURN(
      routes_, device_.AllocateHost(PackedRoutesBytes(max_num_tokens, spec_.mixture.rule.top_k)));
  ABSL_ASSIGN_OR_RETURN(float_in_, host_.Allocate(num_values * sizeof(float)));
  ABSL_ASSIGN_OR_RETURN(float_out_, host_.Allocate(num_values * sizeof(float)));
  return absl::OkStatus();
}

absl::Status HostExperts::Reserve(const ExpertWeights& experts) {
  return host_.mixture_ops()->Reserve(spec_.mixture.rule, experts);
}

void HostExperts::Start(const ExpertWeights& experts, const Matrix& in, const Routes& routes,
                        bool overlapped) {
  Job& job = jobs_.try_emplace({&experts, in.rows}, Job{this, experts, in.rows}).first->second;
  device_.CopyToHost(rows_.get(), in.data, in.size_bytes());
  device_.CopyToHost(routes_.get(), routes.experts, PackedRoutesBytes(in.rows, routes.top_k));
  // Each call to the host stalls the stream for tens of microseconds.
  device_.CallHost(overlapped ? Begin : BeginAndEnd, &job);
  unfinished_ = overlapped ? &job : nullptr;
}

void HostExperts::Finish(const Matrix& out) {
  if (unfinished_ != nullptr) device_.CallHost(End, unfinished_);
  device_.CopyToDevice(out.data, rows_.get(), out.size_bytes());
}

void HostExperts::Begin(void* argument) {
  const auto& [self, experts, num_tokens] = *static_cast<const Job*>(argument);
  const Matrix in = self->Rows(self->float_in_, DType::kF32, num_tokens);
  Convert(self->Rows(self->rows_, self->device_dtype_, num_tokens), in);
  self->host_.mixture_ops()->Experts(
      {.out = self->Rows(self->float_out_, DType::kF32, num_tokens),
       .in = in,
       .routes = PackedRoutes(self->routes_.get(), num_tokens, self->spec_.mixture.rule.top_k),
       .experts = experts,
       .activation = self->spec_.activation});
}

void HostExperts::End(void* argument) {
  const auto& [self, experts, num_tokens] = *static_cast<const Job*>(argument);
  self->host_.Synchronize();
  Convert(self->Rows(self->float_out_, DType::kF32, num_tokens),
          self->Rows(self->rows_, self->device_dtype_, num_tokens));
}

void HostExperts::BeginAndEnd(void* argument) {
  Begin(argument);
  End(argument);
}

}  // namespace baton
