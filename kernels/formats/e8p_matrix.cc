#include "kernels/formats/e8p_matrix.h"

#include <cstring>

#include "absl/log/log.h"
#include "kernels/formats/e8p_codebook.h"
#include "kernels/formats/rotation.h"
#include "kernels/sampling_noise.h"

namespace baton {
namespace {

// The root of the mean square of all the codebook's weights.
constexpr float kCodebookStddev = 1.094F;

}  // namespace

const char kE8pWeightTag = 0;

E8pSide RandomE8pSide(int size, uint64_t seed) {
  E8pSide side = {.odd_mix = RandomOrthogonal(OddPart(size), SplitMix(seed, size))};
  for (int i = 0; i < size; ++i) side.scales.push_back(SplitMix(seed, i) % 2 == 0 ? 1 : -1);
  return side;
}

void E8pMatrix::ReadCodes(int row, uint16_t* codes) const {
  const int64_t count = cols() / kE8pWidth;
  if (tensors_.codes != nullptr) {
    const size_t bytes = count * sizeof(uint16_t);
    std::memcpy(codes, static_cast<const char*>(tensors_.codes) + row * bytes, bytes);
    return;
  }
  for (int64_t i = 0; i < count; ++i) codes[i] = SplitMix(tensors_.random_seed, row * count + i);
}

void E8pMatrix::Unpack(Range /*rows*/, Range /*cols*/, UnpackedRows& /*out*/) const {
  LOG(FATAL) << "E8P has no codes of single weights";
}

absl::StatusOr<std::vector<const E8pMatrix*>> FindE8pParts(const WeightSource& source) {
  std::vector<const E8pMatrix*> parts;
  for (const WeightPart& part : source.parts) {
    if (part.quantized == nullptr || part.quantized->encoding() != kE8pEncoding) continue;
    if (source.num_experts > 0 || source.is_table) {
      return absl::UnimplementedError("E8P is not supported for experts or embeddings");
    }
    if (part.rows % kE8pWidth != 0) {
      return absl::UnimplementedError("E8P needs a multiple of 8 outputs");
    }
    parts.push_back(dynamic_cast<const E8pMatrix*>(part.quantized.get()));
    if (parts.back() == nullptr) {
      return absl::UnimplementedError(
          "E8P's rotations mix all of a matrix's rows and columns, so it can neither be divided by "
          "--tensor-parallel-size nor serve a model whose rows must be reordered");
    }
  }
  if (!parts.empty() && parts.size() < source.parts.size()) {
    return absl::UnimplementedError("projections that read one input must all be E8P, or none");
  }
  return parts;
}

std::shared_ptr<const QuantizedMatrix> RandomE8pMatrix(int rows, int cols, uint64_t seed) {
  return std::make_shared<E8pMatrix>(
      E8pTensors{.random_seed = SplitMix(seed, 0),
                 .row_scales = std::vector(rows, kRandomWeightStddev / kCodebookStddev),
                 .inputs = RandomE8pSide(cols, SplitMix(seed, 1)),
                 .outputs = RandomE8pSide(rows, SplitMix(seed, 2))});
}

}  // namespace baton
