// How the session table has slow work done elsewhere, and what comes of it.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "baton/v1/worker.pb.h"
#include "worker/sampling/grammar.h"

namespace baton {

struct Adapter;

// Where a sequence waits for its matcher. Only the table's thread looks inside; to others, that it
// has expired says that the sequence has ended.
using MatcherSlot = std::optional<absl::StatusOr<std::shared_ptr<GrammarMatcher>>>;

struct MatcherOrder {
  std::weak_ptr<MatcherSlot> slot;
  std::string grammar;
  std::vector<int32_t> output;
};

struct MatcherMade {
  std::weak_ptr<MatcherSlot> slot;
  absl::StatusOr<std::shared_ptr<GrammarMatcher>> matcher;
};

struct AdapterLoaded {
  absl::StatusOr<std::shared_ptr<const Adapter>> adapter;
};

// No call may call the table back.
class ErrandPort {
 public:
  virtual ~ErrandPort() = default;

  virtual void SetVocabulary(const v1::Vocabulary& vocabulary) = 0;
  // Leads to a MatcherMade, unless the slot expires.
  virtual void MakeMatcher(MatcherOrder order) = 0;
  // Leads to an AdapterLoaded.
  virtual void LoadAdapter(std::string path) = 0;
};

}  // namespace baton
