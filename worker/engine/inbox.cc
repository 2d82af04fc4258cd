#include "worker/engine/inbox.h"

namespace baton {
namespace {

class InboxSession final : public EngineSession {
 public:
  InboxSession(std::shared_ptr<Inbox> inbox, Engine::ReportCallback on_report)
      : inbox_(std::move(inbox)), sink_(std::make_shared<ReportSink>(std::move(on_report))) {
    inbox_->Post({.sender = sink_});
  }

  ~InboxSession() override {
    sink_->Close();
    inbox_->Post({.sender = sink_, .closes_session = true});
  }

  void Post(v1::RouterMessage message) override {
    inbox_->Post({.sender = sink_, .message = std::move(message)});
  }

 private:
  const std::shared_ptr<Inbox> inbox_;
  const std::shared_ptr<ReportSink> sink_;
};

}  // namespace

void ReportSink::Send(v1::Report report) {
  const absl::MutexLock lock(mutex_);
  if (on_report_) on_report_(std::move(report));
}

void ReportSink::Close() {
  const absl::MutexLock lock(mutex_);
  on_report_ = nullptr;
}

void Inbox::Post(Mail mail) {
  const absl::MutexLock lock(mutex_);
  if (!closed_) mail_.push_back(std::move(mail));
}

std::optional<std::vector<Mail>> Inbox::Take(bool wait) {
  const absl::MutexLock lock(mutex_);
  if (wait) mutex_.Await(absl::Condition(this, &Inbox::HasNews));
  if (closed_) return std::nullopt;
  return std::exchange(mail_, {});
}

void Inbox::Close() {
  const absl::MutexLock lock(mutex_);
  closed_ = true;
}

std::unique_ptr<EngineSession> ConnectSession(std::shared_ptr<Inbox> inbox,
                                              Engine::ReportCallback on_report) {
  return std::make_unique<InboxSession>(std::move(inbox), std::move(on_report));
}

}  // namespace baton
