// The bounded mailbox between the router's thread, which writes a request's output, and the
// transport that reads it through a Generation. Safe from any thread. The reader's callback runs
// with no lock held.
#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "baton/v1/inference.pb.h"
#include "router/generation.h"

namespace baton {

class OutputBuffer {
 public:
  // `on_cancel` tells the writer that the reader has left. It runs under the buffer's lock, so
  // never after Finish or Fail has returned.
  OutputBuffer(size_t max_bytes, absl::AnyInvocable<void()> on_cancel);

  // The writer's side: Open, any number of Push, then Finish; or Fail at any point. `id` and
  // `model` go into every output.
  void Open(std::string id, std::string model, std::vector<TokenizedPrompt> prompts);
  // Returns false, and drops `delta`, if the reader lags by too much.
  [[nodiscard]] bool Push(v1::Completion delta);
  void Finish(v1::Completion last_delta);
  // The reader gets what is buffered first.
  void Fail(absl::Status status);
  bool cancelled() const;
  const std::string& id() const { return id_; }

  // The reader's side, as Generation describes it.
  void Next(Generation::Callback callback);
  void Cancel();
  std::span<const TokenizedPrompt> prompts() const { return prompts_; }

 private:
  void Append(v1::Completion delta);
  // Serves a waiting reader if there is something to read. May destroy the buffer.
  void DeliverAndUnlock(std::unique_lock<std::mutex> lock);

  const size_t max_bytes_;
  // Constant after Open.
  std::string id_;
  std::string model_;
  std::vector<TokenizedPrompt> prompts_;

  mutable std::mutex mutex_;
  // Empty once either side has ended.
  absl::AnyInvocable<void()> on_cancel_;
  Generation::Callback reader_;
  std::optional<v1::Completion> unread_;
  size_t unread_bytes_ = 0;
  absl::Status error_;
  bool cancelled_ = false;
};

}  // namespace baton
