#include "proto/sampler_chain.h"

#include <cmath>
#include <cstdint>
#include <vector>

#include "absl/status/status_matchers.h"
#include "baton/v1/inference.pb.h"
#include "gmock/gmock.h"

namespace baton {
namespace {

using ::absl_testing::StatusIs;
using ::testing::AnyOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

// Only the stages that every client knows, so that new ones leave the expectations alone.
std::vector<int32_t> Complete(const std::vector<int32_t>& stages) {
  v1::SamplerChain chain;
  chain.mutable_stages()->Add(stages.begin(), stages.end());
  std::vector<int32_t> order = OrderOf(chain);
  std::erase_if(order, [](int32_t stage) { return stage >= kNumRequiredStages; });
  return order;
}

auto IsRefused(const char* reason) {
  return StatusIs(absl::StatusCode::kInvalidArgument, HasSubstr(reason));
}

TEST(SamplerChainTest, EveryNumberIsAFieldOfTheRequest) {
  using Field = google::protobuf::FieldDescriptor;
  for (const SamplerNumber& number : kSamplerNumbers) {
    const Field* field = v1::SamplingParams::descriptor()->FindFieldByName(number.name);
    ASSERT_NE(field, nullptr) << number.name;
    EXPECT_TRUE(field->has_presence()) << number.name;
    EXPECT_THAT(field->cpp_type(), AnyOf(Field::CPPTYPE_FLOAT, Field::CPPTYPE_INT32))
        << number.name;
  }
}

TEST(SamplerChainTest, AnEmptyChainHasAphroditesOrder) {
  ABSL_EXPECT_OK(CheckSamplerChain({}));
  EXPECT_THAT(Complete({}), ElementsAre(7, 6, 8, 5, 9, 0, 1, 2, 3, 10, 11, 4, 12, 13));
}

TEST(SamplerChainTest, AStageLeftOutFollowsTheOneBeforeItByDefault) {
  EXPECT_THAT(Complete({13, 12, 9, 8, 6, 5, 4, 3, 2, 1, 0}),
              ElementsAre(7, 13, 12, 9, 8, 6, 5, 4, 3, 10, 11, 2, 1, 0));
}

TEST(SamplerChainTest, RefusesWhatANewerRouterAsksFor) {
  v1::SamplerChain chain;
  (*chain.mutable_numbers())["top_z"] = 1;
  EXPECT_THAT(CheckSamplerChain(chain), IsRefused("no sampler that takes top_z"));
  chain.Clear();
  for (int stage = 0; stage <= std::ssize(kStageNames); ++stage) chain.add_stages(stage);
  EXPECT_THAT(CheckSamplerChain(chain), IsRefused("a stage that does not exist"));
}

TEST(SamplerChainTest, RefusesNumbersThatAreNotFinite) {
  for (const float value : {NAN, INFINITY, -INFINITY}) {
    v1::SamplerChain chain;
    chain.set_mirostat_mu(value);
    EXPECT_THAT(CheckSamplerChain(chain), IsRefused("mirostat_mu must be"));
    (*chain.mutable_numbers())["top_a"] = value;
    EXPECT_THAT(CheckSamplerChain(chain), IsRefused("top_a must be"));
  }
}

}  // namespace
}  // namespace baton
