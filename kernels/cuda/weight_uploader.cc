#include "kernels/cuda/weight_uploader.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <thread>
#include <utility>

#include "kernels/cuda/launchers.h"

namespace baton::cuda {
namespace {

// Copies a part's rows, of `cols` elements each, to contiguous memory.
void Gather(const WeightPart& part, int cols, char* out) {
  const auto* source = static_cast<const char*>(part.data);
  const size_t size = SizeOf(part.dtype);
  if (part.col_stride == 1 && part.row_stride == cols) {
    std::memcpy(out, source, size * cols * part.rows);
  } else if (part.col_stride == 1) {
    for (int64_t row = 0; row < part.rows; ++row) {
      std::memcpy(out + row * cols * size, source + row * part.row_stride * size, cols * size);
    }
  } else {
    for (int64_t col = 0; col < cols; ++col) {
      for (int64_t row = 0; row < part.rows; ++row) {
        std::memcpy(out + (row * cols + col) * size,
                    source + (row * part.row_stride + col * part.col_stride) * size, size);
      }
    }
  }
}

void Send(void* device, const char* buffer, size_t bytes, cudaStream_t stream) {
  Check(cudaMemcpyAsync(device, buffer, bytes, cudaMemcpyHostToDevice, stream),
        "uploading a weight");
}

}  // namespace

WeightUploader::WeightUploader(int device_index, Buffer staging)
    : device_index_(device_index), staging_(std::move(staging)), lanes_(kNumLanes) {}

void WeightUploader::Upload(const WeightSource& source, const Matrix& out) {
  std::vector<Piece> pieces;
  Matrix rest = out;
  const auto take_rows = [&](int rows) {
    const Matrix taken = rest.Top(rows);
    rest.data = static_cast<char*>(rest.data) + taken.size_bytes();
    return taken;
  };
  for (const WeightPart& part : source.parts) {
    if (part.data == nullptr) {
      LaunchFillRandom({.handle = lanes_[0].stream.get()}, take_rows(part.rows), part.random_seed,
                       kRandomWeightStddev);
      continue;
    }
    const size_t size = SizeOf(part.dtype);
    const auto rows_per_piece = static_cast<int>(kPieceBytes / (source.cols * size));
    for (int first = 0; first < part.rows; first += rows_per_piece) {
      WeightPart rows = part;
      rows.data = static_cast<const char*>(part.data) + first * part.row_stride * size;
      rows.rows = std::min(rows_per_piece, part.rows - first);
      pieces.push_back({rows, take_rows(rows.rows)});
    }
  }

  RunLanes(pieces.size(), [&](size_t i, char* buffer, cudaStream_t stream) {
    const auto& [rows, to] = pieces[i];
    Gather(rows, to.cols, buffer);
    if (rows.dtype == to.dtype) {
      Send(to.data, buffer, to.size_bytes(), stream);
    } else {
      LaunchConvert({.handle = stream}, to, buffer, rows.dtype);
    }
  });
}

void WeightUploader::Fill(char* device, size_t bytes, size_t piece_bytes,
                          absl::FunctionRef<void(size_t, char*)> make) {
  RunLanes(CeilDiv(bytes, piece_bytes), [&](size_t i, char* buffer, cudaStream_t stream) {
    make(i, buffer);
    Send(device + i * piece_bytes, buffer, std::min(piece_bytes, bytes - i * piece_bytes), stream);
  });
}

void WeightUploader::Copy(char* device, std::span<const std::byte> host) {
  Fill(device, host.size(), kPieceBytes, [host](size_t i, char* buffer) {
    const std::span<const std::byte> rest = host.subspan(i * kPieceBytes);
    std::memcpy(buffer, rest.data(), std::min(kPieceBytes, rest.size()));
  });
}

void WeightUploader::RunLanes(size_t num_pieces,
                              absl::FunctionRef<void(size_t, char*, cudaStream_t)> send) {
  std::atomic<size_t> next_piece = 0;
  const auto run_lane = [&](size_t lane_index) {
    Check(cudaSetDevice(device_index_), "cudaSetDevice");
    const Lane& lane = lanes_[lane_index];
    char* buffers = static_cast<char*>(staging_.get()) + 2 * lane_index * kPieceBytes;
    for (size_t i = next_piece++, turn = 0; i < num_pieces; i = next_piece++, turn ^= 1) {
      cudaEvent_t is_free = lane.buffer_is_free[turn].get();
      Check(cudaEventSynchronize(is_free), "uploading a weight");
      send(i, buffers + turn * kPieceBytes, lane.stream.get());
      Check(cudaEventRecord(is_free, lane.stream.get()), "cudaEventRecord");
    }
    Check(cudaStreamSynchronize(lane.stream.get()), "uploading a weight");
  };
  std::vector<std::jthread> helpers;
  for (size_t lane = 1; lane < std::min(num_pieces, lanes_.size()); ++lane) {
    helpers.emplace_back(run_lane, lane);
  }
  run_lane(0);
}

}  // namespace baton::cuda
