#include "kernels/cuda/stream_objects.h"

#include "kernels/cuda/handles.h"
#include "kernels/cuda/launchers.h"

namespace baton::cuda {
namespace {

class CudaEvent final : public Event {
 public:
  explicit CudaEvent(cudaStream_t stream) : stream_(stream) {}
  void Record() override { Check(cudaEventRecord(event_.get(), stream_), "cudaEventRecord"); }
  void Wait() override { Check(cudaEventSynchronize(event_.get()), "work on the GPU"); }

 private:
  cudaStream_t stream_;
  OwnedEvent event_ = MakeEvent();
};

class CudaGraph final : public Graph {
 public:
  CudaGraph(cudaStream_t stream, cudaGraphExec_t graph) : stream_(stream), graph_(graph) {}
  void Launch() override { Check(cudaGraphLaunch(graph_.get(), stream_), "cudaGraphLaunch"); }

 private:
  cudaStream_t stream_;
  Owned<cudaGraphExec_t, cudaGraphExecDestroy> graph_;
};

class CudaBlockCopier final : public BlockCopier {
 public:
  explicit CudaBlockCopier(int device_index) : device_index_(device_index) {}

  void AttachThread() override { Check(cudaSetDevice(device_index_), "cudaSetDevice"); }

  void Copy(const CopyBlocksArgs& args) override {
    AttachThread();
    LaunchCopyBlocks({.handle = stream_.get()}, args);
    Check(cudaStreamSynchronize(stream_.get()), "copying KV blocks");
  }

 private:
  int device_index_;
  // Otherwise a copy would wait until a step's kernel had no more blocks to start.
  OwnedStream stream_ = MakeStream(kHighestPriority);
};

}  // namespace

std::unique_ptr<Event> CreateEvent(const Stream& stream) {
  return std::make_unique<CudaEvent>(stream.handle);
}

std::unique_ptr<Graph> CaptureGraph(const Stream& stream, absl::FunctionRef<void()> enqueue) {
  Check(cudaStreamBeginCapture(stream.handle, cudaStreamCaptureModeThreadLocal),
        "cudaStreamBeginCapture");
  enqueue();
  cudaGraph_t graph = nullptr;
  Check(cudaStreamEndCapture(stream.handle, &graph), "cudaStreamEndCapture");
  const Owned<cudaGraph_t, cudaGraphDestroy> owner(graph);
  cudaGraphExec_t executable = nullptr;
  Check(cudaGraphInstantiate(&executable, graph), "cudaGraphInstantiate");
  // Otherwise the first launch would take the graph's device memory, after the memory plan.
  Check(cudaGraphUpload(executable, stream.handle), "cudaGraphUpload");
  return std::make_unique<CudaGraph>(stream.handle, executable);
}

std::unique_ptr<BlockCopier> CreateBlockCopier(int device_index) {
  return std::make_unique<CudaBlockCopier>(device_index);
}

}  // namespace baton::cuda
