// Route and Experts.
#include <algorithm>
#include <cmath>
#include <deque>
#include <functional>
#include <memory>
#include <numeric>
#include <string_view>
#include <vector>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "absl/status/status_matchers.h"
#include "gmock/gmock.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/formats/named_encodings.h"
#include "kernels/formats/random_matrix.h"
#include "kernels/mixture_ops.h"
#include "tests/kernels/op_test.h"
#include "tests/kernels/support/device_array.h"
#include "tests/kernels/support/quantized_reference.h"
#include "tests/kernels/support/reference.h"

namespace baton {
namespace {

using ::absl_testing::StatusIs;
using ::testing::HasSubstr;

// Indices from best to worst.
std::vector<int32_t> Ranked(const std::vector<double>& values) {
  std::vector<int32_t> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int i) { return values[i]; });
  return order;
}

double Sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

// Appends one token's choices, and writes their weights.
void ReferenceRoute(const RoutingRule& rule, std::span<const float> logits,
                    const std::vector<float>& bias, std::vector<int32_t>& experts,
                    std::span<Estimate> weights) {
  double partition = 0;
  for (const double logit : logits.first(rule.num_experts)) partition += std::exp(logit);
  std::vector<double> scores;
  std::vector<double> preferences;
  for (const double logit : logits.first(rule.num_experts)) {
    scores.push_back(rule.score == ExpertScore::kSoftmax ? std::exp(logit) / partition
                                                         : Sigmoid(logit));
    preferences.push_back(scores.back() + (bias.empty() ? 0 : bias[preferences.size()]));
  }
  const int size = rule.num_experts / rule.num_groups;
  std::vector<double> ratings;
  for (auto first = preferences.begin(); first != preferences.end(); first += size) {
    std::vector<double> group(first, first + size);
    std::ranges::sort(group, std::greater());
    ratings.push_back(std::accumulate(group.begin(), group.begin() + rule.group_top_k, 0.0));
  }
  const std::vector<int32_t> groups = Ranked(ratings);
  for (int i = rule.num_kept_groups; i < rule.num_groups; ++i) {
    std::fill_n(preferences.begin() + groups[i] * size, size, -INFINITY);
  }
  const std::vector<int32_t> order = Ranked(preferences);
  double total = 0;
  for (int k = 0; k < rule.top_k; ++k) total += scores[order[k]];
  for (int k = 0; k < rule.top_k; ++k) {
    experts.push_back(order[k]);
    const double weight = scores[order[k]] / (rule.normalize ? total : 1) * rule.scale;
    // Two float functions and two float sums; see reference.h.
    weights[k] = {weight, weight * (48 + 4 * std::sqrt(rule.num_experts)) * 0x1p-24};
  }
}

class RouteTest : public OpTest {
 protected:
  static constexpr int kInputs = 64;

  struct Outputs {
    std::vector<int32_t> experts;
    HostMatrix weights;
    HostMatrix shared_weights;
  };

  Outputs Run(const RoutingRule& rule, const HostMatrix& in, const HostMatrix& router,
              const std::vector<float>& bias) {
    const HostPart parts[] = {{router}};
    const LoadedWeight weight = LoadParts(backend(), parts);
    CHECK_OK(backend().mixture_ops()->Reserve(rule, {}));
    const DeviceMatrix device_in(backend(), dtype(), in);
    const DeviceArray device_bias(backend(), bias);
    const DeviceArray<int32_t> experts(backend(), in.rows * rule.top_k);
    const DeviceMatrix weights(backend(), DType::kF32, in.rows, rule.top_k);
    const DeviceMatrix shared(backend(), DType::kF32, in.rows, router.rows - rule.num_experts);
    backend().mixture_ops()->Route(
        {.routes = {experts.data(), static_cast<float*>(weights.view().data), rule.top_k},
         .in = device_in.view(),
         .router = weight.weight,
         .rule = rule,
         .bias = device_bias.data(),
         .shared_weights = static_cast<float*>(shared.view().data)});
    return {experts.Read(), weights.Read(), shared.Read()};
  }

