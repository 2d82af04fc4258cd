// The CPU back end dressed as a GPU, so that the engine's GPU paths run anywhere.
//
// It runs work only when somebody waits for it, which exposes host memory that is reused too soon,
// and it accounts for memory as a driver would, libraries and graphs included.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "kernels/backend.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/latent_ops.h"
#include "kernels/mixture_ops.h"

namespace baton {

inline constexpr size_t kMiB = size_t{1} << 20;

// What a test sets beforehand, and what it may read at any time.
struct FakeGpuState {
  size_t total_bytes = 1024 * kMiB;
  size_t other_process_bytes = 0;
  size_t bytes_per_graph = kMiB / 4;
  // Runs work as soon as it is enqueued, as a rank must, since other ranks wait for it.
  bool eager = false;
  // Waits for events hang until it is cleared and notified.
  std::atomic<bool> stuck = false;

  std::atomic<size_t> used_bytes = 0;
  std::atomic<size_t> peak_bytes = 0;
  std::atomic<int> graph_launches = 0;
  std::atomic<int> synchronizations = 0;
  std::atomic<int> host_calls = 0;
  std::atomic<int> borrowed_runs = 0;  // Experts ops on the weights of the CPU.
  std::atomic<int> block_copy_calls = 0;
  // Waits for an event behind which more work was already enqueued.
  std::atomic<int> overlapped_waits = 0;
};

class FakeGpu final : public Backend {
 public:
  explicit FakeGpu(FakeGpuState& state) : state_(state) {}

  DeviceInfo device() const override { return {.name = "fake GPU"}; }
  MemoryInfo memory() const override {
    return {.total_bytes = state_.total_bytes,
            .free_bytes = state_.total_bytes - state_.other_process_bytes - state_.used_bytes,
            .used_bytes = state_.used_bytes};
  }
  absl::Status Prepare(const OpShapes& shapes) override { return cpu_->Prepare(shapes); }
  DType activation_dtype() const override { return cpu_->activation_dtype(); }

  absl::StatusOr<Buffer> Allocate(size_t bytes) override {
    ABSL_ASSIGN_OR_RETURN(Buffer buffer, cpu_->Allocate(bytes));
    Take(bytes);
    auto free = [this, bytes, deleter = buffer.get_deleter()](void* data) {
      deleter(data);
      state_.used_bytes -= bytes;
    };
    return Buffer(buffer.release(), std::move(free));
  }
  absl::StatusOr<Buffer> AllocateHost(size_t bytes) override { return cpu_->AllocateHost(bytes); }
  absl::StatusOr<LoadedWeight> LoadWeight(const WeightSource& source) override {
    ABSL_ASSIGN_OR_RETURN(LoadedWeight loaded, cpu_->LoadWeight(source));
    Take(loaded.size_bytes);
    return loaded;
  }

  void CopyToDevice(void* device, const void* host, size_t bytes) override {
    Defer(&Backend::CopyToDevice, device, host, bytes);
  }
  void CopyToHost(void* host, const void* device, size_t bytes) override {
    Defer(&Backend::CopyToHost, host, device, bytes);
  }
  void Zero(void* device, size_t bytes) override { Defer(&Backend::Zero, device, bytes); }
  void CopyBlocks(const CopyBlocksArgs& args) override {
    ++state_.block_copy_calls;
    Enqueue([this, args, copies = std::vector(args.copies.begin(), args.copies.end())] {
      cpu_->CopyBlocks({args.pool, args.direction, copies});
    });
  }
  std::unique_ptr<BlockCopier> CreateBlockCopier() override { return cpu_->CreateBlockCopier(); }
  absl::StatusOr<std::unique_ptr<Collective>> CreateCollective(
      const CollectiveOptions& options) override {
    ABSL_ASSIGN_OR_RETURN(std::unique_ptr<Collective> real, cpu_->CreateCollective(options));
    return std::make_unique<FakeCollective>(*this, std::move(real));
  }
  void StartHostCall(const HostCall& call) override {
    for (const auto [to, from, bytes] : call.inputs) {
      if (bytes > 0) CopyToHost(to, from, bytes);
    }
    Enqueue([call, this] {
      cpu_->Synchronize();
      ++state_.host_calls;
      call.function(call.argument);
    });
  }
  void FinishHostCall(const HostCopy& result) override {
    CopyToDevice(result.to, result.from, result.bytes);
  }
  std::unique_ptr<Event> CreateEvent() override { return std::make_unique<FakeEvent>(*this); }
  void Synchronize() override {
    ++state_.synchronizations;
    RunUpTo(num_enqueued());
  }
  std::unique_ptr<Graph> Capture(absl::FunctionRef<void()> enqueue) override {
    Ops stream = std::exchange(pending_, {});
    capturing_ = true;
    enqueue();
    capturing_ = false;
    Take(state_.bytes_per_graph);
    return std::make_unique<FakeGraph>(*this, std::exchange(pending_, std::move(stream)));
  }

  void Embed(const EmbedArgs& args) override { Defer(&Backend::Embed, args); }
  void AddNorm(const AddNormArgs& args) override { Defer(&Backend::AddNorm, args); }
  void Linear(const LinearArgs& args) override {
    if (!std::exchange(library_loaded_, true)) Take(kLibraryBytes);
    Defer(&Backend::Linear, args);
  }
  void RopeStore(const RopeStoreArgs& args) override { Defer(&Backend::RopeStore, args); }
  void PlanAttention(const Batch& batch) override { Defer(&Backend::PlanAttention, batch); }
  void Attention(const AttentionArgs& args) override { Defer(&Backend::Attention, args); }
  void Sample(const SampleArgs& args) override { Defer(&Backend::Sample, args); }
  void Adapt(const AdaptArgs& args) override { Defer(&Backend::Adapt, args); }
  void Activate(const ActivateArgs& args) override { Defer(&Backend::Activate, args); }
  MixtureOps* mixture_ops() override { return &mixture_ops_; }
  LatentOps* latent_ops() override { return &latent_ops_; }

