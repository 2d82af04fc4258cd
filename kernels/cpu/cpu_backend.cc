#include "kernels/cpu/cpu_backend.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "kernels/cpu/adapt.h"
#include "kernels/cpu/attention.h"
#include "kernels/cpu/e8p_linear.h"
#include "kernels/cpu/host.h"
#include "kernels/cpu/linear.h"
#include "kernels/cpu/op_context.h"
#include "kernels/cpu/panels.h"
#include "kernels/cpu/quantized_panels.h"
#include "kernels/cpu/rowwise.h"
#include "kernels/cpu/sample.h"
#include "kernels/cpu/shared_memory_collective.h"
#include "kernels/cpu/stream.h"
#include "kernels/cpu/targets.h"
#include "kernels/cpu/thread_pool.h"
// Highway's list of targets follows ours.
#include "hwy/targets.h"

namespace baton {
namespace {

std::string_view InstructionSetName() {
  const int64_t best = hwy::SupportedAndGeneratedTargets().front();
  if (best != HWY_AVX3) return hwy::TargetName(best);
  return cpu::EnableAmx() ? "AVX-512 and AMX" : "AVX-512";
}

absl::Status CheckHeads(const OpShapes& shapes) {
  if (shapes.head_dim <= 0 || shapes.head_dim % cpu::kHeadDimMultiple != 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("the CPU back end needs a head_dim that is a multiple of ",
                     cpu::kHeadDimMultiple, ", not ", shapes.head_dim));
  }
  if (shapes.num_heads <= 0 || shapes.num_kv_heads <= 0 ||
      shapes.num_heads % shapes.num_kv_heads != 0) {
    return absl::InvalidArgumentError(absl::StrCat(shapes.num_heads,
                                                   " attention heads cannot share ",
                                                   shapes.num_kv_heads, " KV heads evenly"));
  }
  return absl::OkStatus();
}

void CopyBlocksNow(const CopyBlocksArgs& args) {
  const KvPool& pool = args.pool;
  for (const BlockCopy& copy : args.copies) {
    for (int layer = 0; layer < pool.num_layers; ++layer) {
      char* inside = static_cast<char*>(pool.data) + pool.Offset(layer, copy.block);
      char* outside = static_cast<char*>(copy.outside) + layer * pool.layer_block_bytes;
      const bool inward = args.direction == CopyDirection::kIntoPool;
      std::memcpy(inward ? inside : outside, inward ? outside : inside, pool.layer_block_bytes);
    }
  }
}

class CpuBlockCopier final : public BlockCopier {
 public:
  void AttachThread() override {}
  void Copy(const CopyBlocksArgs& args) override { CopyBlocksNow(args); }
};

// Ops run on the stream's thread, which leads the pool. The caller's thread touches what they use
// only while the stream is empty.
class CpuBackend final : public Backend {
 public:
  CpuBackend(int num_threads, cpu::Stream::Mode mode)
      : pool_(num_threads > 0 ? num_threads : cpu::CountUsableCores(cpu::AllowedCpus())),
        stream_(mode) {}

  DeviceInfo device() const override {
    const int num_threads = pool_.num_threads();
    return {.name = absl::StrCat("CPU (", InstructionSetName(), ", ", num_threads,
                                 num_threads == 1 ? " thread)" : " threads)"),
            .is_host = true};
  }

  MemoryInfo memory() const override { return cpu::ReadHostMemory(); }

  absl::Status Prepare(const OpShapes& shapes) override {
    if (!shapes.latent_attention) {
      ABSL_RETURN_IF_ERROR(CheckHeads(shapes));
      attention_.emplace(shapes, shapes.head_dim, pool_);
    }
    random_dtype_ = shapes.dtype;
    kv_dtype_ = shapes.fp8_kv_cache ? DType::kFp8 : DType::kF32;
    const cpu::OpContext context = {shapes, *this, stream_, pool_};
    mixture_ops_ = cpu::CreateMixtureOps(context);
    latent_ops_ = cpu::CreateLatentOps(context);
    quantizer_ops_ = cpu::CreateQuantizerOps(context);
    return absl::OkStatus();
  }

  DType activation_dtype() const override { return DType::kF32; }
  DType kv_dtype() const override { return kv_dtype_; }

  absl::StatusOr<Buffer> Allocate(size_t bytes) override { return cpu::MapMemory(bytes); }
  absl::StatusOr<Buffer> AllocateHost(size_t bytes) override { return cpu::MapMemory(bytes); }