  // Each token picks out one column of the router, so its logits are exact, and often tied.
  void Check(const RoutingRule& rule, bool has_bias = false, bool has_shared = false) {
    HostMatrix router(rule.num_experts + has_shared, kInputs);
    for (float& value : router.values) value = static_cast<float>(random_.Below(97) - 48) / 16;
    // Nearly every preference is then negative.
    const std::vector<float> bias = random_.Floats(has_bias ? rule.num_experts : 0, 0.2F, -1.25F);
    for (const int num_tokens : {1, 7, 70}) {
      HostMatrix in(num_tokens, kInputs);
      std::vector<int32_t> experts;
      ExpectedMatrix weights(num_tokens, rule.top_k);
      ExpectedMatrix shared(num_tokens, has_shared);
      for (int token = 0; token < num_tokens; ++token) {
        const int col = random_.Below(kInputs);
        in[token][col] = 1;
        std::vector<float> logits(router.rows);
        for (int row = 0; row < router.rows; ++row) logits[row] = router[row][col];
        ReferenceRoute(rule, logits, bias, experts, weights[token]);
        if (has_shared) shared[token][0] = {Sigmoid(logits.back()), 0x1p-20};
      }
      const Outputs outputs = Run(rule, in, router, bias);
      EXPECT_EQ(outputs.experts, experts) << num_tokens << " tokens";
      ABSL_EXPECT_OK(Compare(outputs.weights, weights));
      ABSL_EXPECT_OK(Compare(outputs.shared_weights, shared));
    }
  }
};

TEST_P(RouteTest, TakesTheBestOfASoftmax) {
  Check({.num_experts = 8, .top_k = 2, .normalize = true});
  Check({.num_experts = 128, .top_k = 8, .normalize = true});
  Check({.num_experts = 3, .top_k = 3});
  Check({.num_experts = kMaxExperts, .top_k = kMaxExpertsPerToken});
}

TEST_P(RouteTest, GatesASharedExpert) {
  Check({.num_experts = 60, .top_k = 4}, /*has_bias=*/false, /*has_shared=*/true);
}

TEST_P(RouteTest, KeepsToTheBestGroups) {
  Check({.num_experts = 160, .top_k = 6, .num_groups = 8, .num_kept_groups = 3, .scale = 16});
  Check({.num_experts = 256,
         .top_k = 8,
         .score = ExpertScore::kSigmoid,
         .num_groups = 8,
         .num_kept_groups = 4,
         .group_top_k = 2,
         .normalize = true,
         .scale = 2.5},
        /*has_bias=*/true);
}

TEST_P(RouteTest, ChoosesRealExpertsForNan) {
  const RoutingRule rule = {.num_experts = 40, .top_k = 4, .num_groups = 4, .num_kept_groups = 2};
  const Outputs outputs = Run(rule, HostMatrix(3, kInputs, NAN), HostMatrix(40, kInputs, 1), {});
  EXPECT_THAT(outputs.experts, testing::Each(testing::AllOf(testing::Ge(0), testing::Lt(40))));
}

TEST_P(RouteTest, RefusesImpossibleRules) {
  MixtureOps& ops = *backend().mixture_ops();
  EXPECT_THAT(ops.Reserve({.num_experts = 4, .top_k = 5}, {}),
              StatusIs(absl::StatusCode::kInvalidArgument, HasSubstr("5 of 4 experts")));
  EXPECT_THAT(ops.Reserve({.num_experts = 10, .top_k = 2, .num_groups = 4}, {}),
              StatusIs(absl::StatusCode::kInvalidArgument, HasSubstr("4 equal groups of 10")));
}

BATON_INSTANTIATE_OP_TEST(RouteTest, AllBackends());

