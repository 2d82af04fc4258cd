#include "kernels/cpu/thread_pool.h"

#include <pthread.h>

#include <chrono>

#include "hwy/cache_control.h"
#include "kernels/cpu/host.h"

namespace baton::cpu {
namespace {

// Covers the usual gap between two ops. After it a waiting thread offers its core to others, in
// case there are more threads than cores.
constexpr std::chrono::microseconds kSpinTime{30};
// Covers the gap between two steps. After it a waiting thread sleeps.
constexpr std::chrono::microseconds kYieldTime{1000};

// Returns the new value.
int32_t AwaitChange(const std::atomic<int32_t>& value, int32_t old_value) {
  const auto start = std::chrono::steady_clock::now();
  while (true) {
    const int32_t current = value.load(std::memory_order_acquire);
    if (current != old_value) return current;
    const auto waited = std::chrono::steady_clock::now() - start;
    if (waited < kSpinTime) {
      hwy::Pause();
    } else if (waited < kYieldTime) {
      std::this_thread::yield();
    } else {
      value.wait(old_value);
    }
  }
}

}  // namespace

ThreadPool::ThreadPool(int num_threads) : shares_(num_threads) {
  // Weights are first touched in the order that products read them, so with its threads kept to
  // their nodes a product mostly reads local memory. Within a node, Linux may still move them.
  const std::vector<std::vector<int>> places = SpreadOverNodes(num_threads, AllowedCpus());
  for (int thread = 1; thread < num_threads; ++thread) {
    workers_.emplace_back([this, thread, places] {
      if (!places.empty()) PinThread(places[thread]);
      WorkerLoop(thread);
    });
  }
}

ThreadPool::~ThreadPool() {
  stopping_ = true;
  ++epoch_;
  epoch_.notify_all();
}

void ThreadPool::ParallelFor(int num_tasks, TaskFunction function) {
  if (num_tasks <= 1 || workers_.empty()) {
    for (int task = 0; task < num_tasks; ++task) function(task, 0);
    return;
  }
  function_ = &function;
  num_unfinished_.store(num_tasks, std::memory_order_relaxed);
  // Rounding up gives the first task to this thread, the only one sure to be awake.
  const auto share_start = [&](int64_t thread) {
    return static_cast<int32_t>((thread * num_tasks + num_threads() - 1) / num_threads());
  };
  for (int thread = 0; thread < num_threads(); ++thread) {
    shares_[thread].tasks.store({share_start(thread), share_start(thread + 1)},
                                std::memory_order_release);
  }
  ++epoch_;
  epoch_.notify_all();

  RunTasks(0);
  int32_t num_unfinished = num_unfinished_.load(std::memory_order_acquire);
  while (num_unfinished != 0) num_unfinished = AwaitChange(num_unfinished_, num_unfinished);
}

void ThreadPool::WorkerLoop(int thread) {
  pthread_setname_np(pthread_self(), "cpu-pool");
  int32_t epoch = 0;
  while (true) {
    epoch = AwaitChange(epoch_, epoch);
    if (stopping_) return;
    RunTasks(thread);
  }
}

void ThreadPool::RunTasks(int thread) {
  int num_finished = 0;
  for (int distance = 0; distance < num_threads(); ++distance) {
    const bool own = distance == 0;
    std::atomic<TaskRange>& tasks = shares_[(thread + distance) % num_threads()].tasks;
    TaskRange range = tasks.load(std::memory_order_relaxed);
    while (range.begin < range.end) {
      const TaskRange rest =
          own ? TaskRange{range.begin + 1, range.end} : TaskRange{range.begin, range.end - 1};
      if (!tasks.compare_exchange_weak(range, rest, std::memory_order_acquire)) continue;
      (*function_)(own ? range.begin : rest.end, thread);
      ++num_finished;
      range = rest;
    }
  }
  if (num_finished > 0 && num_unfinished_.fetch_sub(num_finished) == num_finished) {
    num_unfinished_.notify_one();
  }
}

}  // namespace baton::cpu
