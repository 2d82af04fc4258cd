// Checks and times the collective by itself, with a process for each rank, at one model's shapes.
//
//   collective_bench MODEL_FOLDER cpu|cuda RANKS [--deterministic]
//
// With BATON_SHARE_GPU=1 all ranks use the first GPU and talk through sockets, which proves the
// results and says nothing of speed.
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "absl/log/check.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/cuda_loader.h"
#include "kernels/float16.h"
#include "worker/model/shard.h"

namespace baton {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kOpsPerGraph = 8;
constexpr int kReplays = 5;

// How the group's id gets from rank 0 to the others.
struct Mailbox {
  char id[1024];
  std::atomic<size_t> size;
};

// Small integers, whose sums even bfloat16 holds exactly.
float Term(int rank, size_t index) { return static_cast<float>((index + 3 * rank) % 5); }

class Rank {
 public:
  Rank(const ModelSpec& spec, const Shard& shard, std::unique_ptr<Backend> backend,
       Mailbox& mailbox)
      : spec_(spec), shard_(shard), backend_(std::move(backend)) {
    CollectiveOptions options = {.rank = shard.rank, .size = shard.size};
    if (shard.rank != 0) {
      while (mailbox.size == 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
      options.id.assign(mailbox.id, mailbox.size);
    }
    collective_ = backend_->CreateCollective(options).value();
    if (shard.rank == 0) mailbox.size = collective_->id().copy(mailbox.id, sizeof(mailbox.id));
    QCHECK_OK(collective_->Join(std::chrono::seconds(20)));
  }

  void AllReduce(int rows) {
    const Matrix matrix = Allocate(backend_->activation_dtype(), rows, spec_.hidden_size);
    const auto op = [&] { collective_->AllReduce(matrix); };
    const auto term = [&](size_t i) { return Term(shard_.rank, i); };
    Verify(op, matrix, term, matrix, [&](size_t i) {
      float sum = 0;
      for (int rank = 0; rank < shard_.size; ++rank) sum += Term(rank, i);
      return sum;
    });
    backend_->Zero(matrix.data, matrix.size_bytes());  // Repeated sums would overflow.
    Time("all-reduce", matrix, op);
  }

  void AllGather(int rows) {
    const int stride = shard_.vocabulary_stride;
    const Range own = shard_.vocabulary;
    const AllGatherArgs args = {
        .out = Allocate(DType::kF32, rows, spec_.vocab_size),
        .in = {Allocate(DType::kF32, rows, stride).data, DType::kF32, rows, own.count},
        .stride = stride,
        .scratch = static_cast<float*>(Allocate(DType::kF32, rows * shard_.size, stride).data)};
    const auto op = [&] { collective_->AllGather(args); };
    const auto place = [&](size_t i) {
      const size_t row = i / own.count;
      return static_cast<float>(row * spec_.vocab_size + own.first + i % own.count);
    };
    Verify(op, args.in, place, args.out, [](size_t i) { return static_cast<float>(i); });
    Time("all-gather", args.out, op);
  }

 private:
  using Values = std::function<float(size_t index)>;

  Matrix Allocate(DType dtype, int rows, int cols) {
    Matrix matrix = {nullptr, dtype, rows, cols};
    matrix.data = buffers_.emplace_back(backend_->Allocate(matrix.size_bytes()).value()).get();
    return matrix;
  }

  // Runs `op` by itself, and then from a graph.
  void Verify(const std::function<void()>& op, const Matrix& in, const Values& given,
              const Matrix& out, const Values& expected) {
    std::vector<char> inputs(in.size_bytes());
    for (size_t i = 0; i < inputs.size() / SizeOf(in.dtype); ++i) {
      StoreElement(inputs.data(), in.dtype, i, given(i));
    }
    std::vector<char> outputs(out.size_bytes());
    for (const bool captured : {false, true}) {
      const std::unique_ptr<Graph> graph = captured ? backend_->Capture(op) : nullptr;
      backend_->Zero(out.data, out.size_bytes());
      backend_->CopyToDevice(in.data, inputs.data(), inputs.size());
      captured ? graph->Launch() : op();
      backend_->CopyToHost(outputs.data(), out.data, outputs.size());
      backend_->Synchronize();
      QCHECK_OK(collective_->status());
      for (size_t i = 0; i < outputs.size() / SizeOf(out.dtype); ++i) {
        QCHECK_EQ(LoadElement(outputs.data(), out.dtype, i), expected(i))
            << "at element " << i << " of rank " << shard_.rank;
      }
    }
  }

  void Time(std::string_view name, const Matrix& out, const std::function<void()>& op) {
    const std::unique_ptr<Graph> graph = backend_->Capture([&] {
      for (int i = 0; i < kOpsPerGraph; ++i) op();
    });
    std::vector<double> seconds(kReplays);
    for (double& replay : seconds) {
      const Clock::time_point start = Clock::now();
      graph->Launch();
      backend_->Synchronize();
      replay = std::chrono::duration<double>(Clock::now() - start).count();
    }
    QCHECK_OK(collective_->status());
    std::ranges::sort(seconds);
    if (shard_.rank != 0) return;
    absl::PrintF("%s %d x %d: correct, %.1f us\n", name, out.rows, out.cols,
                 seconds[kReplays / 2] / kOpsPerGraph * 1e6);
  }

  const ModelSpec spec_;
  const Shard shard_;
  const std::unique_ptr<Backend> backend_;
  std::unique_ptr<Collective> collective_;
  std::vector<Buffer> buffers_;
};

std::unique_ptr<Backend> OpenGpu(int rank) {
  const char* share = std::getenv("BATON_SHARE_GPU");
  if (share == nullptr || std::string_view(share) != "1") return CreateCudaBackend(rank).value();
  // NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
  setenv("NCCL_HOSTID", absl::StrCat("rank-", rank).c_str(), /*replace=*/1);
  setenv("NCCL_SOCKET_IFNAME", "lo", /*replace=*/1);
  setenv("NCCL_IB_DISABLE", "1", /*replace=*/1);
  return CreateCudaBackend(0).value();
}

// Returns this process's rank. The others end with rank 0.
int ForkRanks(int size) {
  for (int rank = 1; rank < size; ++rank) {
    const pid_t child = fork();
    QCHECK_GE(child, 0);
    if (child > 0) continue;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    return rank;
  }
  return 0;
}

void RunRank(const ModelSpec& spec, const Shard& shard, bool on_cpu, bool deterministic,
             Mailbox& mailbox) {
  std::unique_ptr<Backend> backend = on_cpu ? CreateCpuBackend(1) : OpenGpu(shard.rank);
  QCHECK_OK(backend->Prepare({DType::kBF16, 1, 1, spec.head_dim, 1, 1, deterministic}));
  if (shard.rank == 0) absl::PrintF("%d ranks on %s\n", shard.size, backend->device().name);
  Rank rank(spec, shard, std::move(backend), mailbox);
  for (const int rows : {1, 32, 256, 1024}) rank.AllReduce(rows);
  for (const int rows : {1, 32}) rank.AllGather(rows);
}

}  // namespace
}  // namespace baton

