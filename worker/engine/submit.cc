#include "worker/engine/submit.h"

#include <algorithm>
#include <cstdint>
#include <string_view>
#include <tuple>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "proto/block_hash.h"
#include "proto/check_range.h"
#include "worker/engine/parse_sampler.h"
#include "worker/scheduler/scheduler.h"

namespace baton {
namespace {

absl::Status CheckLengths(const v1::Submit& submit, int max_model_len) {
  const int num_tokens = submit.token_ids_size();
  if (num_tokens == 0) return absl::InvalidArgumentError("token_ids is empty");
  if (num_tokens >= max_model_len) {
    return absl::InvalidArgumentError(absl::StrCat("token_ids has ", num_tokens,
                                                   " tokens, which leaves no room in a context of ",
                                                   max_model_len));
  }
  ABSL_RETURN_IF_ERROR(CheckRange("num_prompt_tokens", submit.num_prompt_tokens(), 1, num_tokens));
  // A resumed sequence must still have a token to come.
  return CheckRange("max_tokens", submit.max_tokens(), num_tokens - submit.num_prompt_tokens() + 1);
}

absl::Status CheckIdentity(const v1::KvIdentity& peer, const v1::KvIdentity& own) {
  using Field = std::tuple<std::string_view, std::string_view, std::string_view>;
  // Another layout implies another model, and says more.
  for (const auto& [name, theirs, ours] :
       {Field("layout", peer.layout(), own.layout()), Field("dtype", peer.dtype(), own.dtype()),
        Field("model", peer.model(), own.model())}) {
    if (theirs == ours) continue;
    return absl::FailedPreconditionError(absl::StrCat("the peer's KV ", name, " is \"", theirs,
                                                      "\", but this worker's is \"", ours, "\""));
  }
  return absl::OkStatus();
}

// Of a Submit or a Fetch.
template <typename Message>
BlockHash RootOf(const ServedModel& model, const Message& message) {
  return RootHash(model.identity.model(), model.identity.dtype(), message.cache_salt(),
                  message.adapter_digest());
}

}  // namespace

absl::StatusOr<SequenceRequest> ParseSubmit(const v1::Submit& submit, const ServedModel& model) {
  ABSL_RETURN_IF_ERROR(CheckLengths(submit, model.max_model_len));
  ABSL_RETURN_IF_ERROR(CheckTokens("token_ids", submit.token_ids(), model.vocab_size));
  ABSL_RETURN_IF_ERROR(CheckTokens("stop_token_ids", submit.stop_token_ids(), model.vocab_size));
  SequenceRequest request;
  request.tokens.assign(submit.token_ids().begin(), submit.token_ids().end());
  request.num_prompt_tokens = submit.num_prompt_tokens();
  const int room = model.max_model_len - request.num_prompt_tokens;
  request.max_length = request.num_prompt_tokens + std::min(submit.max_tokens(), room);
  request.stop_tokens.insert(submit.stop_token_ids().begin(), submit.stop_token_ids().end());
  request.root_hash = RootOf(model, submit);
  request.priority = submit.priority();
  ABSL_RETURN_IF_ERROR(ParseSampler(submit.sampler(), model.vocab_size, request));
  return request;
}

absl::StatusOr<std::vector<BlockHash>> ParseFetch(const v1::Fetch& fetch,
                                                  const ServedModel& model) {
  if (fetch.fetch_id() == 0) return absl::InvalidArgumentError("fetch_id must not be 0");
  if (fetch.peer_address().empty()) return absl::InvalidArgumentError("peer_address is empty");
  ABSL_RETURN_IF_ERROR(CheckIdentity(fetch.peer_identity(), model.identity));
  ABSL_RETURN_IF_ERROR(
      CheckRange("the length of token_ids", fetch.token_ids_size(), 0, model.max_model_len));
  ABSL_RETURN_IF_ERROR(CheckTokens("token_ids", fetch.token_ids(), model.vocab_size));
  std::vector<BlockHash> hashes;
  ExtendBlockHashes(RootOf(model, fetch), fetch.token_ids(), hashes);
  return hashes;
}

v1::SequenceError ToSequenceError(const absl::Status& status) {
  v1::SequenceError error;
  error.set_code(status.raw_code());
  error.set_message(status.message());
  return error;
}

}  // namespace baton
