// Threads for what would hold up the step loop: compiling grammars and reading adapters. Results
// come back as mail.
//
// For the engine's thread. The threads start with their first errand.
#pragma once

#include <chrono>
#include <deque>
#include <memory>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/any_invocable.h"
#include "absl/synchronization/mutex.h"
#include "worker/engine/adapter_source.h"
#include "worker/engine/errand_port.h"
#include "worker/engine/inbox.h"

namespace baton {

class Errands final : public ErrandPort {
 public:
  // The inbox must outlive it.
  Errands(Inbox& inbox, int vocab_size, std::chrono::nanoseconds grammar_time_limit,
          AdapterSource adapter_source)
      : inbox_(inbox),
        vocab_size_(vocab_size),
        grammar_time_limit_(grammar_time_limit),
        adapter_source_(std::move(adapter_source)) {}
  // Waits for the errands under way, and drops the others.
  ~Errands() override;

  void SetVocabulary(const v1::Vocabulary& vocabulary) override;
  void MakeMatcher(MatcherOrder order) override;
  void LoadAdapter(std::string path) override;

 private:
  void Post(absl::AnyInvocable<void() &&> errand);
  void Run();
  bool HasWork() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return closed_ || !queue_.empty(); }

  Inbox& inbox_;
  const int vocab_size_;
  const std::chrono::nanoseconds grammar_time_limit_;
  const AdapterSource adapter_source_;
  std::unique_ptr<GrammarCompiler> compiler_;

  absl::Mutex mutex_;
  std::deque<absl::AnyInvocable<void() &&>> queue_ ABSL_GUARDED_BY(mutex_);
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::thread> threads_;
};

}  // namespace baton
