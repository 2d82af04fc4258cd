#include "kernels/cuda/nccl_collective.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <future>
#include <mutex>
#include <stop_token>
#include <string>
#include <string_view>
#include <thread>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "kernels/cuda/nccl_kernels.h"
#include "kernels/cuda/nccl_library.h"

namespace baton::cuda {
namespace {

using Clock = std::chrono::steady_clock;
using nccl::Result;

constexpr size_t kScratchBytes = size_t{16} << 20;
// Enqueuing an op takes microseconds, and connecting takes seconds.
constexpr std::chrono::milliseconds kYieldTime{2};
constexpr std::chrono::microseconds kSleepTime{200};
constexpr std::chrono::milliseconds kWatchInterval{500};
// Ending a communicator can wait for a rank that is gone.
constexpr std::chrono::seconds kReleaseTimeout{2};

nccl::DataType TypeOf(DType dtype) {
  if (dtype == DType::kF32) return nccl::DataType::kFloat32;
  return dtype == DType::kBF16 ? nccl::DataType::kBfloat16 : nccl::DataType::kFloat16;
}

absl::Status Describe(const nccl::Library& nccl, Result result) {
  const std::string_view detail = nccl.get_last_error(nullptr);
  return absl::UnavailableError(absl::StrCat("NCCL failed: ", nccl.get_error_string(result),
                                             detail.empty() ? "" : ": ", detail));
}

// A non-blocking communicator: NCCL carries out each call on a thread of its own while we poll, so
// no call can keep a deadline or Abort waiting. Safe from any thread.
class Communicator {
 public:
  Communicator(const nccl::Library& nccl, int device_index)
      : nccl_(nccl),
        device_index_(device_index),
        watcher_([this](const std::stop_token& stop) { Watch(stop); }) {}

  ~Communicator() {
    watcher_.request_stop();
    watcher_.join();
    Release(status().ok() ? nccl_.destroy : nccl_.abort);
    if (released_.valid()) released_.wait_for(kReleaseTimeout);
  }

  // Makes one call into NCCL, and waits until that has been carried out. False after a failure.
  bool Call(absl::FunctionRef<Result(nccl::Communicator*& handle)> call,
            Clock::time_point deadline = Clock::time_point::max()) {
    Check(cudaSetDevice(device_index_), "cudaSetDevice");
    {
      const std::lock_guard lock(mutex_);
      if (!failure_.ok()) return false;
      Note(call(handle_));
    }
    return Await([] { return true; }, deadline);
  }

  // Waits until NCCL has no call in progress and `is_done`. False after a failure.
  bool Await(absl::FunctionRef<bool()> is_done, Clock::time_point deadline) {
    const Clock::time_point start = Clock::now();
    while (true) {
      {
        const std::lock_guard lock(mutex_);
        const Result state = Poll();
        if (!failure_.ok()) return false;
        if (state == Result::kSuccess && is_done()) return true;
      }
      const Clock::time_point now = Clock::now();
      if (now >= deadline) {
        Fail(
            absl::DeadlineExceededError("the ranks did not all join through NCCL in time; "
                                        "NCCL_DEBUG=INFO shows how far it got"));
      } else if (now - start < kYieldTime) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(kSleepTime);
      }
    }
  }

  void Fail(const absl::Status& status) {
    const std::lock_guard lock(mutex_);
    failure_.Update(status);
    Release(nccl_.abort);
  }

  absl::Status status() {
    const std::lock_guard lock(mutex_);
    Poll();
    return failure_;
  }

 private:
  // An op that meets a network error never ends by itself, and whoever waits for its step does not
  // poll. NCCL tells of the error only when it is asked.
  void Watch(const std::stop_token& stop) {
    std::condition_variable_any sleeper;
    std::unique_lock lock(mutex_);
    while (!sleeper.wait_for(lock, stop, kWatchInterval, [&] { return stop.stop_requested(); })) {
      Poll();
    }
  }

  // The three below need the mutex.
  Result Poll() {
    Result state = Result::kSuccess;
    if (handle_ == nullptr) return state;
    const Result result = nccl_.get_async_error(handle_, &state);
    Note(result == Result::kSuccess ? state : result);
    return state;
  }

  // After an error, only an abort makes NCCL's kernels stop waiting.
  void Note(Result result) {
    if (result == Result::kSuccess || result == Result::kInProgress) return;
    failure_.Update(Describe(nccl_, result));
    Release(nccl_.abort);
  }

  // On a thread, because either way of ending waits until the graphs that hold ops are destroyed.
  void Release(Result (*end)(nccl::Communicator*)) {
    if (handle_ == nullptr) return;
    std::packaged_task<void()> task(
        [end, handle = std::exchange(handle_, nullptr), device_index = device_index_] {
          cudaSetDevice(device_index);
          end(handle);
        });
    released_ = task.get_future();
    std::thread(std::move(task)).detach();
  }

  const nccl::Library& nccl_;
  const int device_index_;

  std::mutex mutex_;  // Guards what follows. A handle is not safe from two threads at once.
  nccl::Communicator* handle_ = nullptr;
  absl::Status failure_;
  std::future<void> released_;

  std::jthread watcher_;  // Last, since it uses the members above.
};

class NcclCollective final : public Collective {
 public:
  struct Parts {
    const nccl::Library& nccl;
    nccl::UniqueId id;
    const Stream& stream;
    int device_index = 0;
    DType dtype = DType::kBF16;
    bool batch_invariant = false;
    Buffer scratch;  // kScratchBytes
  };

