// Writes lines to standard error without waiting for its reader, since the router's thread logs
// every request. While the reader keeps up, a line is written by the thread that brings it. Safe
// from any thread.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <mutex>
#include <string>

namespace baton {

class StderrWriter {
 public:
  // It lasts as long as the process.
  static StderrWriter& Get();

  // Drops the line if too much is waiting; the number of those is logged later.
  void Write(std::string line);
  void Flush(std::chrono::milliseconds patience);

 private:
  StderrWriter() = default;

  // On a thread that lives for as long as there is a backlog.
  void WriteBacklog();

  std::mutex mutex_;
  std::condition_variable caught_up_;
  // The front line may be under way.
  std::deque<std::string> backlog_;
  size_t backlog_bytes_ = 0;
  int64_t num_dropped_ = 0;
};

}  // namespace baton
