// The /metrics of `baton serve`, which has its workers' metrics too, since their ports are private.
// They are fetched when asked for, on a thread of this class. Safe from any thread.
#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <stop_token>
#include <string>
#include <thread>
#include <vector>

#include "services/http/server.h"

namespace baton {

class WorkerScraper {
 public:
  WorkerScraper();

  // `address` is the HOST:PORT of the worker's HTTP server.
  void Add(int index, std::string address);
  void Remove(int index);

  // Answers with `router_metrics` and the metrics of every worker that responds in time.
  HttpReply Answer(const HttpRequest& request, std::string router_metrics);

 private:
  struct Scrape;
  class Response;

  void Work(const std::stop_token& stop);

  std::mutex mutex_;
  std::condition_variable_any has_scrapes_;
  std::map<int, std::string> addresses_;
  std::vector<std::weak_ptr<Scrape>> scrapes_;
  std::jthread thread_;
};

}  // namespace baton