  NcclCollective(const CollectiveOptions& options, Parts parts)
      : rank_(options.rank),
        size_(options.size),
        nccl_(parts.nccl),
        id_(parts.id),
        stream_(parts.stream),
        dtype_(parts.dtype),
        // NCCL's order of summation depends on where a number lies in how large a matrix. Two terms
        // have only one order.
        sums_in_order_(parts.batch_invariant && size_ > 2),
        scratch_(std::move(parts.scratch)),
        communicator_(nccl_, parts.device_index) {}

  std::string id() const override { return {id_.bytes, sizeof(id_.bytes)}; }

  absl::Status Join(std::chrono::milliseconds timeout) override {
    const Clock::time_point deadline = Clock::now() + timeout;
    nccl::Config config;
    communicator_.Call(
        [&](nccl::Communicator*& handle) {
          return nccl_.init_rank(&handle, size_, id_, rank_, &config);
        },
        deadline);
    // NCCL chooses an algorithm by size, and connects the ranks for it at its first use.
    for (size_t bytes = kScratchBytes; bytes >= 4096; bytes /= 16) {
      Sum(scratch_.get(), bytes / SizeOf(dtype_), deadline);
      const size_t count = bytes / SizeOf(dtype_) / size_;
      char* own = static_cast<char*>(scratch_.get()) + rank_ * count * SizeOf(dtype_);
      Gather(own, scratch_.get(), count, dtype_, deadline);
    }
    communicator_.Await([this] { return IsStreamEmpty(); }, deadline);
    return status();
  }

  void AllReduce(const Matrix& matrix) override {
    const size_t total = matrix.size_bytes() / SizeOf(dtype_);
    if (!sums_in_order_) return Sum(matrix.data, total, Clock::time_point::max());
    const size_t piece_size = kScratchBytes / SizeOf(dtype_) / size_ / 8 * 8;
    for (size_t first = 0; first < total; first += piece_size) {
      char* piece = static_cast<char*>(matrix.data) + first * SizeOf(dtype_);
      const size_t count = std::min(piece_size, total - first);
      if (!Gather(piece, scratch_.get(), count, dtype_, Clock::time_point::max())) return;
      LaunchSumInOrder(stream_, piece, scratch_.get(), count, size_, dtype_);
    }
  }

  void AllGather(const AllGatherArgs& args) override {
    const size_t count = static_cast<size_t>(args.in.rows) * args.stride;
    if (!Gather(args.in.data, args.scratch, count, DType::kF32, Clock::time_point::max())) return;
    LaunchPlaceSideBySide(stream_, args);
  }

  void Abort() override {
    communicator_.Fail(absl::AbortedError(absl::StrCat("rank ", rank_, " aborted the collective")));
  }

  absl::Status status() const override { return communicator_.status(); }

 private:
  void Sum(void* data, size_t count, Clock::time_point deadline) {
    communicator_.Call(
        [&](nccl::Communicator* handle) {
          return nccl_.all_reduce(data, data, count, TypeOf(dtype_), nccl::Reduction::kSum, handle,
                                  stream_.handle);
        },
        deadline);
  }

  bool Gather(const void* in, void* out, size_t count, DType dtype, Clock::time_point deadline) {
    return communicator_.Call(
        [&](nccl::Communicator* handle) {
          return nccl_.all_gather(in, out, count, TypeOf(dtype), handle, stream_.handle);
        },
        deadline);
  }

  bool IsStreamEmpty() const {
    const cudaError_t state = cudaStreamQuery(stream_.handle);
    if (state != cudaErrorNotReady) Check(state, "warming up NCCL");
    return state == cudaSuccess;
  }

  const int rank_;
  const int size_;
  const nccl::Library& nccl_;
  const nccl::UniqueId id_;
  const Stream& stream_;  // The back end's, which changes as weights load.
  const DType dtype_;
  const bool sums_in_order_;
  const Buffer scratch_;
  mutable Communicator communicator_;  // Polling it may find a failure.
};

absl::StatusOr<nccl::UniqueId> GroupId(const nccl::Library& nccl,
                                       const CollectiveOptions& options) {
  nccl::UniqueId id;
  if (options.rank == 0) {
    const Result result = nccl.get_unique_id(&id);
    if (result != Result::kSuccess) return Describe(nccl, result);
  } else if (options.id.size() == sizeof(id.bytes)) {
    std::memcpy(id.bytes, options.id.data(), sizeof(id.bytes));
  } else {
    return absl::InvalidArgumentError("this rank runs on a GPU, but rank 0 does not");
  }
  return id;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Collective>> CreateNcclCollective(const CollectiveOptions& options,
                                                                 Backend& backend,
                                                                 const Stream& stream,
                                                                 bool batch_invariant) {
  CHECK(options.rank >= 0 && options.rank < options.size && options.size <= kMaxRanks);
  ABSL_ASSIGN_OR_RETURN(const nccl::Library* nccl, nccl::OpenLibrary());
  NcclCollective::Parts parts = {.nccl = *nccl,
                                 .stream = stream,
                                 .dtype = backend.activation_dtype(),
                                 .batch_invariant = batch_invariant};
  Check(cudaGetDevice(&parts.device_index), "cudaGetDevice");
  ABSL_ASSIGN_OR_RETURN(parts.id, GroupId(*nccl, options));
  ABSL_ASSIGN_OR_RETURN(parts.scratch, backend.Allocate(kScratchBytes));
  backend.Zero(parts.scratch.get(), kScratchBytes);
  return std::make_unique<NcclCollective>(options, std::move(parts));
}

}  // namespace baton::cuda
