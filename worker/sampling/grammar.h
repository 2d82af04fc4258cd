// Holds a sequence's output to a grammar, by telling which tokens may come next.
//
// A matcher's state follows from the output so far, so a sequence takes nothing else along to
// another worker.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "baton/v1/worker.pb.h"

namespace baton {

// For one thread at a time. After an error, every call gives that error.
class GrammarMatcher {
 public:
  virtual ~GrammarMatcher() = default;

  virtual absl::Status Accept(int32_t token) = 0;
  // Writes token sets, as kernels/ops.h has them: of the next token, and of the one after
  // each token of `draft`. Those that follow a token which is not allowed hold anything, as all do
  // after an error. A grammar whose sets take too long is an error, since the whole batch waits.
  virtual absl::Status FillMasks(std::span<const int32_t> draft, std::span<uint32_t> masks) = 0;
};

// Compiles grammars for one vocabulary, and keeps the latest results, failures too. Thread-safe.
class GrammarCompiler {
 public:
  // Takes little time. `vocab_size` is that of the logits, and `time_limit` is CPU time.
  GrammarCompiler(v1::Vocabulary vocabulary, int vocab_size, std::chrono::nanoseconds time_limit);
  ~GrammarCompiler();

  // A matcher that has accepted `output`. It may outlive the compiler. Fails with INVALID_ARGUMENT.
  absl::StatusOr<std::unique_ptr<GrammarMatcher>> Match(const std::string& grammar,
                                                        std::span<const int32_t> output);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace baton
