// ggml's quantized blocks: a struct for each, laid out as in the file, that knows its encoding and
// unpacks itself into the terms of encoding.h. Only for ggml.cc. Pure.
//
// Every layout spreads bit fields of 16 consecutive bytes over 16 consecutive values, so the codes
// are unpacked 16 at a time, with the vectors that every CPU has.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>

#include "kernels/formats/encoding.h"
#include "kernels/formats/small_float.h"

namespace baton::ggml {

static_assert(std::endian::native == std::endian::little);

// Where one block's terms go. Those that its encoding lacks are null.
struct Terms {
  uint8_t* codes;
  float* scales;
  float* mins;
  float* block_scale;
  float* block_min;
};

using Bytes = uint8_t __attribute__((vector_size(16)));

inline Bytes Load(const uint8_t* source) {
  Bytes bytes;
  std::memcpy(&bytes, source, sizeof(bytes));
  return bytes;
}

inline void Store(Bytes bytes, uint8_t* destination) {
  std::memcpy(destination, &bytes, sizeof(bytes));
}

// Field `index` of each of 16 bytes, counting fields of kBits from the low end.
template <int kBits>
Bytes Fields(const uint8_t* source, int index) {
  constexpr uint8_t kMask = (1 << kBits) - 1;
  return (Load(source) >> (kBits * index)) & kMask;
}

// Byte i is 16 if bit i of the two bytes is set.
inline Bytes FifthBits(const uint8_t* bits) {
  using Halves = uint64_t __attribute__((vector_size(16)));
  constexpr uint64_t kEveryByte = 0x0101010101010101;
  constexpr uint64_t kOwnBit = 0x8040201008040201;
  const Halves spread = Halves{bits[0] * kEveryByte, bits[1] * kEveryByte} & kOwnBit;
  return std::bit_cast<Bytes>(std::bit_cast<Bytes>(spread) != 0) & 16;
}

// 32 codes from 16 bytes: first the low nibbles, then the high ones.
inline void UnpackNibbles(const uint8_t* nibbles, uint8_t* codes) {
  Store(Fields<4>(nibbles, 0), codes);
  Store(Fields<4>(nibbles, 1), codes + 16);
}

inline void UnpackFiveBits(const uint8_t* nibbles, const uint8_t* fifth_bits, uint8_t* codes) {
  Store(Fields<4>(nibbles, 0) | FifthBits(fifth_bits), codes);
  Store(Fields<4>(nibbles, 1) | FifthBits(fifth_bits + 2), codes + 16);
}

// Of 256 values in 64 bytes, the 16 from `first`. Each half of the values has 32 bytes, and takes
// one field of all those before the next.
inline Bytes TwoBitFields(const uint8_t* bytes, int first) {
  return Fields<2>(bytes + first / 128 * 32 + first % 32, first % 128 / 32);
}

// Of 256 values in 32 bytes, likewise.
inline Bytes OneBitFields(const uint8_t* bytes, int first) {
  return Fields<1>(bytes + first % 32, first / 32);
}

// A float16. Without F16C, the compiler's conversion is a call that costs as much as a small block.
struct Half {
  uint8_t low;
  uint8_t high;

  float value() const {
    const uint32_t magnitude = (high & 0x7F) << 8 | low;
    uint32_t bits = (magnitude << 13) + ((magnitude < 0x7C00 ? 112 : 224) << 23);
    if (magnitude < 0x400) bits = std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
    return std::bit_cast<float>(bits | (high & 0x80U) << 24);
  }
};

template <Codebook kCodebook>
struct ScaledNibbles {
  static constexpr int kSize = 32;
  static constexpr Encoding kEncoding = {.codebook = kCodebook, .bits = 4, .group_size = 32};

  Half scale;
  uint8_t nibbles[16];

  void Unpack(const Terms& out) const {
    *out.scales = scale.value();
    UnpackNibbles(nibbles, out.codes);
  }
};
using Q4_0 = ScaledNibbles<Codebook::kInteger>;
using Iq4Nl = ScaledNibbles<Codebook::kIq4>;

struct Q4_1 {
  static constexpr int kSize = 32;
  static constexpr Encoding kEncoding = {.bits = 4, .group_size = 32, .offset = Offset::kMin};

