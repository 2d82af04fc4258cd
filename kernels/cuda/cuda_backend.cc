// The CUDA back end, and the entry points of its module.
#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kernels/backend.h"
#include "kernels/cuda/attention/planner.h"
#include "kernels/cuda/gemm/linear.h"
#include "kernels/cuda/handles.h"
#include "kernels/cuda/host_caller.h"
#include "kernels/cuda/launchers.h"
#include "kernels/cuda/nccl_collective.h"
#include "kernels/cuda/op_context.h"
#include "kernels/cuda/quantized/launchers.h"
#include "kernels/cuda/quantized/layout.h"
#include "kernels/cuda/quantizer/e8p_linear.h"
#include "kernels/cuda/stream_objects.h"
#include "kernels/cuda/weight_uploader.h"
#include "kernels/cuda_loader.h"

namespace baton::cuda {
namespace {

// The context, loaded kernels and graphs take well under this; see CudaBackend::memory.
constexpr size_t kMaxRuntimeBytes = size_t{2} << 30;

absl::Status OutOfMemory(cudaError_t result, size_t bytes, std::string_view kind) {
  cudaGetLastError();  // A failed allocation does not harm the context.
  return absl::ResourceExhaustedError(absl::StrFormat("cannot allocate %.1f MiB of %s memory: %s",
                                                      bytes / 0x1p20, kind,
                                                      cudaGetErrorString(result)));
}

class CudaBackend final : public Backend {
 public:
  CudaBackend(int device_index, const cudaDeviceProp& properties)
      : device_index_(device_index), name_(properties.name) {
    // Lets a newer GPU run exactly what an Ampere would, so that one GPU can test both.
    const char* portable_flag = std::getenv("BATON_CUDA_PORTABLE");
    const bool portable = portable_flag != nullptr && std::string_view(portable_flag) == "1";
    stream_ = {.handle = owned_stream_.get(),
               .num_sms = properties.multiProcessorCount,
               .overlap_launches = properties.major >= 9 && !portable,
               .use_sm90_kernels = properties.major == 9 && !portable};
  }

  ~CudaBackend() override { Synchronize(); }

  DeviceInfo device() const override { return {.name = name_, .is_host = false}; }

  // The driver reports only the whole GPU's use. What exceeds our allocations is the runtime's own
  // and other processes'; counting it up to a bound is exact on a GPU of our own, and errs on the
  // safe side on a shared one.
  MemoryInfo memory() const override {
    SelectDevice();
    MemoryInfo info;
    Check(cudaMemGetInfo(&info.free_bytes, &info.total_bytes), "cudaMemGetInfo");
    info.used_bytes =
        std::min(info.total_bytes - info.free_bytes, allocated_bytes_ + kMaxRuntimeBytes);
    return info;
  }

  absl::Status Prepare(const OpShapes& shapes) override {
    if (shapes.dtype == DType::kF32) {
      return absl::InvalidArgumentError(
          "the CUDA back end does not compute in float32; use --dtype bfloat16 or float16");
    }
    dtype_ = shapes.dtype;
    kv_dtype_ = shapes.fp8_kv_cache ? DType::kFp8 : dtype_;
    batch_invariant_ = shapes.batch_invariant;
    if (!shapes.latent_attention) {
      ABSL_RETURN_IF_ERROR(PrepareAttention(shapes));
    }
    LoadCopyBlocksKernel();
    ABSL_ASSIGN_OR_RETURN(gemm_workspace_, Allocate(LibraryGemm::kWorkspaceBytes));
    Zero(gemm_workspace_.get(), LibraryGemm::kWorkspaceBytes);
    linear_.emplace(shapes, allocator(), gemm_workspace_.get());
    e8p_.emplace(shapes, *this, gemm_workspace_.get());
    ABSL_ASSIGN_OR_RETURN(Buffer staging, AllocateHost(WeightUploader::kStagingBytes));
    uploader_.emplace(device_index_, std::move(staging));
    ABSL_ASSIGN_OR_RETURN(Buffer mailbox, AllocateHost(sizeof(Mailbox)));
    host_caller_.emplace(std::move(mailbox));
    const OpContext context = {shapes, *this, [this]() -> const Stream& { return stream(); }};
    mixture_ops_ = CreateMixtureOps(context);
    latent_ops_ = CreateLatentOps(context);
    quantizer_ops_ = CreateQuantizerOps(context);
    return absl::OkStatus();
  }

  DType activation_dtype() const override { return dtype_; }
  DType kv_dtype() const override { return kv_dtype_; }

  absl::StatusOr<Buffer> Allocate(size_t bytes) override {
    SelectDevice();
    void* data = nullptr;
    const cudaError_t result = cudaMalloc(&data, std::max<size_t>(bytes, 1));
    if (result != cudaSuccess) return OutOfMemory(result, bytes, "GPU");
    allocated_bytes_ += bytes;
    return Buffer(data, [this, bytes](void* pointer) {
      cudaFree(pointer);
      allocated_bytes_ -= bytes;
    });
  }

