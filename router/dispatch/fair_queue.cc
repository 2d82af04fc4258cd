#include "router/dispatch/fair_queue.h"

#include <algorithm>
#include <limits>

#include "absl/log/check.h"

namespace baton {

void FairQueue::Push(RequestId id, int priority, std::string_view caller) {
  const auto level = levels_.try_emplace(priority).first;
  double& clock = level->second.clock;
  // The clock falls behind while some callers use less than their share. Catching up with the head
  // of the line keeps that from becoming credit for the next one to arrive.
  const auto head = line_.lower_bound({priority, std::numeric_limits<double>::lowest(), 0});
  if (head != line_.end() && std::get<int>(head->first) == priority) {
    clock = std::max(clock, std::get<double>(head->first));
  }

  const auto position = level->second.accounts.try_emplace(std::string(caller)).first;
  Account& account = position->second;
  const Request request{.level = level, .account = position, .ticket = next_ticket_++};
  CHECK(requests_.emplace(id, request).second);
  LeaveLine(request);
  if (account.waiting.empty()) account.served = std::max(account.served, clock);
  account.waiting.emplace(request.ticket, id);
  JoinLine(request);
  ++account.num_requests;
  ++size_;
}

RequestId FairQueue::Front() const {
  CHECK(!empty());
  return resumed_.empty() ? line_.begin()->second : resumed_.begin()->second;
}

void FairQueue::Pop() { StopWaiting(requests_.at(Front())); }

void FairQueue::Charge(RequestId id, int64_t num_tokens) {
  const auto found = requests_.find(id);
  if (found == requests_.end() || num_tokens <= 0) return;
  const Request& request = found->second;
  const auto tokens = static_cast<double>(num_tokens);
  LeaveLine(request);
  request.account->second.served += tokens;
  JoinLine(request);
  // Were the clock to follow only the head of the line, an endless supply of new callers would hold
  // it still, and starve every caller that had been served once.
  Level& level = request.level->second;
  level.clock += tokens / static_cast<double>(level.accounts.size());
}

void FairQueue::Resume(RequestId id) {
  Request& request = requests_.at(id);
  if (request.state != State::kPopped) return;
  request.state = State::kResumed;
  resumed_.emplace(std::tuple(request.level->first, request.ticket), id);
  ++size_;
}

void FairQueue::Remove(RequestId id) {
  auto node = requests_.extract(id);
  if (node.empty()) return;
  Request& request = node.mapped();
  StopWaiting(request);
  if (--request.account->second.num_requests > 0) return;
  Accounts& accounts = request.level->second.accounts;
  accounts.erase(request.account);
  if (accounts.empty()) levels_.erase(request.level);
}

int FairQueue::num_callers() const {
  int count = 0;
  for (const auto& [priority, level] : levels_) count += static_cast<int>(level.accounts.size());
  return count;
}

void FairQueue::LeaveLine(const Request& request) {
  const Account& account = request.account->second;
  if (account.waiting.empty()) return;
  line_.erase({request.level->first, account.served, account.waiting.begin()->first});
}

void FairQueue::JoinLine(const Request& request) {
  const Account& account = request.account->second;
  if (account.waiting.empty()) return;
  const auto [ticket, id] = *account.waiting.begin();
  line_.emplace(Turn(request.level->first, account.served, ticket), id);
}

void FairQueue::StopWaiting(Request& request) {
  if (request.state == State::kPopped) return;
  if (request.state == State::kResumed) {
    resumed_.erase({request.level->first, request.ticket});
  } else {
    LeaveLine(request);
    request.account->second.waiting.erase(request.ticket);
    JoinLine(request);
  }
  request.state = State::kPopped;
  --size_;
}

}  // namespace baton