  Half scale;
  Half addend;
  uint8_t nibbles[16];

  void Unpack(const Terms& out) const {
    *out.scales = scale.value();
    *out.mins = -addend.value();
    UnpackNibbles(nibbles, out.codes);
  }
};

struct Q5_0 {
  static constexpr int kSize = 32;
  static constexpr Encoding kEncoding = {.bits = 5, .group_size = 32};

  Half scale;
  uint8_t fifth_bits[4];
  uint8_t nibbles[16];

  void Unpack(const Terms& out) const {
    *out.scales = scale.value();
    UnpackFiveBits(nibbles, fifth_bits, out.codes);
  }
};

struct Q5_1 {
  static constexpr int kSize = 32;
  static constexpr Encoding kEncoding = {.bits = 5, .group_size = 32, .offset = Offset::kMin};

  Half scale;
  Half addend;
  uint8_t fifth_bits[4];
  uint8_t nibbles[16];

  void Unpack(const Terms& out) const {
    *out.scales = scale.value();
    *out.mins = -addend.value();
    UnpackFiveBits(nibbles, fifth_bits, out.codes);
  }
};

struct Q8_0 {
  static constexpr int kSize = 32;
  static constexpr Encoding kEncoding = {.bits = 8, .group_size = 32};

  Half scale;
  uint8_t values[32];  // In two's complement.

  void Unpack(const Terms& out) const {
    *out.scales = scale.value();
    Store(Load(values) ^ 0x80, out.codes);
    Store(Load(values + 16) ^ 0x80, out.codes + 16);
  }
};

struct Mxfp4 {
  static constexpr int kSize = 32;
  static constexpr Encoding kEncoding = {
      .codebook = Codebook::kE2M1, .bits = 4, .group_size = 32, .scale_type = ScaleType::kE8M0};

  uint8_t exponent;
  uint8_t nibbles[16];

  void Unpack(const Terms& out) const {
    *out.scales = E8M0ToFloat(exponent);
    UnpackNibbles(nibbles, out.codes);
  }
};

constexpr Encoding Nested(int bits, int group_size, Offset offset = Offset::kNone) {
  return {
      .bits = bits, .group_size = group_size, .scale_type = ScaleType::kNested, .offset = offset};
}

struct Q2K {
  static constexpr int kSize = kNestedBlockSize;
  static constexpr Encoding kEncoding = Nested(2, 16, Offset::kMin);

  uint8_t scales_and_mins[16];
  uint8_t fields[64];
  Half block_scale;
  Half block_min;

  void Unpack(const Terms& out) const {
    *out.block_scale = block_scale.value();
    *out.block_min = block_min.value();
#pragma GCC unroll 16
    for (int group = 0; group < 16; ++group) {
      out.scales[group] = scales_and_mins[group] & 15;
      out.mins[group] = scales_and_mins[group] >> 4;
      Store(TwoBitFields(fields, 16 * group), out.codes + 16 * group);
    }
  }
};

struct Q3K {
  static constexpr int kSize = kNestedBlockSize;
  static constexpr Encoding kEncoding = Nested(3, 16);

  uint8_t third_bits[32];
  uint8_t fields[64];
  // Scales have 6 bits, and 32 added.
  uint8_t scale_nibbles[8];
  uint8_t scale_tops[4];
  Half block_scale;

  void Unpack(const Terms& out) const {
    *out.block_scale = block_scale.value();
#pragma GCC unroll 16
    for (int group = 0; group < 16; ++group) {
      const int nibble = scale_nibbles[group % 8] >> (4 * (group / 8)) & 15;
      const int top = scale_tops[group % 4] >> (2 * (group / 4)) & 3;
      out.scales[group] = (top << 4 | nibble) - 32;
      const int first = 16 * group;
      Store(TwoBitFields(fields, first) | OneBitFields(third_bits, first) << 2, out.codes + first);
    }
  }
};

// How Q4_K and Q5_K begin: two factors, then eight scales and eight mins of 6 bits.
struct ScalesAndMins {
  Half block_scale;
  Half block_min;
  // The low 6 bits of these are the first four groups', and the top 2 are the last four's top bits.
  uint8_t scales[4];
  uint8_t mins[4];
  // For the last four groups: the low nibble of the scale, and that of the min.
  uint8_t nibbles[4];