int main(int argc, char** argv) {
  const std::vector<std::string_view> words(argv + 1, argv + argc);
  const bool deterministic = words.size() == 4 && words[3] == "--deterministic";
  int size = 0;
  QCHECK((words.size() == 3 || deterministic) && (words[1] == "cpu" || words[1] == "cuda") &&
         absl::SimpleAtoi(words[2], &size))
      << "usage: collective_bench MODEL_FOLDER cpu|cuda RANKS [--deterministic]";
  const absl::StatusOr<baton::ModelSpec> spec = baton::ReadModelSpec(words[0]);
  QCHECK_OK(spec);
  QCHECK_OK(baton::PlanShard(*spec, 0, size));
  setvbuf(stdout, nullptr, _IOLBF, 0);

  void* mailbox = mmap(nullptr, sizeof(baton::Mailbox), PROT_READ | PROT_WRITE,
                       MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  QCHECK(mailbox != MAP_FAILED);
  const int rank = baton::ForkRanks(size);
  baton::RunRank(*spec, *baton::PlanShard(*spec, rank, size), words[1] == "cpu", deterministic,
                 *static_cast<baton::Mailbox*>(mailbox));
  for (int status = 0; wait(&status) > 0;) QCHECK_EQ(status, 0) << "a rank failed";
}
