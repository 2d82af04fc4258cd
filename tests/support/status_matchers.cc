// conda-forge's Abseil installs absl/status/status_matchers.h but not its library, so the three
// functions that StatusIs needs are defined here.
#include "absl/status/status_matchers.h"

#include <ostream>

#include "absl/status/status.h"
#include "gmock/gmock.h"

namespace absl_testing {
ABSL_NAMESPACE_BEGIN
namespace status_internal {

void StatusIsMatcherCommonImpl::DescribeTo(std::ostream* os) const {
  *os << "has a code that ";
  code_matcher_.DescribeTo(os);
  *os << " and a message that ";
  message_matcher_.DescribeTo(os);
}

void StatusIsMatcherCommonImpl::DescribeNegationTo(std::ostream* os) const {
  *os << "is not a status that ";
  DescribeTo(os);
}

bool StatusIsMatcherCommonImpl::MatchAndExplain(
    const absl::Status& status, testing::MatchResultListener* /*result_listener*/) const {
  return code_matcher_.Matches(status.code()) && message_matcher_.Matches(status.message());
}

}  // namespace status_internal
ABSL_NAMESPACE_END
}  // namespace absl_testing