  absl::StatusOr<Buffer> AllocateHost(size_t bytes) override {
    SelectDevice();
    void* data = nullptr;
    const cudaError_t result = cudaMallocHost(&data, std::max<size_t>(bytes, 1));
    if (result != cudaSuccess) return OutOfMemory(result, bytes, "pinned host");
    return Buffer(data, cudaFreeHost);
  }

  absl::StatusOr<LoadedWeight> LoadWeight(const WeightSource& source) override {
    if (source.cols % 8 != 0 || source.cols * sizeof(float) > WeightUploader::kPieceBytes) {
      return absl::InvalidArgumentError(
          absl::StrCat("the CUDA back end needs widths that are multiples of 8 and at most ",
                       WeightUploader::kPieceBytes / sizeof(float), ", not ", source.cols));
    }
    const auto is_plain = [](const WeightPart& part) { return part.quantized == nullptr; };
    if (std::ranges::all_of(source.parts, is_plain)) return LoadPlain(source);
    ABSL_ASSIGN_OR_RETURN(const std::vector<const E8pMatrix*> e8p, FindE8pParts(source));
    if (!e8p.empty()) return e8p_->Load(e8p, *uploader_);
    const bool as_fp8 = stream_.use_sm90_kernels && SuitsFp8Gemm(source);
    ABSL_ASSIGN_OR_RETURN(LoadedWeight loaded,
                          as_fp8 ? LoadAsFp8(source, allocator(), *uploader_)
                                 : LoadAsTiles(source, dtype_, allocator(), *uploader_));
    ABSL_RETURN_IF_ERROR(linear_->ReserveFor(stream_, loaded.weight));
    if (!as_fp8) stream_.carveout = kLargestCarveout;
    return loaded;
  }

  void CopyToDevice(void* device, const void* host, size_t bytes) override {
    Check(cudaMemcpyAsync(device, host, bytes, cudaMemcpyHostToDevice, stream().handle),
          "copying to the GPU");
  }

  void CopyToHost(void* host, const void* device, size_t bytes) override {
    Check(cudaMemcpyAsync(host, device, bytes, cudaMemcpyDeviceToHost, stream().handle),
          "copying from the GPU");
  }

  void Zero(void* device, size_t bytes) override {
    Check(cudaMemsetAsync(device, 0, bytes, stream().handle), "cudaMemsetAsync");
  }

  void CopyBlocks(const CopyBlocksArgs& args) override { LaunchCopyBlocks(stream(), args); }

  std::unique_ptr<BlockCopier> CreateBlockCopier() override {
    SelectDevice();
    return cuda::CreateBlockCopier(device_index_);
  }

  absl::StatusOr<std::unique_ptr<Collective>> CreateCollective(
      const CollectiveOptions& options) override {
    return CreateNcclCollective(options, *this, stream(), batch_invariant_);
  }

  void StartHostCall(const HostCall& call) override { host_caller_->Start(stream(), call); }
  void FinishHostCall(const HostCopy& result) override { host_caller_->Finish(stream(), result); }

  std::unique_ptr<Event> CreateEvent() override { return cuda::CreateEvent(stream()); }

  void Synchronize() override {
    const std::unique_ptr<Event> event = CreateEvent();
    event->Record();
    event->Wait();
  }

  std::unique_ptr<Graph> Capture(absl::FunctionRef<void()> enqueue) override {
    return host_caller_->Capture(stream(), enqueue);
  }

  void Embed(const EmbedArgs& args) override {
    LaunchEmbed(stream(), args);
    for (const Segment& segment : LayoutOf(args.table).segments) {
      LaunchAddEntries(stream(),
                       {args.out, segment, args.token_table, args.token_indices, args.first_token});
    }
    if (args.table.layout != nullptr && args.scale != 1)
      LaunchScale(stream(), args.out, args.scale);
    for (const Segment& segment : LayoutOf(args.position_table).segments) {
      LaunchAddEntries(stream(), {args.out, segment, args.positions});
    }
  }

  void AddNorm(const AddNormArgs& args) override {
    CHECK_LE(args.out.cols, kMaxRowWidth);
    LaunchAddNorm(stream(), args, linear_->PrepareInput(args.out, args.reader));
  }

  void Linear(const LinearArgs& args) override {
    if (IsE8p(args.weight)) return e8p_->Run(stream(), args);
    linear_->Run(stream(), args);
    if (args.softcap == 0) return;
    CHECK(args.out.dtype == DType::kF32);
    LaunchCapLogits(stream(), args.out, args.softcap);
  }

  void RopeStore(const RopeStoreArgs& args) override { LaunchRopeStore(stream(), args); }

  void PlanAttention(const Batch& batch) override { attention_.Plan(stream(), batch); }

