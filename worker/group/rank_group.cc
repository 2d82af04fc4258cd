#include "worker/group/rank_group.h"

#include <poll.h>
#include <pthread.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"

namespace baton {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kBeatsPerTimeout = 5;
// All that Protobuf can parse. Only members of the group get this far.
constexpr size_t kMaxMessageBytes = std::numeric_limits<int32_t>::max();

}  // namespace

ranks::Outcome ToOutcome(const absl::Status& status) {
  ranks::Outcome outcome;
  outcome.set_code(static_cast<int>(status.code()));
  outcome.set_message(status.message());
  return outcome;
}

absl::Status FromOutcome(const ranks::Outcome& outcome) {
  return {static_cast<absl::StatusCode>(outcome.code()), outcome.message()};
}

RankGroup::RankGroup(RankGroupOptions options) : options_(std::move(options)) {
  if (size() == 1) return;
  wake_ = Socket(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  PCHECK(wake_.descriptor() >= 0);
  thread_ = std::thread([this] { Run(); });
}

RankGroup::~RankGroup() {
  if (!thread_.joinable()) return;
  std::call_once(end_once_, [this] {
    const absl::MutexLock lock(mutex_);
    ending_ = absl::CancelledError();
  });
  eventfd_write(wake_.descriptor(), 1);
  thread_.join();
}

void RankGroup::Attach(int rank, Socket socket) {
  const absl::MutexLock lock(mutex_);
  CHECK(links_.try_emplace(rank, Link{Connection(std::move(socket))}).second);
  eventfd_write(wake_.descriptor(), 1);
}

void RankGroup::Send(int rank, const ranks::Message& message) {
  const std::string bytes = message.SerializeAsString();
  const absl::MutexLock lock(mutex_);
  SendOn(links_.at(rank), bytes);
}

void RankGroup::SendToAll(const ranks::Message& message) {
  const std::string bytes = message.SerializeAsString();
  const absl::MutexLock lock(mutex_);
  for (auto& [rank, link] : links_) SendOn(link, bytes);
}

void RankGroup::SendOn(Link& link, const std::string& bytes) {
  if (ending_) return;
  link.connection.Send(bytes);
  if (link.connection.has_unsent()) eventfd_write(wake_.descriptor(), 1);
}

std::optional<RankGroup::Received> RankGroup::ReceiveBy(absl::Time deadline) {
  const absl::MutexLock lock(mutex_);
  mutex_.AwaitWithDeadline(absl::Condition(this, &RankGroup::HasNews), deadline);
  if (ending_ || received_.empty()) return std::nullopt;
  Received next = std::move(received_.front());
  received_.pop_front();
  return next;
}

absl::StatusOr<std::vector<std::string>> RankGroup::Exchange(std::string value) {
  ranks::Message message;
  if (rank() > 0) {
    message.mutable_shares()->add_values(std::move(value));
    Send(0, message);
    return CollectShares();
  }
  ABSL_ASSIGN_OR_RETURN(std::vector<std::string> values, CollectShares());
  values.front() = std::move(value);
  message.mutable_shares()->mutable_values()->Assign(values.begin(), values.end());
  SendToAll(message);
  return values;
}

// On rank 0, one value from each other rank. On those, all the values from rank 0.
absl::StatusOr<std::vector<std::string>> RankGroup::CollectShares() {
  const absl::Time deadline = absl::Now() + absl::FromChrono(kGroupStartTimeout);
  const int num_messages = rank() == 0 ? size() - 1 : 1;
  const int num_values = rank() == 0 ? 1 : size();
  std::vector<std::string> values(size());
  for (int index = 0; index < num_messages; ++index) {
    const std::optional<Received> received = ReceiveBy(deadline);
    if (!received) {
      const absl::MutexLock lock(mutex_);
      if (ending_) return ending_->ok() ? absl::CancelledError("rank 0 has stopped") : *ending_;
      return absl::DeadlineExceededError(absl::StrCat(
          "another rank is more than ", kGroupStartTimeout.count(), " s behind in starting"));
    }
    const ranks::Shares& shares = received->message.shares();
    if (shares.values_size() != num_values) {
      return absl::InternalError(absl::StrCat("rank ", received->rank, " spoke out of turn"));
    }
    std::ranges::copy(shares.values(), values.begin() + received->rank);
  }
  return values;
}

absl::StatusOr<int> RankGroup::Least(int value) {
  ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> texts, Exchange(absl::StrCat(value)));
  for (const std::string& text : texts) {
    int other = 0;
    if (!absl::SimpleAtoi(text, &other)) return absl::InternalError("the ranks are out of step");
    value = std::min(value, other);
  }
  return value;
}

