#include "kernels/cuda/quantizer/e8p_linear.h"

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "kernels/cuda/launchers.h"
#include "kernels/cuda/quantizer/e8p_launchers.h"
#include "kernels/formats/rotation.h"

namespace baton::cuda {
namespace {

// Tokens at a time, which bounds the workspace.
constexpr int kSlabTokens = 2048;
// Above so many, cuBLASLt's speed repays writing the weight out and reading it back.
constexpr int kMaxFusedTokens = 128;
constexpr size_t kUsualPieceBytes = size_t{512} << 10;

// Writes a band as e8p_launchers.h says. Rows and columns of padding have the code 0.
void PackBand(const E8pMatrix& matrix, int band, int num_tiles, uint16_t* tiles) {
  constexpr int kTileCodes = kE8pTileCols / kE8pWidth;
  std::vector<uint16_t> codes;
  for (int row = 0; row < kE8pBandRows; ++row) {
    codes.assign(size_t{kTileCodes} * num_tiles, 0);
    if (const int index = band * kE8pBandRows + row; index < matrix.rows()) {
      matrix.ReadCodes(index, codes.data());
    }
    for (int i = 0; i < std::ssize(codes); ++i) {
      const int lane = row % 8 * 4 + i % 4;
      const int word = i % kTileCodes / 4;
      tiles[i / kTileCodes * kTileCodes * kE8pBandRows + lane * 8 + word * 2 + row / 8] = codes[i];
    }
  }
}

void UploadTiles(const E8pMatrix& matrix, const E8pTiles& tiles, char* device,
                 WeightUploader& uploader) {
  const size_t band_bytes = size_t{kE8pTileBytes} * tiles.tiles_per_band;
  const int per_piece = CeilDiv(kUsualPieceBytes, band_bytes);
  const auto pack = [&](size_t piece, char* buffer) {
    const int first = piece * per_piece;
    for (int i = 0; i < std::min(per_piece, tiles.num_bands - first); ++i) {
      PackBand(matrix, first + i, tiles.tiles_per_band,
               reinterpret_cast<uint16_t*>(buffer + i * band_bytes));
    }
  };
  uploader.Fill(device, tiles.num_bands * band_bytes, per_piece * band_bytes, pack);
}

// The small arrays of a weight, which share an allocation with its tiles.
class SmallArrays {
 public:
  // `address` must stay where it is until Upload sets it.
  template <typename T, typename Target>
  void Add(std::span<const T> values, const Target*& address) {
    setters_.emplace_back([&address, offset = bytes_.size()](const char* device) {
      address = reinterpret_cast<const Target*>(device + offset);
    });
    const std::span<const std::byte> more = std::as_bytes(values);
    bytes_.insert(bytes_.end(), more.begin(), more.end());
    bytes_.resize(RoundUp<size_t>(bytes_.size(), 16));
  }

  void AddRotation(const E8pSide& side, Turn turn, const std::vector<float>& before,
                   RotateJob& job) {
    const Rotation rotation = MakeRotation(side.size(), side.odd_mix, turn, kMaxRotationChunk);
    job = {.size = rotation.size, .chunk = rotation.chunk, .padded_size = rotation.size};
    Add<float>(before, job.before);
    Add<float>(rotation.mix, job.mix);
  }

  size_t size_bytes() const { return bytes_.size(); }

  void Upload(char* device, WeightUploader& uploader) const {
    uploader.Copy(device, bytes_);
    for (const auto& set : setters_) set(device);
  }

 private:
  std::vector<std::byte> bytes_;
  std::vector<std::function<void(const char*)>> setters_;
};

Matrix RowsOf(Matrix matrix, int first, int count) {
  matrix.data = static_cast<char*>(matrix.data) + matrix.Top(first).size_bytes();
  return matrix.Top(count);
}

}  // namespace

// The launches' arguments, but for what depends on the tokens.
struct E8pRunner::Layout {
  RotateArgs inputs;
  E8pProductArgs product;
  RotateArgs outputs;

  int padded_rows() const { return product.tiles.num_bands * kE8pBandRows; }
  int padded_cols() const { return product.tiles.tiles_per_band * kE8pTileCols; }
  size_t band_bytes() const { return size_t{kE8pTileBytes} * product.tiles.tiles_per_band; }

