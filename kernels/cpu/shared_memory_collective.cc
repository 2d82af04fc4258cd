#include "kernels/cpu/shared_memory_collective.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <climits>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <random>
#include <sstream>
#include <string>
#include <thread>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "hwy/cache_control.h"

namespace baton::cpu {
namespace {

using Clock = std::chrono::steady_clock;

// Ranks that have cores of their own arrive within this of each other. After it a waiting rank
// offers its core, which the late one may need; and after that it sleeps.
constexpr std::chrono::microseconds kSpinTime{20};
constexpr std::chrono::microseconds kYieldTime{200};

// A matrix passes in pieces of this many floats, which stay in the cache.
constexpr size_t kPieceSize = size_t{1} << 16;

enum class Fault : int16_t { kNone, kAborted, kAbsent, kLate };

struct alignas(4) Failure {
  Fault fault = Fault::kNone;
  int16_t rank = 0;
};

// The start of the shared memory, whose zeros are its first state. Two banks follow, each with a
// piece for every rank.
struct Control {
  struct alignas(64) Progress {
    std::atomic<uint64_t> barriers;  // That the rank has reached.
  };
  Progress ranks[kMaxRanks];
  std::atomic<uint32_t> doorbell;  // The futex that sleepers wait on.
  std::atomic<int32_t> num_sleepers;
  std::atomic<Failure> failure;
};
static_assert(std::atomic<Failure>::is_always_lock_free);

size_t SharedBytes(int size) { return sizeof(Control) + 2 * kPieceSize * sizeof(float) * size; }

// Changes at every boot, and is the same in every container of a host.
std::string HostId() {
  std::string id = "unknown";
  std::ifstream("/proc/sys/kernel/random/boot_id") >> id;
  return id;
}

// Where rank 0 keeps the memory. A group's id is these fields, with spaces between.
struct Location {
  std::string host;
  int pid = 0;
  int fd = -1;
  uint64_t nonce = 0;  // Tells the file from a later one with the same numbers.

  std::string FileName() const { return absl::StrCat("baton-collective-", nonce); }
};

absl::StatusOr<int> OpenRankZerosFile(const std::string& id, size_t bytes) {
  Location location;
  if (!(std::istringstream(id) >> location.host >> location.pid >> location.fd >> location.nonce)) {
    return absl::InvalidArgumentError("this rank runs on the CPU, but rank 0 does not");
  }
  if (location.host != HostId()) {
    return absl::FailedPreconditionError(
        "ranks on the CPU share memory, so they must all be on rank 0's host; only GPUs span "
        "hosts");
  }
  const std::string path = absl::StrCat("/proc/", location.pid, "/fd/", location.fd);
  std::error_code error;
  const std::string target = std::filesystem::read_symlink(path, error);
  const bool is_ours = target.starts_with(absl::StrCat("/memfd:", location.FileName(), " "));
  const int fd = is_ours ? open(path.c_str(), O_RDWR | O_CLOEXEC) : -1;
  if (fd < 0) {
    return absl::UnavailableError(
        absl::StrCat("cannot open rank 0's memory at ", path,
                     ": it has ended, or runs as another user or in another PID namespace"));
  }
  struct stat file = {};
  if (fstat(fd, &file) == 0 && static_cast<size_t>(file.st_size) == bytes) return fd;
  close(fd);
  return absl::InvalidArgumentError("rank 0 has another number of ranks in its group");
}

class SharedMemoryCollective final : public Collective {
 public:
  SharedMemoryCollective(const CollectiveOptions& options, Stream& stream)
      : rank_(options.rank),
        size_(options.size),
        op_timeout_(options.op_timeout),
        stream_(stream),
        id_(options.id) {}

  ~SharedMemoryCollective() override {
    if (control_ != nullptr) munmap(control_, SharedBytes(size_));
    if (fd_ >= 0) close(fd_);
  }

  absl::Status Map() {
    const size_t bytes = SharedBytes(size_);
    if (rank_ == 0) {
      ABSL_RETURN_IF_ERROR(CreateFile(bytes));
    } else {
      ABSL_ASSIGN_OR_RETURN(fd_, OpenRankZerosFile(id_, bytes));
    }
    void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd_, 0);
    if (memory == MAP_FAILED) return absl::ErrnoToStatus(errno, "cannot map the ranks' memory");
    control_ = static_cast<Control*>(memory);
    return absl::OkStatus();
  }

  std::string id() const override { return id_; }

  absl::Status Join(std::chrono::milliseconds timeout) override {
    return Barrier(timeout, Fault::kAbsent) ? absl::OkStatus() : status();
  }

  void AllReduce(const Matrix& matrix) override {
    stream_.Enqueue([this, matrix] { Sum(matrix); });
  }

  void AllGather(const AllGatherArgs& args) override {
    stream_.Enqueue([this, args] { Gather(args); });
  }

  void Abort() override { Fail(Fault::kAborted, rank_); }

  absl::Status status() const override {
    const auto [fault, rank] = control_->failure.load();
    switch (fault) {
      case Fault::kNone:
        break;
      case Fault::kAborted:
        return absl::AbortedError(absl::StrCat("rank ", rank, " aborted the collective"));
      case Fault::kAbsent:
        return absl::DeadlineExceededError(absl::StrCat("rank ", rank, " did not join in time"));
      case Fault::kLate:
        return absl::DeadlineExceededError(absl::StrFormat(
            "rank %d kept the others waiting for %g s", rank, op_timeout_.count() / 1e3));
    }
    return absl::OkStatus();
  }