  absl::StatusOr<LoadedWeight> LoadWeight(const WeightSource& source) override {
    stream_.Synchronize();
    const bool quantized = std::ranges::any_of(
        source.parts, [](const WeightPart& part) { return part.quantized != nullptr; });
    const auto pack = quantized ? cpu::PackQuantizedWeight : cpu::PackWeight;
    ABSL_ASSIGN_OR_RETURN(const std::vector<const E8pMatrix*> e8p, FindE8pParts(source));
    ABSL_ASSIGN_OR_RETURN(LoadedWeight loaded, e8p.empty() ? pack(source, random_dtype_, pool_)
                                                           : cpu::LoadE8pWeight(e8p, pool_));
    const size_t workspace_bytes =
        (e8p.empty() ? cpu::LinearWorkspaceBytes : cpu::E8pWorkspaceBytes)(loaded.weight);
    if (workspace_bytes > linear_workspace_bytes_) {
      ABSL_ASSIGN_OR_RETURN(linear_workspace_, Allocate(workspace_bytes));
      linear_workspace_bytes_ = workspace_bytes;
    }
    return loaded;
  }

  void CopyToDevice(void* device, const void* host, size_t bytes) override {
    Copy(device, host, bytes);
  }
  void CopyToHost(void* host, const void* device, size_t bytes) override {
    Copy(host, device, bytes);
  }
  void Zero(void* device, size_t bytes) override {
    if (bytes > 0) stream_.Enqueue([=] { std::memset(device, 0, bytes); });
  }

  void CopyBlocks(const CopyBlocksArgs& args) override {
    stream_.Enqueue([args, copies = std::vector(args.copies.begin(), args.copies.end())] {
      CopyBlocksNow({args.pool, args.direction, copies});
    });
  }
  std::unique_ptr<BlockCopier> CreateBlockCopier() override {
    return std::make_unique<CpuBlockCopier>();
  }
  absl::StatusOr<std::unique_ptr<Collective>> CreateCollective(
      const CollectiveOptions& options) override {
    return cpu::CreateSharedMemoryCollective(options, stream_);
  }

  std::unique_ptr<Event> CreateEvent() override { return stream_.CreateEvent(); }
  void Synchronize() override { stream_.Synchronize(); }
  std::unique_ptr<Graph> Capture(absl::FunctionRef<void()> enqueue) override {
    return stream_.Capture(enqueue);
  }

  void Embed(const EmbedArgs& args) override {
    stream_.Enqueue([this, args] { cpu::Embed(args, pool_); });
  }
  void AddNorm(const AddNormArgs& args) override {
    stream_.Enqueue([this, args] { cpu::AddNorm(args, pool_); });
  }
  void Linear(const LinearArgs& args) override {
    stream_.Enqueue([this, args] {
      auto* workspace = static_cast<float*>(linear_workspace_.get());
      if (IsE8p(args.weight)) {
        E8pLinear(args, workspace, pool_);
      } else {
        cpu::Linear(args, workspace, pool_);
      }
      if (args.softcap != 0) cpu::CapSoftly(args.out, args.softcap, pool_);
    });
  }
  void RopeStore(const RopeStoreArgs& args) override {
    stream_.Enqueue([this, args] { cpu::RopeStore(args, pool_); });
  }
  void PlanAttention(const Batch& batch) override {
    stream_.Enqueue([this, batch] { attention_.value().Plan(batch); });
  }
  void Attention(const AttentionArgs& args) override {
    stream_.Enqueue([this, args] { attention_.value().Run(args); });
  }
  void Sample(const SampleArgs& args) override {
    stream_.Enqueue([this, args] { cpu::Sample(args, pool_); });
  }
  void Adapt(const AdaptArgs& args) override {
    stream_.Enqueue([this, args] { cpu::Adapt(args, pool_); });
  }
  void Activate(const ActivateArgs& args) override {
    stream_.Enqueue([this, args] { cpu::Activate(args, pool_); });
  }

  MixtureOps* mixture_ops() override { return mixture_ops_.get(); }
  LatentOps* latent_ops() override { return latent_ops_.get(); }
  QuantizerOps* quantizer_ops() override { return quantizer_ops_.get(); }

 private:
  void Copy(void* to, const void* from, size_t bytes) {
    if (bytes > 0) stream_.Enqueue([=] { std::memcpy(to, from, bytes); });
  }

  cpu::ThreadPool pool_;
  DType random_dtype_ = DType::kBF16;
  DType kv_dtype_ = DType::kF32;
  std::optional<cpu::PagedAttention> attention_;
  // Serves the widest weight loaded so far.
  Buffer linear_workspace_;
  size_t linear_workspace_bytes_ = 0;
  std::shared_ptr<MixtureOps> mixture_ops_;
  std::shared_ptr<LatentOps> latent_ops_;
  std::shared_ptr<QuantizerOps> quantizer_ops_;
  // Last, so that it finishes its ops before what they use is destroyed.
  cpu::Stream stream_;
};

}  // namespace

std::unique_ptr<Backend> CreateCpuBackend(int num_threads) {
  return std::make_unique<CpuBackend>(num_threads, cpu::Stream::Mode::kOwnThread);
}

std::unique_ptr<Backend> CreateSynchronousCpuBackend(int num_threads) {
  return std::make_unique<CpuBackend>(num_threads, cpu::Stream::Mode::kSynchronous);
}

}  // namespace baton
