// A message has one encoding, so whatever decodes must encode to the same bytes.
#include "absl/log/check.h"
#include "tests/fuzz/targets.h"
#include "worker/transfer/handoff_wire.h"

namespace baton {

bool FuzzHandoff(std::string_view input) {
  const std::vector<RankAddress> ranks = DecodeRankAddresses(input);
  if (!ranks.empty()) CHECK(EncodeRankAddresses(ranks) == input);
  const std::optional<WireMessage> message = DecodeWire(input);
  if (message.has_value()) CHECK(EncodeWire(*message) == input);
  return message.has_value() || !ranks.empty();
}

}  // namespace baton
