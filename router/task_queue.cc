#include "router/task_queue.h"

#include <pthread.h>

#include <utility>

#include "absl/log/check.h"

namespace baton {

TaskQueue::TaskQueue(const char* name, int num_threads) {
  CHECK_GT(num_threads, 0);
  for (int i = 0; i < num_threads; ++i) {
    threads_.emplace_back([this] { Work(); });
    pthread_setname_np(threads_.back().native_handle(), name);
  }
}

TaskQueue::~TaskQueue() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  has_work_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void TaskQueue::Post(Task task) {
  {
    const std::lock_guard lock(mutex_);
    tasks_.push_back(std::move(task));
    ++backlog_;
  }
  has_work_.notify_one();
}

void TaskQueue::SetAlarm(std::chrono::steady_clock::time_point time, Task task) {
  const std::lock_guard lock(mutex_);
  alarm_ = std::move(task);
  alarm_time_ = time;
}

void TaskQueue::WaitUntilIdle() {
  std::unique_lock lock(mutex_);
  is_idle_.wait(lock, [this] { return backlog_ == 0; });
}

int TaskQueue::backlog() const {
  const std::lock_guard lock(mutex_);
  return backlog_;
}

void TaskQueue::Work() {
  std::unique_lock lock(mutex_);
  const auto is_wanted = [this] { return stopping_ || !tasks_.empty(); };
  while (true) {
    if (alarm_ == nullptr) {
      has_work_.wait(lock, is_wanted);
    } else if (!has_work_.wait_until(lock, alarm_time_, is_wanted)) {
      tasks_.push_back(std::exchange(alarm_, nullptr));
      ++backlog_;
    }
    if (tasks_.empty()) return;
    Task task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    std::move(task)();
    // What the task owns may post as it is destroyed.
    task = nullptr;
    lock.lock();
    if (--backlog_ == 0) is_idle_.notify_all();
  }
}

}  // namespace baton