struct ExpertsCase {
  std::string_view encoding = "plain";
  int hidden = 128;
  int width = 64;
  RoutingRule rule = {.num_experts = 8, .top_k = 2};
  Range held = {0, rule.num_experts};
  bool add_to_out = false;
  bool has_shared_weights = false;
  bool act_order = false;
  bool on_host = false;  // The CPU back end loads them, and the one under test borrows them.
};

class ExpertsTest : public OpTest {
 protected:
  // Batches repeat these few tokens, so that the reference's work does not grow with them.
  static constexpr int kDistinctTokens = 4;

  struct Layer {
    ExpertsCase test;
    LoadedWeight up;
    LoadedWeight down;
    HostMatrix tokens;
    std::vector<ExpectedMatrix> results;  // Of each expert held, for `tokens`.
    std::shared_ptr<void> loan;

    ExpertWeights weights() const {
      return {up.weight, down.weight, test.held.first, test.held.count};
    }
  };

  struct Step {
    std::vector<int32_t> picks;  // Of the layer's tokens.
    std::vector<int32_t> experts;
    std::vector<float> weights;
    std::vector<float> shared_weights;
    HostMatrix before;
  };

  WeightPart MakePart(const ExpertsCase& test, int rows, int cols) {
    WeightPart part = {.rows = rows, .row_stride = cols};
    if (test.encoding == "plain") {
      plain_.push_back(random_.Normals(rows, cols, dtype(), kRandomWeightStddev));
      part.data = plain_.back().values.data();
    } else {
      part.quantized = RandomQuantizedMatrix(FindEncoding(test.encoding).value(), rows, cols,
                                             random_.Below(1 << 30), test.act_order);
    }
    return part;
  }

  ExpectedMatrix Expect(const WeightSource& source, const ExpectedMatrix& in) {
    const QuantizedReference reference(source, dtype());
    return ReferenceLinear({.in = ValuesOf(in),
                            .weight = reference.values(),
                            .activation = source.gated ? Activation::kSilu : Activation::kNone,
                            .gated = source.gated,
                            .product_errors = reference.ProductErrors(in)},
                           dtype());
  }

  absl::StatusOr<Layer> Load(const ExpertsCase& test) {
    const int count = test.held.count;
    WeightSource up = {.cols = test.hidden, .gated = true, .num_experts = count};
    WeightSource down = {.cols = test.width, .num_experts = count};
    for (int i = 0; i < 2 * count; ++i) up.parts.push_back(MakePart(test, test.width, test.hidden));
    for (int i = 0; i < count; ++i) down.parts.push_back(MakePart(test, test.hidden, test.width));
    Backend& holder = test.on_host ? Host() : backend();
    Layer layer = {test, holder.LoadWeight(up).value(), holder.LoadWeight(down).value(),
                   RandomTokens(random_, kDistinctTokens, test.hidden, dtype())};
    MixtureOps& ops = *backend().mixture_ops();
    if (test.on_host) {
      ABSL_ASSIGN_OR_RETURN(layer.loan, ops.Borrow(test.rule, layer.weights()));
    } else {
      ABSL_RETURN_IF_ERROR(ops.Reserve(test.rule, layer.weights()));
    }
    for (int i = 0; i < count; ++i) {
      const ExpectedMatrix activated =
          Expect({.parts = {up.parts[i], up.parts[count + i]}, .cols = up.cols, .gated = true},
                 ExpectedMatrix(layer.tokens));
      layer.results.push_back(Expect({.parts = {down.parts[i]}, .cols = down.cols}, activated));
    }
    return layer;
  }

