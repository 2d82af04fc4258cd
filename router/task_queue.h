// Runs tasks in the order they were posted, on a fixed number of threads that sleep when there are
// none. Safe from any thread.
#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/functional/any_invocable.h"

namespace baton {

class TaskQueue {
 public:
  using Task = absl::AnyInvocable<void() &&>;

  // `name` shows in top and in debuggers; at most 15 bytes.
  TaskQueue(const char* name, int num_threads);
  // Runs the remaining tasks first, and any that they post.
  ~TaskQueue();

  void Post(Task task);
  // Runs `task` once `time` has come and nothing is queued, unless another alarm replaces it or the
  // queue is destroyed first. Only from a task, and only on a queue with one thread.
  void SetAlarm(std::chrono::steady_clock::time_point time, Task task);
  // Waits until no task is queued or running. Not from a task.
  void WaitUntilIdle();
  // Tasks that are queued or running.
  int backlog() const;

 private:
  void Work();

  mutable std::mutex mutex_;
  std::condition_variable has_work_;
  std::condition_variable is_idle_;
  std::deque<Task> tasks_;
  // Empty if none is set.
  Task alarm_;
  std::chrono::steady_clock::time_point alarm_time_;
  int backlog_ = 0;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace baton