  void Unpack(const Terms& out) const {
    *out.block_scale = block_scale.value();
    *out.block_min = block_min.value();
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      out.scales[i] = scales[i] & 63;
      out.mins[i] = mins[i] & 63;
      out.scales[i + 4] = scales[i] >> 6 << 4 | (nibbles[i] & 15);
      out.mins[i + 4] = mins[i] >> 6 << 4 | nibbles[i] >> 4;
    }
  }
};

// Of 256 values in 128 bytes, the 16 from `first`. Each pair of groups shares 32 bytes.
inline Bytes PairedNibbles(const uint8_t* bytes, int first) {
  return Fields<4>(bytes + first / 64 * 32 + first % 32, first / 32 % 2);
}

struct Q4K {
  static constexpr int kSize = kNestedBlockSize;
  static constexpr Encoding kEncoding = Nested(4, 32, Offset::kMin);

  ScalesAndMins head;
  uint8_t nibbles[128];

  void Unpack(const Terms& out) const {
    head.Unpack(out);
#pragma GCC unroll 16
    for (int first = 0; first < kSize; first += 16) {
      Store(PairedNibbles(nibbles, first), out.codes + first);
    }
  }
};

struct Q5K {
  static constexpr int kSize = kNestedBlockSize;
  static constexpr Encoding kEncoding = Nested(5, 32, Offset::kMin);

  ScalesAndMins head;
  uint8_t fifth_bits[32];
  uint8_t nibbles[128];

  void Unpack(const Terms& out) const {
    head.Unpack(out);
#pragma GCC unroll 16
    for (int first = 0; first < kSize; first += 16) {
      Store(PairedNibbles(nibbles, first) | OneBitFields(fifth_bits, first) << 4,
            out.codes + first);
    }
  }
};

struct Q6K {
  static constexpr int kSize = kNestedBlockSize;
  static constexpr Encoding kEncoding = Nested(6, 16);

  uint8_t nibbles[128];  // Each half of the values has 64 bytes: low nibbles, then high ones.
  uint8_t top_fields[64];
  int8_t scales[16];
  Half block_scale;

  void Unpack(const Terms& out) const {
    *out.block_scale = block_scale.value();
#pragma GCC unroll 16
    for (int group = 0; group < 16; ++group) {
      out.scales[group] = scales[group];
      const int first = 16 * group;
      const Bytes low = Fields<4>(nibbles + first / 128 * 64 + first % 64, first % 128 / 64);
      Store(low | TwoBitFields(top_fields, first) << 4, out.codes + first);
    }
  }
};

struct Iq4Xs {
  static constexpr int kSize = kNestedBlockSize;
  static constexpr Encoding kEncoding = {
      .codebook = Codebook::kIq4, .bits = 4, .group_size = 32, .scale_type = ScaleType::kNested};

  Half block_scale;
  // Scales have 6 bits, and 32 added.
  uint8_t scale_tops[2];
  uint8_t scale_nibbles[4];
  uint8_t nibbles[8][16];

  void Unpack(const Terms& out) const {
    *out.block_scale = block_scale.value();
#pragma GCC unroll 8
    for (int group = 0; group < 8; ++group) {
      const int nibble = scale_nibbles[group / 2] >> (4 * (group % 2)) & 15;
      const int top = scale_tops[group / 4] >> (2 * (group % 4)) & 3;
      out.scales[group] = (top << 4 | nibble) - 32;
      UnpackNibbles(nibbles[group], out.codes + 32 * group);
    }
  }
};

}  // namespace baton::ggml