 private:
  absl::Status CreateFile(size_t bytes) {
    std::random_device random;
    Location location = {.host = HostId(),
                         .pid = getpid(),
                         .nonce = std::uniform_int_distribution<uint64_t>()(random)};
    location.fd = fd_ = memfd_create(location.FileName().c_str(), MFD_CLOEXEC);
    if (fd_ < 0 || ftruncate(fd_, static_cast<off_t>(bytes)) != 0) {
      return absl::ErrnoToStatus(errno, "cannot make the ranks' memory");
    }
    id_ = absl::StrCat(location.host, " ", location.pid, " ", location.fd, " ", location.nonce);
    return absl::OkStatus();
  }

  // Every rank adds the terms in the order of the ranks, so all get the same bits.
  void Sum(const Matrix& matrix) {
    const size_t total = matrix.size_bytes() / sizeof(float);
    for (size_t first = 0; first < total; first += kPieceSize) {
      float* sum = static_cast<float*>(matrix.data) + first;
      const size_t count = std::min(kPieceSize, total - first);
      const float* pieces = Exchange(sum, count);
      if (pieces == nullptr) return;
      if (rank_ != 0) std::copy_n(pieces, count, sum);
      for (int rank = 1; rank < size_; ++rank) {
        const float* term = pieces + rank * kPieceSize;
        for (size_t i = 0; i < count; ++i) sum[i] += term[i];
      }
    }
  }

  void Gather(const AllGatherArgs& args) {
    const size_t rows = args.in.rows;
    for (size_t first = 0; first < rows * args.stride; first += kPieceSize) {
      const size_t count = std::min(kPieceSize, rows * args.stride - first);
      const float* pieces = Exchange(static_cast<const float*>(args.in.data) + first, count);
      if (pieces == nullptr) return;
      for (int rank = 0; rank < size_; ++rank) {
        float* out = static_cast<float*>(args.out.data) + rank * args.stride;
        const size_t cols = std::min(args.stride, args.out.cols - rank * args.stride);
        const size_t end = std::min(first + count, rows * cols);
        for (size_t i = first; i < end;) {
          const size_t run = std::min(cols - i % cols, end - i);
          std::copy_n(pieces + rank * kPieceSize + (i - first), run,
                      out + i / cols * args.out.cols + i % cols);
          i += run;
        }
      }
    }
  }

  // Returns every rank's piece, kPieceSize apart, or null after a failure. One barrier is enough
  // because the banks alternate: a rank that has passed the next one knows that all have read this.
  const float* Exchange(const float* piece, size_t count) {
    if (has_failed()) return nullptr;
    float* bank = reinterpret_cast<float*>(control_ + 1) + num_barriers_ % 2 * size_ * kPieceSize;
    std::copy_n(piece, count, bank + rank_ * kPieceSize);
    return Barrier(op_timeout_, Fault::kLate) ? bank : nullptr;
  }

  // False after a failure. A rank that takes longer than `timeout` has the `fault`.
  bool Barrier(std::chrono::milliseconds timeout, Fault fault) {
    control_->ranks[rank_].barriers = ++num_barriers_;
    if (FindLateRank() == size_ && control_->num_sleepers > 0) RingDoorbell();
    const Clock::time_point start = Clock::now();
    while (!has_failed()) {
      const int late_rank = FindLateRank();
      if (late_rank == size_) return true;
      const Clock::duration waited = Clock::now() - start;
      if (waited < kSpinTime) {
        hwy::Pause();
      } else if (waited < kYieldTime) {
        std::this_thread::yield();
      } else if (waited < timeout) {
        Sleep(timeout - waited);
      } else {
        Fail(fault, late_rank);
      }
    }
    return false;
  }

  // size_ if there is none.
  int FindLateRank() const {
    int rank = 0;
    while (rank < size_ && control_->ranks[rank].barriers >= num_barriers_) ++rank;
    return rank;
  }

  // The last rank to arrive sees this one counted as a sleeper, or else this one sees it arrived.
  // std::atomic's own wait has no deadline, and is private to a process.
  void Sleep(std::chrono::nanoseconds limit) {
    ++control_->num_sleepers;
    const uint32_t rings = control_->doorbell;
    if (FindLateRank() < size_ && !has_failed()) {
      const timespec time = {limit.count() / std::nano::den, limit.count() % std::nano::den};
      syscall(SYS_futex, &control_->doorbell, FUTEX_WAIT, rings, &time);
    }
    --control_->num_sleepers;
  }

  void RingDoorbell() {
    ++control_->doorbell;
    syscall(SYS_futex, &control_->doorbell, FUTEX_WAKE, INT_MAX);
  }

  void Fail(Fault fault, int rank) {
    Failure none;
    control_->failure.compare_exchange_strong(none, {fault, static_cast<int16_t>(rank)});
    RingDoorbell();
  }

  bool has_failed() const { return control_->failure.load().fault != Fault::kNone; }

  const int rank_;
  const int size_;
  const std::chrono::milliseconds op_timeout_;
  Stream& stream_;
  std::string id_;
  int fd_ = -1;
  Control* control_ = nullptr;
  uint64_t num_barriers_ = 0;  // The stream's, once Join has returned.
};

}  // namespace

absl::StatusOr<std::unique_ptr<Collective>> CreateSharedMemoryCollective(
    const CollectiveOptions& options, Stream& stream) {
  CHECK(options.rank >= 0 && options.rank < options.size && options.size <= kMaxRanks);
  auto collective = std::make_unique<SharedMemoryCollective>(options, stream);
  ABSL_RETURN_IF_ERROR(collective->Map());
  return collective;
}

}  // namespace baton::cpu
