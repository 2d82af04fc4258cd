// Chooses the worker for a new prompt or a migrating sequence, and the peer to fetch a prefix from.
//
// Pure: no clock, thread or I/O, and the same calls give the same choices. Not thread-safe.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "absl/status/statusor.h"
#include "baton/v1/worker.pb.h"
#include "router/dispatch/prefix_index.h"

namespace baton {

enum class RoutingPolicy : uint8_t { kRoundRobin, kLeastLoad, kCacheAware };

// From "round-robin", "least-load" or "cache-aware", and back.
absl::StatusOr<RoutingPolicy> ParseRoutingPolicy(std::string_view name);
std::string_view RoutingPolicyName(RoutingPolicy policy);

// What the router knows of one worker as it places one request. Numbers that come from the worker
// may be anything, even negative.
struct WorkerView {
  // Never null. Only ChooseFetch reads it, for the KV identity and the transfer address.
  const v1::Hello* hello = nullptr;
  v1::Role role = v1::ROLE_UNSPECIFIED;
  bool draining = false;
  // False if the request must not go there, as for the worker that it is leaving.
  bool eligible = true;
  // Sequences of this router, those on their way there included, and of other routers.
  int num_own = 0;
  int num_foreign = 0;
  // It takes no more once num_own has reached this.
  int window = 0;
  // Tokens to compute before its sequences decode: as reported, plus those placed since.
  int64_t prefill_tokens = 0;
  // The size of its KV cache, and how much of it sequences hold or are about to, in tokens.
  int64_t kv_tokens = 0;
  int64_t used_kv_tokens = 0;
  // Of this request, from PrefixIndex::Match.
  CachedPrefix cached;
  // The request has an adapter, which is not on the device there.
  bool must_fill_slot = false;
};

// One per model. Results are indexes into `workers`, whose order should be stable.
class Placer {
 public:
  explicit Placer(RoutingPolicy policy = RoutingPolicy::kCacheAware) : policy_(policy) {}

  // The worker that is to compute a prompt of `num_tokens`, or none if the request should wait.
  // Never one that is draining, ineligible or has a full window; a decode worker only if no other
  // can take it. Any room at all admits a request, whatever its number of choices.
  std::optional<size_t> Place(std::span<const WorkerView> workers, int num_tokens);

  RoutingPolicy policy() const { return policy_; }

 private:
  RoutingPolicy policy_;
  // Whose turn it is among workers that are equally good.
  size_t next_ = 0;
};

// Where a decoding sequence of `num_tokens` should move, or none. The worker is eligible and not
// draining, and has room in its window and its KV cache; it is a prefill worker only if no other
// qualifies. Mark the source ineligible, and likewise any worker that would not do: prefill workers
// for a prefill/decode split, or those that fail CanTransfer when recomputing is not wanted.
std::optional<size_t> ChooseDestination(std::span<const WorkerView> workers, int num_tokens);

// Whether KV blocks can move between the two: both have a transfer address, and their KV identities
// and block sizes are equal.
bool CanTransfer(const v1::Hello& a, const v1::Hello& b);

struct FetchCosts {
  // A peer must have at least this many tokens more than the worker itself.
  int min_tokens = 256;
  // As measured. Unless both are positive, moving a token is taken to be cheaper than computing it.
  double transfer_bytes_per_second = 0;
  double prefill_tokens_per_second = 0;
  // What a fetch takes even if it moves nothing.
  double setup_seconds = 0.002;
};

struct PrefixFetch {
  size_t source = 0;
  // The length of the prefix to ask for, from the start of the prompt.
  int num_tokens = 0;
};

// The peer from which workers[destination] should fetch a prefix of the prompt, or none if it had
// better compute it. A peer that is draining or ineligible can still be a source.
std::optional<PrefixFetch> ChooseFetch(std::span<const WorkerView> workers, size_t destination,
                                       const FetchCosts& costs = {});

}  // namespace baton