 private:
  using Ops = std::deque<std::function<void()>>;

  // More than the engine's reserve, so only a warm-up can account for it.
  static constexpr size_t kLibraryBytes = 300 * kMiB;

  class FakeEvent final : public Event {
   public:
    explicit FakeEvent(FakeGpu& gpu) : gpu_(gpu) {}
    void Record() override { point_ = gpu_.num_enqueued(); }
    void Wait() override {
      gpu_.state_.stuck.wait(true);
      gpu_.state_.overlapped_waits += point_ < gpu_.num_enqueued();
      gpu_.RunUpTo(point_);
    }

   private:
    FakeGpu& gpu_;
    size_t point_ = 0;
  };

  class FakeGraph final : public Graph {
   public:
    FakeGraph(FakeGpu& gpu, Ops ops) : gpu_(gpu), ops_(std::move(ops)) {}
    void Launch() override {
      ++gpu_.state_.graph_launches;
      for (const std::function<void()>& op : ops_) gpu_.Enqueue(op);
    }

   private:
    FakeGpu& gpu_;
    const Ops ops_;
  };

  class FakeCollective final : public Collective {
   public:
    FakeCollective(FakeGpu& gpu, std::unique_ptr<Collective> real)
        : gpu_(gpu), real_(std::move(real)) {}
    std::string id() const override { return real_->id(); }
    absl::Status Join(std::chrono::milliseconds timeout) override { return real_->Join(timeout); }
    void AllReduce(const Matrix& matrix) override {
      gpu_.Enqueue([this, matrix] { real_->AllReduce(matrix); });
    }
    void AllGather(const AllGatherArgs& args) override {
      gpu_.Enqueue([this, args] { real_->AllGather(args); });
    }
    void Abort() override { real_->Abort(); }
    absl::Status status() const override { return real_->status(); }

   private:
    FakeGpu& gpu_;
    const std::unique_ptr<Collective> real_;
  };

  class FakeMixtureOps final : public MixtureOps {
   public:
    explicit FakeMixtureOps(FakeGpu& gpu) : gpu_(gpu) {}
    absl::Status Reserve(const RoutingRule& rule, const ExpertWeights& experts) override {
      return real().Reserve(rule, experts);
    }
    absl::StatusOr<std::shared_ptr<void>> Borrow(const RoutingRule& rule,
                                                 const ExpertWeights& experts) override {
      ABSL_RETURN_IF_ERROR(real().Reserve(rule, experts));
      borrowed_.insert(experts.up.data);
      return std::make_shared<int>();
    }
    void Route(const RouteArgs& args) override {
      gpu_.Enqueue([this, args] { real().Route(args); });
    }
    void Experts(const ExpertsArgs& args) override {
      CHECK_GT(args.experts.count, 0);  // As on CUDA.
      gpu_.state_.borrowed_runs += borrowed_.contains(args.experts.up.data);
      gpu_.Enqueue([this, args] { real().Experts(args); });
    }

   private:
    MixtureOps& real() { return *gpu_.cpu_->mixture_ops(); }
    FakeGpu& gpu_;
    std::set<const void*> borrowed_;
  };

  class FakeLatentOps final : public LatentOps {
   public:
    explicit FakeLatentOps(FakeGpu& gpu) : gpu_(gpu) {}
    absl::Status Prepare(const LatentShape& shape) override { return real().Prepare(shape); }
    void Plan(const Batch& batch) override {
      gpu_.Enqueue([this, batch] { real().Plan(batch); });
    }
    void Attend(const LatentAttentionArgs& args) override {
      gpu_.Enqueue([this, args] { real().Attend(args); });
    }

   private:
    LatentOps& real() { return *gpu_.cpu_->latent_ops(); }
    FakeGpu& gpu_;
  };

  template <typename Op, typename... Args>
  void Defer(Op op, const Args&... args) {
    Enqueue([=, this] { (cpu_.get()->*op)(args...); });
  }

  void Enqueue(std::function<void()> op) {
    const std::scoped_lock lock(mutex_);
    if (state_.eager && !capturing_) {
      op();
      ++num_run_;
    } else {
      pending_.push_back(std::move(op));
    }
  }

  size_t num_enqueued() {
    const std::scoped_lock lock(mutex_);
    return num_run_ + pending_.size();
  }

  void RunUpTo(size_t point) {
    const std::scoped_lock lock(mutex_);
    for (; num_run_ < point; ++num_run_) {
      pending_.front()();
      pending_.pop_front();
    }
    cpu_->Synchronize();
  }

  void Take(size_t bytes) {
    state_.used_bytes += bytes;
    state_.peak_bytes = std::max(state_.peak_bytes.load(), state_.used_bytes.load());
  }

  FakeGpuState& state_;
  const std::unique_ptr<Backend> cpu_ = CreateCpuBackend(1);
  FakeMixtureOps mixture_ops_{*this};
  FakeLatentOps latent_ops_{*this};
  // Events are waited for on another thread than the one that enqueues.
  std::mutex mutex_;
  Ops pending_;
  size_t num_run_ = 0;
  bool capturing_ = false;
  bool library_loaded_ = false;
};

}  // namespace baton
