// The threads that share one op. One thread at a time may call a pool, and works alongside it.
//
// A decode step is hundreds of ops of some microseconds each, so the threads spin between ops and
// sleep only once the work has stopped. An op waits for its tasks, never for a thread: one that is
// asleep or has lost its core just has its share taken by the others.
#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"

namespace baton::cpu {

class ThreadPool {
 public:
  // `thread` is below num_threads(), and no two tasks that run at once are given the same.
  using TaskFunction = absl::FunctionRef<void(int task, int thread)>;

  // `num_threads` counts the caller.
  explicit ThreadPool(int num_threads);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  int num_threads() const { return static_cast<int>(shares_.size()); }

  // Runs tasks 0 to num_tasks - 1 and returns when all are done. Each thread starts on a run of
  // consecutive tasks, so memory laid out in task order is read as one stream a thread.
  void ParallelFor(int num_tasks, TaskFunction function);

 private:
  struct alignas(8) TaskRange {
    int32_t begin = 0;
    int32_t end = 0;
  };
  // Two cache lines, which processors fetch in pairs.
  static constexpr int kFalseSharingBytes = 128;
  // A thread's unclaimed tasks. It takes them from the front, and the others from the back.
  struct alignas(kFalseSharingBytes) Share {
    std::atomic<TaskRange> tasks;
  };

  void WorkerLoop(int thread);
  // Claims and runs tasks until none is unclaimed.
  void RunTasks(int thread);

  std::vector<Share> shares_;
  // Read only by a thread that holds an unfinished task, which keeps ParallelFor from returning.
  const TaskFunction* function_ = nullptr;
  std::atomic<bool> stopping_ = false;
  // Changes when there are new tasks.
  alignas(kFalseSharingBytes) std::atomic<int32_t> epoch_ = 0;
  alignas(kFalseSharingBytes) std::atomic<int32_t> num_unfinished_ = 0;
  std::vector<std::jthread> workers_;
};

}  // namespace baton::cpu
