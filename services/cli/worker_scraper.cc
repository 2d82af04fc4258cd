#include "services/cli/worker_scraper.h"

#include <atomic>
#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "curl/curl.h"
#include "services/cli/endpoints.h"
#include "services/metrics/exposition.h"

namespace baton {
namespace {

// A frozen worker must not use up the 10 s that Prometheus allows a scrape.
constexpr long kTimeoutMilliseconds = 1000;

size_t Append(char* data, size_t /*one*/, size_t size, void* text) {
  static_cast<std::string*>(text)->append(data, size);
  return size;
}

std::optional<std::string> FetchMetrics(const std::string& address) {
  const std::unique_ptr<CURL, void (*)(CURL*)> curl(curl_easy_init(), curl_easy_cleanup);
  if (curl == nullptr) return std::nullopt;
  std::string text;
  curl_easy_setopt(curl.get(), CURLOPT_URL, absl::StrCat("http://", address, "/metrics").c_str());
  curl_easy_setopt(curl.get(), CURLOPT_NOPROXY, "*");
  curl_easy_setopt(curl.get(), CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl.get(), CURLOPT_FAILONERROR, 1L);
  curl_easy_setopt(curl.get(), CURLOPT_TIMEOUT_MS, kTimeoutMilliseconds);
  curl_easy_setopt(curl.get(), CURLOPT_WRITEFUNCTION, Append);
  curl_easy_setopt(curl.get(), CURLOPT_WRITEDATA, &text);
  if (curl_easy_perform(curl.get()) != CURLE_OK) return std::nullopt;
  return text;
}

}  // namespace

struct WorkerScraper::Scrape {
  std::function<void()> wake;
  // The router's metrics, and once `done` the whole page.
  std::string text;
  std::atomic<bool> done = false;
};

class WorkerScraper::Response final : public PendingResponse {
 public:
  explicit Response(std::shared_ptr<Scrape> scrape) : scrape_(std::move(scrape)) {}

  bool Poll(HttpResponse& response) override {
    if (!scrape_->done) return false;
    response = MetricsResponse(std::move(scrape_->text));
    return true;
  }

 private:
  const std::shared_ptr<Scrape> scrape_;
};

WorkerScraper::WorkerScraper() : thread_([this](const std::stop_token& stop) { Work(stop); }) {}

void WorkerScraper::Add(int index, std::string address) {
  const std::lock_guard lock(mutex_);
  addresses_[index] = std::move(address);
}

void WorkerScraper::Remove(int index) {
  const std::lock_guard lock(mutex_);
  addresses_.erase(index);
}

HttpReply WorkerScraper::Answer(const HttpRequest& request, std::string router_metrics) {
  auto scrape = std::make_shared<Scrape>();
  scrape->wake = request.wake;
  scrape->text = std::move(router_metrics);
  const std::lock_guard lock(mutex_);
  scrapes_.push_back(scrape);
  has_scrapes_.notify_one();
  return std::make_unique<Response>(std::move(scrape));
}

void WorkerScraper::Work(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (has_scrapes_.wait(lock, stop, [this] { return !scrapes_.empty(); })) {
    // One round of fetching answers every request that is waiting.
    const std::vector<std::weak_ptr<Scrape>> scrapes = std::exchange(scrapes_, {});
    const std::map<int, std::string> addresses = addresses_;
    lock.unlock();

    std::map<int, std::string> pages;
    for (const auto& [index, address] : addresses) {
      if (auto page = FetchMetrics(address)) pages[index] = *std::move(page);
    }
    for (const std::weak_ptr<Scrape>& waiting : scrapes) {
      const std::shared_ptr<Scrape> scrape = waiting.lock();
      if (scrape == nullptr) continue;
      scrape->text = MergeMetrics(scrape->text, pages);
      scrape->done = true;
      scrape->wake();
    }
    lock.lock();
  }
}

}  // namespace baton
