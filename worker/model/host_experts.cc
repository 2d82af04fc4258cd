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
  ABSL_ASSIGN_OR_RETURN(in_, device_.AllocateHost(num_values * SizeOf(device_dtype_)));
  ABSL_ASSIGN_OR_RETURN(out_, device_.AllocateHost(num_values * SizeOf(device_dtype_)));
  std::memset(out_.get(), 0, num_values * SizeOf(device_dtype_));  // A paused job's result.
  ABSL_ASSIGN_OR_RETURN(shared_weights_, device_.AllocateHost(max_num_tokens * sizeof(float)));
  ABSL_ASSIGN_OR_RETURN(
      routes_, device_.AllocateHost(PackedRoutesBytes(max_num_tokens, spec_.mixture.rule.top_k)));
  ABSL_ASSIGN_OR_RETURN(float_in_, host_.Allocate(num_values * sizeof(float)));
  ABSL_ASSIGN_OR_RETURN(float_out_, host_.Allocate(num_values * sizeof(float)));
  return absl::OkStatus();
}

absl::Status HostExperts::Reserve(const ExpertWeights& experts) {
  return host_.mixture_ops()->Reserve(spec_.mixture.rule, experts);
}

void HostExperts::Start(const ExpertsArgs& args) {
  const int num_tokens = args.in.rows;
  const Job job = {this, args.experts, num_tokens, args.add_to_out, args.shared_weights != nullptr};
  device_.StartHostCall(
      {.function = Compute,
       .argument = &jobs_.try_emplace({args.experts.up.data, num_tokens}, job).first->second,
       .inputs = {
           {in_.get(), args.in.data, args.in.size_bytes()},
           {routes_.get(), args.routes.experts, PackedRoutesBytes(num_tokens, args.routes.top_k)},
           {out_.get(), args.out.data, job.add_to_out ? args.out.size_bytes() : 0},
           {shared_weights_.get(), args.shared_weights,
            job.has_shared_weights ? num_tokens * sizeof(float) : 0}}});
}

void HostExperts::Finish(const Matrix& out) {
  device_.FinishHostCall({out.data, out_.get(), out.size_bytes()});
}

void HostExperts::Compute(void* argument) {
  const Job& job = *static_cast<const Job*>(argument);
  HostExperts& self = *job.owner;
  if (self.paused_) return;
  const int num_tokens = job.num_tokens;
  const Matrix in = self.Rows(self.float_in_, DType::kF32, num_tokens);
  const Matrix out = self.Rows(self.float_out_, DType::kF32, num_tokens);
  Convert(self.Rows(self.in_, self.device_dtype_, num_tokens), in);
  if (job.add_to_out) Convert(self.Rows(self.out_, self.device_dtype_, num_tokens), out);
  const auto* shared_weights = static_cast<const float*>(self.shared_weights_.get());
  self.host_.mixture_ops()->Experts(
      {.out = out,
       .in = in,
       .routes = PackedRoutes(self.routes_.get(), num_tokens, self.spec_.mixture.rule.top_k),
       .experts = job.experts,
       .activation = self.spec_.activation,
       .add_to_out = job.add_to_out,
       .shared_weights = job.has_shared_weights ? shared_weights : nullptr});
  self.host_.Synchronize();
  Convert(out, self.Rows(self.out_, self.device_dtype_, num_tokens));
}

}  // namespace baton