  void Attention(const AttentionArgs& given) override {
    AttentionArgs args = given;
    args.batch = attention_.AsPlanned(given.batch);
    const AttentionWork& work = attention_.work();
    if (args.batch.num_decode_seqs > 0) LaunchDecodeAttention(stream(), args, work);
    if (args.batch.num_decode_seqs == args.batch.num_seqs) return;
    if (stream_.use_sm90_kernels && args.cache.head_dim == 128 && args.softcap == 0) {
      LaunchPrefillAttentionSm90(stream(), args, work);
    } else {
      LaunchPrefillAttention(stream(), args, work);
    }
  }

  void Sample(const SampleArgs& args) override { LaunchSample(stream(), args); }

  void Adapt(const AdaptArgs& args) override { LaunchAdapt(stream(), args); }

  void Activate(const ActivateArgs& args) override {
    const LinearArgs linear = {
        .out = args.out, .activation = args.activation, .gated = args.in.cols > args.out.cols};
    LaunchBiasActivation(stream(), linear, {args.in}, {});
  }

  MixtureOps* mixture_ops() override { return mixture_ops_.get(); }
  LatentOps* latent_ops() override { return latent_ops_.get(); }
  QuantizerOps* quantizer_ops() override { return quantizer_ops_.get(); }

 private:
  // The current device belongs to the thread, and any thread may be the caller.
  void SelectDevice() const { Check(cudaSetDevice(device_index_), "cudaSetDevice"); }

  const Stream& stream() const {
    SelectDevice();
    return stream_;
  }

  Allocator allocator() {
    return [this](size_t bytes) { return Allocate(bytes); };
  }

  // It stays row-major, which the skinny kernel, cuBLASLt and Embed all read.
  absl::StatusOr<LoadedWeight> LoadPlain(const WeightSource& source) {
    Matrix matrix = {.dtype = dtype_, .cols = source.cols};
    for (const WeightPart& part : source.parts) matrix.rows += part.rows;
    ABSL_ASSIGN_OR_RETURN(Buffer storage, Allocate(matrix.size_bytes()));
    matrix.data = storage.get();
    uploader_->Upload(source, matrix);
    return LoadedWeight{.weight = {matrix.data, dtype_, matrix.rows, matrix.cols},
                        .storage = std::move(storage),
                        .size_bytes = matrix.size_bytes()};
  }

  absl::Status PrepareAttention(const OpShapes& shapes) {
    if (shapes.head_dim <= 0 || shapes.head_dim > kMaxHeadDim ||
        shapes.head_dim % kHeadDimMultiple != 0) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "the CUDA back end supports head sizes that are multiples of %d up to %d, not %d; use "
          "--device cpu",
          kHeadDimMultiple, kMaxHeadDim, shapes.head_dim));
    }
    return attention_.Reserve(*this, shapes, kDecodeRows, 2 * stream_.num_sms);
  }

  int device_index_;
  std::string name_;
  std::atomic<size_t> allocated_bytes_ = 0;
  OwnedStream owned_stream_ = MakeStream();
  Stream stream_;
  DType dtype_ = DType::kBF16;
  DType kv_dtype_ = DType::kBF16;
  bool batch_invariant_ = false;
  Buffer gemm_workspace_;
  AttentionPlanner attention_;
  std::optional<LinearRunner> linear_;
  std::optional<E8pRunner> e8p_;
  std::optional<WeightUploader> uploader_;
  std::optional<HostCaller> host_caller_;
  std::shared_ptr<MixtureOps> mixture_ops_;
  std::shared_ptr<LatentOps> latent_ops_;
  std::shared_ptr<QuantizerOps> quantizer_ops_;
};

int CountDevices() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
}

absl::StatusOr<std::unique_ptr<Backend>> CreateBackend(int device_index) {
  int count = 0;
  if (const cudaError_t result = cudaGetDeviceCount(&count); result != cudaSuccess) {
    return absl::UnavailableError(absl::StrCat("no usable GPU: ", cudaGetErrorString(result)));
  }
  if (device_index < 0 || device_index >= count) {
    return absl::UnavailableError(
        absl::StrCat("there is no GPU ", device_index, ": ", count, " are visible"));
  }
  cudaDeviceProp properties = {};
  Check(cudaGetDeviceProperties(&properties, device_index), "cudaGetDeviceProperties");
  if (properties.major < 8) {
    return absl::UnavailableError(absl::StrCat(properties.name, " has compute capability ",
                                               properties.major, ".", properties.minor,
                                               "; Baton needs 8.0 (Ampere) or later"));
  }
  if (const cudaError_t result = cudaSetDevice(device_index); result != cudaSuccess) {
    return absl::UnavailableError(
        absl::StrCat("cannot use GPU ", device_index, ": ", cudaGetErrorString(result)));
  }
  return std::make_unique<CudaBackend>(device_index, properties);
}

}  // namespace
}  // namespace baton::cuda

extern "C" const baton::CudaModule kBatonCudaModule = {baton::cuda::CountDevices,
                                                       baton::cuda::CreateBackend};
