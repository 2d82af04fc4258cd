#include "services/grpc/membership.h"

#include <algorithm>
#include <utility>

#include "absl/log/log.h"
#include "absl/strings/str_join.h"

namespace baton {

Membership::Membership(Router& router, std::span<const WorkerTarget> targets,
                       MembershipOptions options)
    : router_(router), options_(std::move(options)) {
  for (const WorkerTarget& target : targets) {
    Source& source = sources_.emplace_back(Source{.target = target});
    if (!target.is_dns) source.addresses = {JoinHostPort(target.host, target.port)};
  }
  UpdateLinks();
  if (std::ranges::any_of(targets, &WorkerTarget::is_dns)) {
    thread_ = std::jthread([this](const std::stop_token& stop) { Watch(stop); });
  }
}

void Membership::Watch(const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    for (Source& source : sources_) {
      if (!source.target.is_dns) continue;
      Resolve(source, stop);
      UpdateLinks();
    }
    const auto now = std::chrono::steady_clock::now();
    std::unique_lock lock(mutex_);
    link_failed_.wait_until(lock, stop, now + options_.period, [this] { return has_failure_; });
    // However many links fail, the name server is not flooded.
    link_failed_.wait_until(lock, stop, now + options_.period_after_failure, [] { return false; });
    has_failure_ = false;
  }
}

void Membership::Resolve(Source& source, const std::stop_token& stop) const {
  const std::string& name = source.target.host;
  const absl::StatusOr<std::vector<std::string>> hosts = options_.look_up(name, stop);
  const bool is_news = std::exchange(source.last_lookup, hosts.status()) != hosts.status();
  if (!hosts.ok()) {
    LOG_IF(WARNING, is_news && !stop.stop_requested())
        << "Cannot resolve " << name << ": " << hosts.status().message();
    return;
  }
  std::set<std::string> addresses;
  for (const std::string& host : *hosts) addresses.insert(JoinHostPort(host, source.target.port));
  LOG_IF(INFO, addresses != source.addresses)
      << name << " resolves to " << absl::StrJoin(addresses, ", ");
  source.addresses = std::move(addresses);
}

void Membership::UpdateLinks() {
  std::set<std::string> listed;
  for (const Source& source : sources_) {
    const Dialer& dialer = options_.dialer;
    const WorkerLinkOptions link{
        .dialer = source.target.is_dns ? dialer.ForName(source.target.host) : dialer,
        .claims = &claims_,
        .on_failure = [this] { OnLinkFailure(); }};
    for (const std::string& address : source.addresses) {
      listed.insert(address);
      links_.try_emplace(address, router_, address, link);
    }
  }
  for (auto& [address, link] : links_) link.set_reconnects(listed.contains(address));
  std::erase_if(links_, [&](const auto& entry) {
    return !listed.contains(entry.first) && !entry.second.attached();
  });
}

void Membership::OnLinkFailure() {
  const std::lock_guard lock(mutex_);
  has_failure_ = true;
  link_failed_.notify_one();
}

}  // namespace baton