void RankGroup::End(const absl::Status& status) {
  if (rank() == 0) return EndWith(status);
  EndWith({status.code(), absl::StrCat("rank ", rank(), ": ", status.message())});
}

void RankGroup::EndWith(const absl::Status& status) {
  std::call_once(end_once_, [&] {
    ranks::Message message;
    *message.mutable_end() = ToOutcome(status);
    {
      const absl::MutexLock lock(mutex_);
      for (auto& [rank, link] : links_) SendOn(link, message.SerializeAsString());
      ending_ = status;
    }
    if (options_.on_end) options_.on_end(status);
  });
}

void RankGroup::Run() {
  pthread_setname_np(pthread_self(), "baton-group");
  const std::chrono::nanoseconds period = options_.timeout / kBeatsPerTimeout;
  Deadline next_beat = Clock::now() + period;
  std::vector<pollfd> polled;
  std::optional<absl::Status> reason;
  while (!reason) {
    polled = {{.fd = wake_.descriptor(), .events = POLLIN}};
    {
      const absl::MutexLock lock(mutex_);
      if (ending_) return;
      for (auto& [rank, link] : links_) {
        link.connection.Flush();
        polled.push_back({.fd = link.connection.descriptor(), .events = POLLIN});
        if (link.connection.has_unsent()) polled.back().events |= POLLOUT;
      }
    }
    poll(polled.data(), polled.size(), MillisecondsUntil(next_beat));
    eventfd_t count = 0;
    if (polled.front().revents != 0) eventfd_read(wake_.descriptor(), &count);

    const absl::MutexLock lock(mutex_);
    for (auto& [rank, link] : links_) {
      if (!reason) reason = ReadLink(rank, link);
    }
    if (reason || Clock::now() < next_beat) continue;
    next_beat = Clock::now() + period;
    reason = Beat();
  }
  EndWith(*reason);
}

std::optional<absl::Status> RankGroup::ReadLink(int rank, Link& link) {
  while (true) {
    const absl::StatusOr<std::optional<std::string>> bytes =
        link.connection.Receive(kMaxMessageBytes);
    if (!bytes.ok()) return absl::UnavailableError(absl::StrCat("rank ", rank, " has died"));
    if (!bytes->has_value()) return std::nullopt;
    link.num_silent_beats = 0;
    ranks::Message message;
    if (!message.ParseFromString(**bytes)) {
      return absl::InternalError(absl::StrCat("rank ", rank, " sent a damaged message"));
    }
    if (message.has_end()) return FromOutcome(message.end());
    if (message.kind_case() == ranks::Message::KIND_NOT_SET) continue;
    received_.push_back({rank, std::move(message)});
  }
}

std::optional<absl::Status> RankGroup::Beat() {
  for (auto& [rank, link] : links_) {
    if (++link.num_silent_beats == kBeatsPerTimeout) {
      return absl::DeadlineExceededError(absl::StrCat(
          "rank ", rank, " has not answered within the ",
          std::chrono::duration<double>(options_.timeout).count(), " s of --rank-timeout"));
    }
    link.connection.Send("");
  }
  return std::nullopt;
}

}  // namespace baton
