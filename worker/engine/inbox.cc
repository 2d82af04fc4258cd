#include "worker/engine/inbox.h"

#include "absl/time/time.h"

namespace baton {
namespace {

class InboxSession final : public EngineSession {
 public:
  InboxSession(std::shared_ptr<Inbox> inbox, SessionId id, Engine::ReportCallback on_report)
      : inbox_(std::move(inbox)),
        id_(id),
        sink_(std::make_shared<ReportSink>(std::move(on_report))) {
    inbox_->Post(SessionOpened{id_, sink_});
  }

  ~InboxSession() override {
    sink_->Close();
    inbox_->Post(SessionClosed{id_});
  }

  void Post(v1::RouterMessage message) override {
    inbox_->Post(SessionMessage{id_, std::move(message)});
  }

 private:
  const std::shared_ptr<Inbox> inbox_;
  const SessionId id_;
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

std::optional<std::vector<Mail>> Inbox::Take(std::optional<Time> deadline) {
  const absl::Duration timeout =
      deadline ? absl::FromChrono(*deadline - std::chrono::steady_clock::now())
               : absl::InfiniteDuration();
  const absl::MutexLock lock(mutex_);
  mutex_.AwaitWithTimeout(absl::Condition(this, &Inbox::HasNews), timeout);
  if (closed_) return std::nullopt;
  return std::exchange(mail_, {});
}

void Inbox::Close() {
  const absl::MutexLock lock(mutex_);
  closed_ = true;
}

std::unique_ptr<EngineSession> ConnectSession(std::shared_ptr<Inbox> inbox, SessionId id,
                                              Engine::ReportCallback on_report) {
  return std::make_unique<InboxSession>(std::move(inbox), id, std::move(on_report));
}

}  // namespace baton
