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

  std::atomic<size_t> next_piece = 0;
  const auto run_lane = [&](int lane_index) {
    Check(cudaSetDevice(device_index_), "cudaSetDevice");
    int turn = 0;
    for (size_t i = next_piece++; i < pieces.size(); i = next_piece++) {
      UploadPiece(pieces[i], lane_index, turn++ % 2);
    }
    Check(cudaStreamSynchronize(lanes_[lane_index].stream.get()), "uploading a weight");
  };
  std::vector<std::jthread> helpers;
  for (size_t lane = 1; lane < std::min(pieces.size(), lanes_.size()); ++lane) {
    helpers.emplace_back(run_lane, static_cast<int>(lane));
  }
  run_lane(0);
}

void WeightUploader::UploadPiece(const Piece& piece, int lane_index, int buffer_index) {
  cudaStream_t stream = lanes_[lane_index].stream.get();
  cudaEvent_t is_free = lanes_[lane_index].buffer_is_free[buffer_index].get();
  char* buffer = static_cast<char*>(staging_.get()) + (2 * lane_index + buffer_index) * kPieceBytes;

  Check(cudaEventSynchronize(is_free), "uploading a weight");
  Gather(piece.rows, piece.out.cols, buffer);
  if (piece.rows.dtype == piece.out.dtype) {
    Check(cudaMemcpyAsync(piece.out.data, buffer, piece.out.size_bytes(), cudaMemcpyHostToDevice,
                          stream),
          "uploading a weight");
  } else {
    LaunchConvert({.handle = stream}, piece.out, buffer, piece.rows.dtype);
  }
  Check(cudaEventRecord(is_free, stream), "cudaEventRecord");
}

}  // namespace baton::cuda