  // With `crowded`, every token has the same experts.
  Step MakeStep(const ExpertsCase& test, int num_tokens, bool crowded = false) {
    Step step = {.picks = random_.Integers(num_tokens, kDistinctTokens),
                 .weights = random_.Floats(num_tokens * test.rule.top_k, 0.1F, 0.5F),
                 .shared_weights = random_.Floats(test.has_shared_weights ? num_tokens : 0, 1),
                 .before = test.add_to_out
                               ? random_.Normals(num_tokens, test.hidden, dtype(), 1e-3F)
                               : HostMatrix(num_tokens, test.hidden, NAN)};
    std::vector<int32_t> order;
    for (int token = 0; token < num_tokens; ++token) {
      if (token == 0 || !crowded) order = random_.Permutation(test.rule.num_experts);
      step.experts.insert(step.experts.end(), order.begin(), order.begin() + test.rule.top_k);
    }
    return step;
  }

  HostMatrix Run(const Layer& layer, const Step& step) {
    const DeviceMatrix in(backend(), dtype(), GatherRows(layer.tokens, step.picks));
    const DeviceMatrix out(backend(), dtype(), step.before);
    const DeviceArray experts(backend(), step.experts);
    const DeviceArray weights(backend(), step.weights);
    const DeviceArray shared_weights(backend(), step.shared_weights);
    backend().mixture_ops()->Experts(
        {.out = out.view(),
         .in = in.view(),
         .routes = {experts.data(), weights.data(), layer.test.rule.top_k},
         .experts = layer.weights(),
         .activation = Activation::kSilu,
         .add_to_out = layer.test.add_to_out,
         .shared_weights = shared_weights.data()});
    return out.Read();
  }

  ExpectedMatrix Expect(const Layer& layer, const Step& step) {
    const ExpertsCase& test = layer.test;
    const auto add = [](Estimate& sum, Estimate term, double weight) {
      sum.value += weight * term.value;
      sum.error += std::abs(weight) * (term.error + std::abs(term.value) * 0x1p-20);
    };
    ExpectedMatrix out(step.before.rows, test.hidden);
    for (int token = 0; token < out.rows; ++token) {
      for (int col = 0; col < out.cols; ++col) {
        Estimate sum;
        if (test.add_to_out) {
          add(sum, {step.before[token][col]},
              test.has_shared_weights ? step.shared_weights[token] : 1);
        }
        for (int route = token * test.rule.top_k; route < (token + 1) * test.rule.top_k; ++route) {
          const int expert = step.experts[route] - test.held.first;
          if (expert < 0 || expert >= test.held.count) continue;
          add(sum, layer.results[expert].cells[step.picks[token] * out.cols + col],
              step.weights[route]);
        }
        out[token][col] = sum.RoundedTo(dtype());
      }
    }
    return out;
  }

  void Check(const ExpertsCase& test, const std::vector<int>& token_counts, bool crowded = false) {
    const Layer layer = Load(test).value();
    for (const int num_tokens : token_counts) {
      const Step step = MakeStep(test, num_tokens, crowded);
      ABSL_EXPECT_OK(Compare(Run(layer, step), Expect(layer, step)))
          << test.encoding << ", " << num_tokens << " tokens";
    }
  }

 private:
  Backend& Host() {
    if (host_ == nullptr) {
      host_ = CreateCpuBackend(kNumThreads);
      CHECK_OK(host_->Prepare({.num_heads = 1,
                               .num_kv_heads = 1,
                               .head_dim = 64,
                               .max_num_tokens = 1,
                               .max_num_seqs = 1}));
    }
    return *host_;
  }

  std::unique_ptr<Backend> host_;
  std::deque<HostMatrix> plain_;
};

TEST_P(ExpertsTest, MatchesTheReferenceAtEveryBatchSize) {
  Check({}, {1, 2, 5, 17, 40, 100, 700});
  Check({.rule = {.num_experts = 64, .top_k = 6}}, {1, 2, 3, 64, 300});
}

