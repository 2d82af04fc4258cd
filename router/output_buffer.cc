#include "router/output_buffer.h"

#include <utility>

#include "absl/log/check.h"

namespace baton {
namespace {

v1::Choice& FindOrAddChoice(v1::Completion& completion, int index) {
  for (v1::Choice& choice : *completion.mutable_choices()) {
    if (choice.index() == index) return choice;
  }
  v1::Choice& choice = *completion.add_choices();
  choice.set_index(index);
  return choice;
}

// A prompt's logprobs come all at once, however fast the reader is, and have a limit of their own.
size_t CountedBytes(const v1::Completion& delta) {
  size_t size = delta.ByteSizeLong();
  for (const v1::Choice& choice : delta.choices()) {
    for (const auto& position : choice.prompt_logprobs()) size -= position.GetCachedSize();
  }
  return size;
}

}  // namespace

OutputBuffer::OutputBuffer(size_t max_bytes, absl::AnyInvocable<void()> on_cancel)
    : max_bytes_(max_bytes), on_cancel_(std::move(on_cancel)) {}

void OutputBuffer::Open(std::string id, std::string model, std::vector<TokenizedPrompt> prompts) {
  const std::lock_guard lock(mutex_);
  id_ = std::move(id);
  model_ = std::move(model);
  prompts_ = std::move(prompts);
}

bool OutputBuffer::Push(v1::Completion delta) {
  std::unique_lock lock(mutex_);
  if (cancelled_) return true;
  if (reader_ == nullptr) {
    unread_bytes_ += CountedBytes(delta);
    // One delta is always taken, however large: its reader has not yet had a chance.
    if (unread_.has_value() && unread_bytes_ > max_bytes_) return false;
  }
  Append(std::move(delta));
  DeliverAndUnlock(std::move(lock));
  return true;
}

void OutputBuffer::Finish(v1::Completion last_delta) {
  std::unique_lock lock(mutex_);
  if (cancelled_) return;
  on_cancel_ = nullptr;
  Append(std::move(last_delta));
  DeliverAndUnlock(std::move(lock));
}

void OutputBuffer::Fail(absl::Status status) {
  CHECK(!status.ok());
  std::unique_lock lock(mutex_);
  if (cancelled_) return;
  on_cancel_ = nullptr;
  error_ = std::move(status);
  DeliverAndUnlock(std::move(lock));
}

bool OutputBuffer::cancelled() const {
  const std::lock_guard lock(mutex_);
  return cancelled_;
}

void OutputBuffer::Next(Generation::Callback callback) {
  std::unique_lock lock(mutex_);
  CHECK(reader_ == nullptr) << "only one Next may be pending";
  reader_ = std::move(callback);
  DeliverAndUnlock(std::move(lock));
}

void OutputBuffer::Cancel() {
  std::unique_lock lock(mutex_);
  if (cancelled_) return;
  cancelled_ = true;
  if (on_cancel_ != nullptr) on_cancel_();
  on_cancel_ = nullptr;
  unread_.reset();
  error_ = absl::CancelledError("the request was cancelled");
  DeliverAndUnlock(std::move(lock));
}

void OutputBuffer::Append(v1::Completion delta) {
  if (!unread_.has_value()) {
    unread_ = std::move(delta);
    return;
  }
  for (v1::Choice& choice : *delta.mutable_choices()) {
    v1::Choice& joined = FindOrAddChoice(*unread_, choice.index());
    // Merging joins repeated fields, but would replace the strings.
    joined.mutable_text()->append(choice.text());
    joined.mutable_reasoning_content()->append(choice.reasoning_content());
    choice.clear_text();
    choice.clear_reasoning_content();
    joined.MergeFrom(choice);
  }
  if (delta.has_usage()) *unread_->mutable_usage() = delta.usage();
}

void OutputBuffer::DeliverAndUnlock(std::unique_lock<std::mutex> lock) {
  if (reader_ == nullptr || (!unread_.has_value() && error_.ok())) return;
  Generation::Callback reader = std::exchange(reader_, nullptr);
  if (!unread_.has_value()) {
    const absl::Status error = error_;
    lock.unlock();
    std::move(reader)(error);
    return;
  }
  v1::Completion output = *std::exchange(unread_, std::nullopt);
  unread_bytes_ = 0;
  output.set_id(id_);
  output.set_model(model_);
  lock.unlock();
  std::move(reader)(std::move(output));
}

Generation::Generation(std::shared_ptr<OutputBuffer> buffer) : buffer_(std::move(buffer)) {}

Generation::~Generation() {
  if (buffer_ != nullptr) buffer_->Cancel();
}

void Generation::Next(Callback callback) { buffer_->Next(std::move(callback)); }

void Generation::Cancel() { buffer_->Cancel(); }

std::span<const TokenizedPrompt> Generation::prompts() const { return buffer_->prompts(); }

}  // namespace baton
