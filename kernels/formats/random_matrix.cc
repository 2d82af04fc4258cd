#include "kernels/formats/random_matrix.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numbers>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "kernels/backend.h"
#include "kernels/float16.h"
#include "kernels/formats/decode.h"
#include "kernels/formats/e8p_matrix.h"
#include "kernels/formats/small_float.h"
#include "kernels/sampling_noise.h"

namespace baton {
namespace {

constexpr uint64_t kEachByte = 0x0101010101010101;

// The values that a term can take; a random byte picks one.
using Choices = std::array<float, 256>;

template <typename Function>
Choices Tabulate(Function value_of_byte) {
  Choices choices;
  for (int byte = 0; byte < 256; ++byte) choices[byte] = static_cast<float>(value_of_byte(byte));
  return choices;
}

// Evenly from 0.5 to 1.5.
double Spread(int byte) { return 0.5 + (byte + 0.5) / 256; }

double Mean(const Choices& choices) { return std::reduce(choices.begin(), choices.end()) / 256; }

double MeanSquare(const Choices& choices) {
  return std::inner_product(choices.begin(), choices.end(), choices.begin(), 0.0) / 256;
}

float RoundTo(ScaleType type, double value) {
  const auto single = static_cast<float>(value);
  switch (type) {
    case ScaleType::kF16:
    case ScaleType::kNested:
      return F16ToFloat(FloatToF16(single));
    case ScaleType::kBF16:
      return Bf16ToFloat(FloatToBf16(single));
    case ScaleType::kE4M3:
      return E4M3ToFloat(FloatToE4M3(single));
    case ScaleType::kE8M0:
      return E8M0ToFloat(FloatToE8M0(single * std::numbers::sqrt2_v<float>));
    case ScaleType::kF32:
      break;
  }
  return single;
}

// Turns eight random bytes into codes.
uint64_t ToCodes(const Encoding& encoding, uint64_t bytes) {
  if (encoding.codebook != Codebook::kE4M3) return bytes & (kEachByte * ((1 << encoding.bits) - 1));
  const uint64_t is_nan = (((bytes & (kEachByte * 0x7F)) + kEachByte) >> 7) & kEachByte;
  return bytes - is_nan;
}

// The choices for each term of encoding.h's formula.
struct Terms {
  Choices scales = {};
  Choices offsets = {};
  Choices block_scales = {};
  Choices block_mins = {};
  Choices row_scales = Tabulate([](int) { return 1; });
};

Terms NestedTerms(const Encoding& encoding, const Choices& levels) {
  Terms terms;
  const bool has_min = encoding.offset == Offset::kMin;
  const int count = encoding.bits == 2 ? 16 : (encoding.bits == 6 ? 256 : 64);
  const int lowest = has_min || encoding.bits == 2 ? 0 : -count / 2;
  terms.scales =
      Tabulate([&](int byte) { return lowest + byte % std::min(count, has_min ? 64 : 256); });
  double variance = MeanSquare(terms.scales) * MeanSquare(levels);
  // A block min that is this many block scales cancels the codes' mean.
  const double center = has_min ? Mean(levels) : 0;
  if (has_min) {
    terms.offsets = terms.scales;
    variance += center * center * (MeanSquare(terms.scales) - 2 * std::pow(Mean(terms.scales), 2));
  }
  const double unit = kRandomWeightStddev / std::sqrt(variance * MeanSquare(Tabulate(Spread)));
  terms.block_scales =
      Tabulate([&](int byte) { return RoundTo(ScaleType::kF16, unit * Spread(byte)); });
  terms.block_mins =
      Tabulate([&](int byte) { return RoundTo(ScaleType::kF16, center * unit * Spread(byte)); });
  return terms;
}

Terms ChooseTerms(const Encoding& encoding) {
  const Choices levels =
      Tabulate([&](int byte) { return Level(encoding, ToCodes(encoding, byte)); });
  const ScaleType type = encoding.scale_type;
  if (type == ScaleType::kNested) return NestedTerms(encoding, levels);

  const Choices spread = Tabulate(Spread);
  const double center = encoding.offset == Offset::kNone ? 0 : Mean(levels);
  double variance = MeanSquare(levels) - center * center;
  if (encoding.offset == Offset::kZeroPoint) variance *= 2;
  variance *= MeanSquare(spread);
  if (encoding.offset == Offset::kMin) variance += 2 * center * center * (MeanSquare(spread) - 1);
  double unit = kRandomWeightStddev / std::sqrt(variance);

  Terms terms;
  if (type == ScaleType::kE4M3) {
    // As in NVFP4, such scales lie near the top of their range, under one for the whole matrix.
    terms.row_scales = Tabulate([&](int byte) { return unit / 256 * (0.9 + 0.2 * byte / 255); });
    unit = 256;
  }
  // Signs cancel the mean of a codebook that has one more level below zero than above.
  const bool has_sign =
      encoding.offset == Offset::kNone && (type == ScaleType::kF16 || type == ScaleType::kBF16);
  terms.scales = Tabulate([&](int byte) {
    return RoundTo(type, (has_sign && byte % 2 == 1 ? -unit : unit) * Spread(byte));
  });
  terms.offsets = encoding.offset == Offset::kZeroPoint ? levels : Tabulate([&](int byte) {
    return RoundTo(type, center * unit * Spread(byte));
  });
  return terms;
}

std::vector<int32_t> ShuffledColumns(int cols) {
  std::vector<int32_t> columns(cols);
  std::iota(columns.begin(), columns.end(), 0);
  for (int i = cols - 1; i > 0; --i) std::swap(columns[i], columns[SplitMix(cols, i) % (i + 1)]);
  return columns;
}

class RandomMatrix final : public QuantizedMatrix {
 public:
  RandomMatrix(const Encoding& encoding, int rows, int cols, uint64_t seed, bool act_order)
      : QuantizedMatrix(encoding, rows, cols),
        key_(SplitMix(seed, 0)),
        terms_(ChooseTerms(encoding)),
        input_columns_(act_order ? ShuffledColumns(cols) : std::vector<int32_t>()) {}