TEST_P(ExpertsTest, TakesAnyNumberOfRoutesToOneExpert) {
  Check({.rule = {.num_experts = 32, .top_k = 3}}, {2, 9, 65, 200}, /*crowded=*/true);
  // On the CPU, the larger batch is more than a thread keeps rounded from one task to the next.
  Check({.encoding = "q8_0", .width = 128}, {500, 600}, /*crowded=*/true);
}

TEST_P(ExpertsTest, HandlesShortAndLongRows) {
  Check({.hidden = 64, .width = 32}, {1, 33});
  Check({.hidden = 1472, .width = 96, .rule = {.num_experts = 3, .top_k = 2}}, {1, 9, 150});
  Check({.encoding = "q5_0", .hidden = 192, .width = 1440, .rule = {.num_experts = 2, .top_k = 1}},
        {1, 40});
}

TEST_P(ExpertsTest, PassesOverExpertsThatItLacks) {
  Check({.held = {3, 2}}, {1, 1, 1, 1, 20, 90});
  Check({.encoding = "q8_0", .held = {5, 3}, .add_to_out = true}, {1, 1, 1, 1, 20});
}

TEST_P(ExpertsTest, AddsTheSharedExperts) {
  Check({.add_to_out = true}, {1, 20});
  Check({.add_to_out = true, .has_shared_weights = true}, {1, 20});
}

TEST_P(ExpertsTest, ReadsEveryEncoding) {
  for (const NamedEncoding& named : NamedEncodings()) {
    Check({.encoding = named.name,
           .hidden = 256,
           .width = 256,
           .rule = {.num_experts = 2, .top_k = 1}},
          {1, 40});
  }
}

TEST_P(ExpertsTest, ReadsTheExpertsOfTheHost) {
  if (backend().device().is_host) GTEST_SKIP() << "it is the host";
  Check({.hidden = 320, .held = {2, 5}, .add_to_out = true, .on_host = true}, {1, 300});
  for (const NamedEncoding& named : NamedEncodings()) {
    const bool is_nested = named.encoding.scale_type == ScaleType::kNested;
    Check({.encoding = named.name,
           .hidden = is_nested ? 512 : 384,
           .width = is_nested ? 256 : 128,
           .rule = {.num_experts = 3, .top_k = 1},
           .on_host = true},
          {40});
  }
  EXPECT_THAT(Load({.encoding = "awq", .hidden = 256, .act_order = true, .on_host = true}),
              StatusIs(absl::StatusCode::kInvalidArgument, HasSubstr("activation order")));
}

TEST_P(ExpertsTest, GivesATokenTheSameBitsInAnyBatch) {
  for (const std::string_view encoding : {"plain", "awq"}) {
    const Layer layer = Load({.encoding = encoding, .hidden = 384, .width = 128}).value();
    Step step = MakeStep(layer.test, 150);
    const HostMatrix together = Run(layer, step);
    for (const int num_tokens : {20, 1}) {
      step.picks.resize(num_tokens);
      step.before = HostMatrix(num_tokens, layer.test.hidden);
      const HostMatrix apart = Run(layer, step);
      EXPECT_TRUE(std::equal(apart.values.begin(), apart.values.end(), together.values.begin()))
          << encoding << ", " << num_tokens << " tokens";
    }
  }
}

TEST_P(ExpertsTest, RunsOrRefusesActivationOrder) {
  const ExpertsCase test = {.encoding = "awq", .hidden = 256, .width = 256, .act_order = true};
  if (backend().device().is_host) return Check(test, {1, 20});
  EXPECT_THAT(Load(test), StatusIs(absl::StatusCode::kInvalidArgument, HasSubstr("--cpu-experts")));
}

TEST_P(ExpertsTest, RefusesOddWidths) {
  EXPECT_THAT(Load({.width = 40}),
              StatusIs(absl::StatusCode::kInvalidArgument, HasSubstr("not 128 and 40")));
}

BATON_INSTANTIATE_OP_TEST(ExpertsTest, AllBackends());

}  // namespace
}  // namespace baton