  E8pTiles TilesOf(int part) const {
    E8pTiles tiles = product.tiles;
    tiles.data = static_cast<const char*>(tiles.data) + product.first_bands[part] * band_bytes();
    tiles.num_bands = CeilDiv(outputs.jobs[part].size, kE8pBandRows);
    return tiles;
  }
};

absl::StatusOr<LoadedWeight> E8pRunner::Load(std::span<const E8pMatrix* const> parts,
                                             WeightUploader& uploader) {
  const int num_parts = static_cast<int>(parts.size());
  CHECK_LE(num_parts, kMaxE8pParts);
  const auto layout = std::make_shared<Layout>();
  Weight weight = {&kE8pWeightTag, shapes_.dtype, 0, parts[0]->cols(), layout.get()};
  layout->inputs.num_jobs = layout->product.num_parts = layout->outputs.num_jobs = num_parts;
  E8pTiles& tiles = layout->product.tiles;
  tiles.tiles_per_band = CeilDiv(weight.cols, kE8pTileCols);
  SmallArrays arrays;
  arrays.Add(std::span(&kE8pWords, 1), tiles.words);
  for (int i = 0; i < num_parts; ++i) {
    const E8pTensors& tensors = parts[i]->tensors();
    RotateJob& input = layout->inputs.jobs[i];
    arrays.AddRotation(tensors.inputs, Turn::kInverse, tensors.inputs.scales, input);
    input.padded_size = layout->padded_cols();
    RotateJob& output = layout->outputs.jobs[i];
    arrays.AddRotation(tensors.outputs, Turn::kForward, tensors.row_scales, output);
    arrays.Add<float>(tensors.outputs.scales, output.after);
    output.in_offset = layout->padded_rows();
    output.out_offset = weight.rows;
    layout->product.first_bands[i] = tiles.num_bands;
    tiles.num_bands += CeilDiv(parts[i]->rows(), kE8pBandRows);
    weight.rows += parts[i]->rows();
  }

  const size_t tile_bytes = tiles.num_bands * layout->band_bytes();
  const size_t size_bytes = tile_bytes + arrays.size_bytes();
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<void> memory, backend_.Allocate(size_bytes));
  auto* device = static_cast<char*>(memory.get());
  tiles.data = device;
  for (int i = 0; i < num_parts; ++i) {
    UploadTiles(*parts[i], layout->TilesOf(i),
                device + layout->product.first_bands[i] * layout->band_bytes(), uploader);
  }
  arrays.Upload(device + tile_bytes, uploader);
  ABSL_RETURN_IF_ERROR(ReserveFor(*layout));
  return LoadedWeight{weight, Buffer(device, [memory, layout](void*) {}), size_bytes};
}

absl::Status E8pRunner::ReserveFor(const Layout& layout) {
  const size_t num_tokens = std::min(shapes_.max_num_tokens, kSlabTokens);
  const size_t row_bytes = SizeOf(DType::kF16) * layout.padded_cols();
  size_t widened_bytes = 0;
  for (int i = 0; i < layout.product.num_parts && ShouldWiden(num_tokens); ++i) {
    widened_bytes = std::max(widened_bytes, row_bytes * kE8pBandRows * layout.TilesOf(i).num_bands);
    if (!library_) library_.emplace(library_workspace_, /*batch_invariant=*/false);
  }
  for (const auto& [workspace, bytes] :
       {std::pair(&rotated_, layout.product.num_parts * num_tokens * row_bytes),
        std::pair(&products_, num_tokens * layout.padded_rows() * sizeof(float)),
        std::pair(&widened_, widened_bytes)}) {
    if (bytes <= workspace->bytes) continue;
    *workspace = {};
    ABSL_ASSIGN_OR_RETURN(workspace->buffer, backend_.Allocate(bytes));
    workspace->bytes = bytes;
  }
  return absl::OkStatus();
}

bool E8pRunner::ShouldWiden(int num_tokens) const {
  return num_tokens > kMaxFusedTokens && !shapes_.batch_invariant;
}

void E8pRunner::Run(const Stream& stream, const LinearArgs& args) {
  CHECK(args.in.rows <= shapes_.max_num_tokens && args.out.dtype == shapes_.dtype);
  const bool activates = args.activation != Activation::kNone;
  const Matrix product = {activates ? args.scratch : args.out.data, shapes_.dtype, args.in.rows,
                          args.weight.rows};
  for (int first = 0; first < product.rows; first += kSlabTokens) {
    const int count = std::min(kSlabTokens, product.rows - first);
    RunSlab(stream, *static_cast<const Layout*>(args.weight.layout), RowsOf(product, first, count),
            RowsOf(args.in, first, count));
  }
  if (activates || args.bias != nullptr) LaunchBiasActivation(stream, args, {product}, {});
}

void E8pRunner::RunSlab(const Stream& stream, const Layout& layout, const Matrix& out,
                        const Matrix& in) {
  RotateArgs inputs = layout.inputs;
  inputs.in = in;
  inputs.out = {rotated_.buffer.get(), DType::kF16, in.rows, layout.padded_cols()};
  for (int i = 0; i < inputs.num_jobs; ++i) {
    inputs.jobs[i].out_offset = int64_t{i} * in.rows * layout.padded_cols();
  }
  LaunchRotate(stream, inputs);

  E8pProductArgs product = layout.product;
  product.in = inputs.out.data;
  product.out = {products_.buffer.get(), DType::kF32, in.rows, layout.padded_rows()};
  if (library_ && ShouldWiden(in.rows)) {
    for (int i = 0; i < product.num_parts; ++i) {
      const E8pTiles tiles = layout.TilesOf(i);
      const Weight wide = {widened_.buffer.get(), DType::kF16, tiles.num_bands * kE8pBandRows,
                           layout.padded_cols()};
      LaunchE8pWiden(stream, widened_.buffer.get(), tiles);
      library_->Multiply(stream, {.out = product.out,
                                  .in = RowsOf(inputs.out, i * in.rows, in.rows),
                                  .weight = wide,
                                  .first_out_col = product.first_bands[i] * kE8pBandRows});
    }
  } else {
    LaunchE8pProduct(stream, product);
  }

  RotateArgs outputs = layout.outputs;
  outputs.in = product.out;
  outputs.out = out;
  LaunchRotate(stream, outputs);
}

}  // namespace baton::cuda
