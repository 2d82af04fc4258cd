// Moves weights from a mapped file to the GPU at the speed of the bus.
//
// One thread cannot page a file in that fast, and a copy from pageable memory is staged by one
// thread. So several threads each gather pieces into small pinned buffers of their own.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "kernels/backend.h"
#include "kernels/cuda/handles.h"

namespace baton::cuda {

// For one thread at a time.
class WeightUploader {
 public:
  static constexpr int kNumLanes = 8;
  static constexpr size_t kPieceBytes = size_t{4} << 20;
  static constexpr size_t kStagingBytes = 2 * kPieceBytes * kNumLanes;

  // `staging` is kStagingBytes of pinned memory.
  WeightUploader(int device_index, Buffer staging);

  // Fills `out`, which has as many rows as the parts together, and waits until it is done.
  void Upload(const WeightSource& source, const Matrix& out);

  // Fills `bytes` of device memory, and waits. make(i, buffer), called from several threads, writes
  // the i-th piece. Pieces have `piece_bytes`, at most kPieceBytes; the last may be shorter.
  void Fill(char* device, size_t bytes, size_t piece_bytes,
            absl::FunctionRef<void(size_t, char*)> make);

  void Copy(char* device, std::span<const std::byte> host);

 private:
  // One thread's stream and two buffers: it gathers into one while the other is on the bus.
  struct Lane {
    OwnedStream stream = MakeStream();
    OwnedEvent buffer_is_free[2] = {MakeEvent(), MakeEvent()};
  };

  // Rows of one part that fit in a buffer, and where they go.
  struct Piece {
    WeightPart rows;
    Matrix out;
  };

  // Calls send(i, buffer, stream) for each piece, and waits for what that enqueued.
  void RunLanes(size_t num_pieces, absl::FunctionRef<void(size_t, char*, cudaStream_t)> send);

  int device_index_;
  Buffer staging_;
  std::vector<Lane> lanes_;
};

}  // namespace baton::cuda
