// Times the experts of one layer at the shape of Qwen3-30B-A3B, with a random router.
//
// mixture_bench gpu|cpu|borrowed ENCODING...
// An encoding is "plain", or a name such as q4_k. With `borrowed`, the GPU reads the CPU's experts.
#include <algorithm>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string_view>
#include <vector>

#include "absl/strings/str_format.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/formats/named_encodings.h"
#include "kernels/formats/random_matrix.h"
#include "kernels/mixture_ops.h"
#include "tests/bench/support/op_bench.h"

namespace baton {
namespace {

constexpr int kHidden = 2048;
constexpr int kWidth = 768;
constexpr RoutingRule kRule = {.num_experts = 128, .top_k = 8, .normalize = true};
constexpr int kMaxTokens = 2048;
constexpr OpShapes kShapes = {.num_heads = 32,
                              .num_kv_heads = 4,
                              .head_dim = 128,
                              .max_num_tokens = kMaxTokens,
                              .max_num_seqs = 1};

class MixtureBench : OpBench {
 public:
  explicit MixtureBench(std::string_view mode)
      : OpBench(mode == "cpu"), host_(mode == "borrowed" ? CreateCpuBackend(0) : nullptr) {
    QCHECK_OK(backend_->Prepare(kShapes));
    if (host_ != nullptr) QCHECK_OK(host_->Prepare(kShapes));
  }

  void Run(std::string_view encoding) {
    const LoadedWeight router = Load("plain", 1, kRule.num_experts, {.cols = kHidden});
    const LoadedWeight up =
        Load(encoding, 2 * kRule.num_experts, kWidth,
             {.cols = kHidden, .gated = true, .num_experts = kRule.num_experts});
    const LoadedWeight down = Load(encoding, kRule.num_experts, kHidden,
                                   {.cols = kWidth, .num_experts = kRule.num_experts});
    const ExpertWeights experts = {up.weight, down.weight, 0, kRule.num_experts};
    MixtureOps& ops = *backend_->mixture_ops();
    QCHECK_OK(ops.Reserve(kRule, host_ == nullptr ? experts : ExpertWeights()));
    const auto loan = host_ == nullptr ? nullptr : OrDie(ops.Borrow(kRule, experts));
    const double expert_bytes =
        static_cast<double>(up.size_bytes + down.size_bytes) / experts.count;
    for (const int num_tokens : {1, 8, 64, 256, kMaxTokens}) {
      if (loan != nullptr && num_tokens < kMaxTokens) continue;
      absl::PrintF("experts, %s, ", encoding);
      Time(router.weight, experts, expert_bytes, num_tokens);
    }
  }

 private:
  LoadedWeight Load(std::string_view encoding, int num_parts, int rows, WeightSource source) {
    WeightPart part = {.rows = rows};
    if (encoding != "plain") {
      const std::optional<Encoding> found = FindEncoding(encoding);
      QCHECK(found.has_value()) << "there is no encoding called " << encoding;
      part.quantized = RandomQuantizedMatrix(*found, rows, source.cols, /*seed=*/0);
    }
    for (; std::ssize(source.parts) < num_parts; ++part.random_seed) source.parts.push_back(part);
    Backend& holder = host_ != nullptr && source.num_experts > 0 ? *host_ : *backend_;
    return OrDie(holder.LoadWeight(source));
  }

  void Time(const Weight& router, const ExpertWeights& experts, double expert_bytes,
            int num_tokens) {
    // Calls have different tokens, so that no cache holds their experts.
    const int calls = std::max(1, 32 / num_tokens);
    MixtureOps& ops = *backend_->mixture_ops();
    std::vector<int32_t> chosen(static_cast<size_t>(num_tokens) * kRule.top_k);
    std::vector<RouteArgs> routes;
    size_t experts_read = 0;
    for (int call = 0; call < calls; ++call) {
      routes.push_back(
          {.routes = {Upload(chosen), Upload(std::vector<float>(chosen.size())), kRule.top_k},
           .in = Normal(num_tokens, kHidden),
           .router = router,
           .rule = kRule});
      ops.Route(routes.back());
      backend_->CopyToHost(chosen.data(), routes.back().routes.experts,
                           std::span(chosen).size_bytes());
      backend_->Synchronize();
      experts_read += std::set(chosen.begin(), chosen.end()).size();
    }
    const Matrix out = Normal(num_tokens, kHidden);
    const auto multiply = [&](int call) {
      ops.Experts({.out = out,
                   .in = routes[call].in,
                   .routes = routes[call].routes,
                   .experts = experts,
                   .activation = Activation::kSilu});
    };
    const double seconds = Seconds(calls, multiply);
    const double routed_seconds = Seconds(calls, [&](int call) {
      ops.Route(routes[call]);
      multiply(call);
    });
    const double active = static_cast<double>(experts_read) / calls;
    absl::PrintF("%d tokens, %.0f active: %.1f us, %.0f GB/s, %.1f TFLOP/s; %.1f us with routing\n",
                 num_tokens, active, seconds * 1e6, active * expert_bytes / seconds / 1e9,
                 6e-12 * kHidden * kWidth * static_cast<double>(chosen.size()) / seconds,
                 routed_seconds * 1e6);
  }

  const std::unique_ptr<Backend> host_;
};

}  // namespace
}  // namespace baton

int main(int argc, char** argv) {
  const std::vector<std::string_view> words(argv + 1, argv + argc);
  QCHECK(words.size() > 1 && (words[0] == "gpu" || words[0] == "cpu" || words[0] == "borrowed"))
      << "usage: mixture_bench gpu|cpu|borrowed ENCODING...";
  baton::MixtureBench bench(words[0]);
  for (const std::string_view encoding : std::span(words).subspan(1)) bench.Run(encoding);
}
