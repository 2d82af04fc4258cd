#include "kernels/cuda/quantized/layout.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <span>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "kernels/cuda/launchers.h"
#include "kernels/cuda/quantized/pack.h"

namespace baton::cuda {
namespace {

constexpr size_t kAlignment = 256;
// What FP8 tensor cores need of both dimensions.
constexpr int kFp8Multiple = 16;

int CountRows(const WeightSource& source) {
  int rows = 0;
  for (const WeightPart& part : source.parts) rows += part.rows;
  return rows;
}

// Ties the layout's life to that of the storage.
LoadedWeight Assemble(const WeightSource& source, DType dtype, QuantizedLayout layout,
                      Buffer storage, size_t size_bytes) {
  auto shared = std::make_shared<const QuantizedLayout>(std::move(layout));
  const Weight weight = {storage.get(), dtype, CountRows(source), source.cols, shared.get()};
  auto deleter = [shared, free = storage.get_deleter()](void* data) { free(data); };
  return {weight, Buffer(storage.release(), std::move(deleter)), size_bytes};
}

size_t TileBytes(const Segment& segment) {
  return RoundUp<size_t>(segment.num_bands() * segment.band_bytes(), kAlignment);
}

size_t ScaleBytes(const Segment& segment) {
  return segment.num_bands() * kBandRows * sizeof(float);
}

size_t SegmentBytes(const SegmentSource& source) {
  return TileBytes(source.segment) + ScaleBytes(source.segment) +
         RoundUp(source.input_columns.size_bytes(), kAlignment);
}

Segment UploadSegment(const SegmentSource& source, DType dtype, char* device,
                      WeightUploader& uploader) {
  Segment segment = source.segment;
  std::vector<float> row_scales(ScaleBytes(segment) / sizeof(float));
  uploader.Fill(device, segment.num_bands() * segment.band_bytes(), segment.band_bytes(),
                [&](size_t band, char* tiles) {
                  PackBand(source, band, dtype, tiles, &row_scales[band * kBandRows]);
                });
  segment.tiles = device;
  device += TileBytes(segment);
  uploader.Copy(device, std::as_bytes(std::span(row_scales)));
  segment.row_scales = reinterpret_cast<const float*>(device);
  if (source.input_columns.empty()) return segment;
  device += ScaleBytes(segment);
  uploader.Copy(device, std::as_bytes(source.input_columns));
  segment.input_columns = reinterpret_cast<const int32_t*>(device);
  return segment;
}

}  // namespace

bool SuitsFp8Gemm(const WeightSource& source) {
  const auto suits = [](const WeightPart& part) {
    if (part.quantized == nullptr) return false;
    const Encoding& encoding = part.quantized->encoding();
    return encoding.codebook == Codebook::kE4M3 && encoding.fp8_inputs &&
           encoding.group_size == 0 && part.quantized->input_columns().empty();
  };
  return !source.is_table && source.num_experts == 0 && std::ranges::all_of(source.parts, suits) &&
         CountRows(source) % kFp8Multiple == 0 && source.cols % kFp8Multiple == 0 &&
         source.cols <= kMaxRowWidth;
}

absl::StatusOr<LoadedWeight> LoadAsFp8(const WeightSource& source, const Allocator& allocate,
                                       WeightUploader& uploader) {
  const size_t cols = source.cols;
  std::vector<float> scales(CountRows(source));
  const size_t code_bytes = scales.size() * cols;
  const size_t size_bytes = code_bytes + std::span(scales).size_bytes();
  ABSL_ASSIGN_OR_RETURN(Buffer storage, allocate(size_bytes));
  auto* device = static_cast<char*>(storage.get());
  int first_row = 0;
  for (const WeightPart& part : source.parts) {
    const auto unpack = [&](size_t piece, char* codes) {
      const int first = piece * kBandRows;
      const int count = std::min(kBandRows, part.rows - first);
      thread_local UnpackedRows unpacked;
      part.quantized->Unpack({first, count}, {0, source.cols}, unpacked);
      std::memcpy(codes, unpacked.codes.data(), count * cols);
      for (int i = 0; i < count; ++i) {
        scales[first_row + first + i] = unpacked.row_scales[i] * unpacked.scales[i];
      }
    };
    uploader.Fill(device + first_row * cols, part.rows * cols, kBandRows * cols, unpack);
    first_row += part.rows;
  }
  uploader.Copy(device + code_bytes, std::as_bytes(std::span(scales)));
  return Assemble(source, DType::kFp8,
                  {.fp8_scales = reinterpret_cast<const float*>(device + code_bytes)},
                  std::move(storage), size_bytes);
}

absl::StatusOr<LoadedWeight> LoadAsTiles(const WeightSource& source, DType dtype,
                                         const Allocator& allocate, WeightUploader& uploader) {
  const std::vector<SegmentSource> sources = PlanSegments(source, dtype);
  size_t size_bytes = 0;
  for (const SegmentSource& next : sources) {
    if (std::cmp_greater(next.segment.band_bytes(), WeightUploader::kPieceBytes)) {
      return absl::InvalidArgumentError(absl::StrCat("a quantized weight of ", next.segment.cols,
                                                     " columns is too wide for the CUDA back end"));
    }
    size_bytes += SegmentBytes(next);
  }
  if (source.gated && CountRows(source) % kTileRows != 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("the CUDA back end needs a gated width that is a multiple of 8, not ",
                     CountRows(source) / 2));
  }
  ABSL_ASSIGN_OR_RETURN(Buffer storage, allocate(size_bytes));
  QuantizedLayout layout;
  auto* device = static_cast<char*>(storage.get());
  for (const SegmentSource& next : sources) {
    layout.segments.push_back(UploadSegment(next, dtype, device, uploader));
    device += SegmentBytes(next);
  }
  return Assemble(source, dtype, std::move(layout), std::move(storage), size_bytes);
}

}  // namespace baton::cuda