  std::span<const int32_t> input_columns() const override { return input_columns_; }

  void Unpack(Range rows, Range cols, UnpackedRows& out) const override {
    out.Resize(encoding(), rows.count, cols.count);
    for (int64_t i = 0; i < rows.count; ++i) {
      const uint64_t row_key = SplitMix(key_, rows.first + i);
      FillCodes(SplitMix(row_key, 0), cols, &out.codes[i * cols.count]);
      out.row_scales[i] = terms_.row_scales[SplitMix(row_key, 1) % 256];

      const uint64_t group_key = SplitMix(row_key, 2);
      const int first_group = encoding().GroupOf(cols.first);
      for (int group = 0; group < out.groups; ++group) {
        const uint64_t bytes = SplitMix(group_key, first_group + group);
        out.scales[i * out.groups + group] = terms_.scales[bytes % 256];
        if (!out.offsets.empty()) out.offsets[i * out.groups + group] = terms_.offsets[bytes >> 56];
      }
      const uint64_t block_key = SplitMix(row_key, 3);
      for (int block = 0; block < out.blocks; ++block) {
        const size_t byte = SplitMix(block_key, cols.first / kNestedBlockSize + block) % 256;
        const int64_t index = i * out.blocks + block;
        out.block_scales[index] = terms_.block_scales[byte];
        if (!out.block_mins.empty()) out.block_mins[index] = terms_.block_mins[byte];
      }
    }
  }

 private:
  void FillCodes(uint64_t key, Range cols, uint8_t* codes) const {
    const Encoding local = encoding();  // The stores below could alias a member.
    for (int i = 0; i < cols.count; i += 8) {
      const uint64_t eight = ToCodes(local, SplitMix(key, (cols.first + i) >> 3));
      std::memcpy(codes + i, &eight, sizeof(eight));
    }
  }

  const uint64_t key_;
  const Terms terms_;
  const std::vector<int32_t> input_columns_;
};

}  // namespace

std::shared_ptr<const QuantizedMatrix> RandomQuantizedMatrix(const Encoding& encoding, int rows,
                                                             int cols, uint64_t seed,
                                                             bool act_order) {
  if (encoding == kE8pEncoding) return RandomE8pMatrix(rows, cols, seed);
  return std::make_shared<RandomMatrix>(encoding, rows, cols, seed, act_order);
}

}  // namespace baton
