// QuIP#'s E8P codebook, for host and device code alike: 16 bits stand for 8 weights. Pure.
//
// A code's high byte picks a pattern of magnitudes, each 1/2, 3/2 or 5/2. Its low byte gives them
// signs such that their sum is even, which is a point of the E8 lattice, and by its parity moves
// all eight up or down by 1/4.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/formats/group_rounding.h"

namespace baton {

inline constexpr int kE8pWidth = 8;
// So many patterns, all those of squared norm up to 10, come first and in ascending order.
inline constexpr int kNumE8pInnerPatterns = 227;

// A pattern has two bits for each magnitude less 1/2, the first one's highest.
constexpr int E8pLevel(uint16_t pattern, int i) { return (pattern >> (14 - 2 * i)) & 3; }

inline constexpr std::array<uint16_t, 256> kE8pPatterns = [] {
  std::array<uint16_t, 256> patterns = {};
  int count = 0;
  // The squared norm is 2, and 2 more for each 3/2 and 6 more for each 5/2.
  const auto extend = [&](auto& self, int pattern, int length, int room) -> void {
    if (length == kE8pWidth) {
      patterns[count++] = pattern;
      return;
    }
    for (int level = 0; level < 3 && level * (level + 1) <= room; ++level) {
      self(self, 4 * pattern + level, length + 1, room - level * (level + 1));
    }
  };
  extend(extend, 0, 0, 8);
  // Where the others, of squared norm 12, have their 3/2.
  for (const int mask :
       {0x8F, 0x4F, 0x2F, 0x1F, 0xEC, 0xEA, 0xE6, 0xE9, 0xE5, 0xE3, 0xDC, 0xDA, 0xD6, 0xD9, 0xD5,
        0xD3, 0xBC, 0xBA, 0xB6, 0xB9, 0xB5, 0x73, 0x7C, 0x7A, 0x76, 0x79, 0x75, 0x37, 0xCE}) {
    for (int bit = 0; bit < 8; ++bit) patterns[count] |= ((mask >> bit) & 1) << (2 * bit);
    ++count;
  }
  return patterns;
}();

constexpr int Parity(uint32_t byte) { return (0x6996 >> ((byte ^ (byte >> 4)) & 15)) & 1; }

// The bit of the low byte that negates weight i.
constexpr int E8pSignBit(int i) { return (0x02134657 >> (4 * i)) & 7; }

// A code is decoded as the exclusive or of a word for each of its bytes. Weight i is then
// (nibble - 7.5) / 2, for the nibble at this place, which keeps neighbours 16 bits apart.
constexpr int E8pNibbleShift(int i) { return 4 * (i / 2) + 16 * (i % 2); }

constexpr uint32_t E8pPatternWord(uint16_t pattern) {
  uint32_t word = 0;
  int sum = 0;
  for (int i = 0; i < kE8pWidth; ++i) {
    word |= (9U + 2 * E8pLevel(pattern, i)) << E8pNibbleShift(i);
    sum += E8pLevel(pattern, i);
  }
  return sum % 2 == 0 ? word : word ^ (14U << E8pNibbleShift(kE8pWidth - 1));
}

constexpr uint32_t E8pSignWord(uint32_t byte) {
  const uint32_t parity = Parity(byte);
  uint32_t word = parity * 0x11111111;
  for (int i = 0; i < kE8pWidth; ++i) {
    word |= (((byte ^ parity) >> E8pSignBit(i)) & 1) * 14 << E8pNibbleShift(i);
  }
  return word;
}

constexpr float E8pWeight(uint32_t word, int i) {
  return (static_cast<float>((word >> E8pNibbleShift(i)) & 15) - 7.5F) / 2;
}

struct E8pWords {
  uint32_t patterns[256];
  uint32_t signs[256];

  constexpr uint32_t Of(uint16_t code) const { return patterns[code >> 8] ^ signs[code & 255]; }
};

inline constexpr E8pWords kE8pWords = [] {
  E8pWords words = {};
  for (int byte = 0; byte < 256; ++byte) {
    words.patterns[byte] = E8pPatternWord(kE8pPatterns[byte]);
    words.signs[byte] = E8pSignWord(byte);
  }
  return words;
}();

// Finds the nearest code exactly, without trying them all. The inner patterns are every order of
// seven sets of magnitudes, and of one set the best gives the largest to the largest weights.
class E8pSearch {
 public:
  // `patterns` is kE8pPatterns, or a copy that the caller can read.
  constexpr E8pSearch(const float (&weights)[kE8pWidth], const uint16_t* patterns)
      : patterns_(patterns) {
    Search(weights, /*parity=*/0);
    Search(weights, /*parity=*/1);
  }

  constexpr uint16_t code() const {
    int row = best_.row;
    if (row < 0) {
      row = 0;
      for (int step = 128; step > 0; step /= 2) {
        const int next = row + step;
        if (next < kNumE8pInnerPatterns && patterns_[next] <= best_.pattern) row = next;
      }
    }
    // The last sign follows from the others, and its bit carries the parity.
    uint32_t byte = 0;
    for (int i = 0; i < kE8pWidth - 1; ++i) byte |= ((best_.negated >> i) & 1) << E8pSignBit(i);
    return row << 8 | byte | (Parity(byte) ^ best_.parity);
  }

 private:
  struct Choice {
    float distance = 0x1p127F;  // Squared.
    uint16_t pattern = 0;
    int row = -1;          // Unknown for an inner pattern.
    uint32_t negated = 0;  // Bit i is weight i's.
    int parity = 0;
  };

  // The weights, less the 1/4 of one parity.
  struct Target {
    float sizes[kE8pWidth] = {};
    int order[kE8pWidth] = {};  // The largest first.
    uint32_t negative = 0;
    int parity = 0;
  };

  constexpr void Search(const float (&weights)[kE8pWidth], int parity) {
    Target target = {.parity = parity};
    float base = 0;  // The distance of the pattern that is all 1/2.
    for (int i = 0; i < kE8pWidth; ++i) {
      const float x = weights[i] + (parity == 0 ? -0.25F : 0.25F);
      target.sizes[i] = Magnitude(x);
      target.negative |= (x < 0 ? 1U : 0U) << i;
      base += (target.sizes[i] - 0.5F) * (target.sizes[i] - 0.5F);
      int place = i;
      for (; place > 0 && target.sizes[target.order[place - 1]] < target.sizes[i]; --place) {
        target.order[place] = target.order[place - 1];
      }
      target.order[place] = i;
    }
    if (SearchSets(target, base) < best_.distance) SearchOuter(target, base);
  }

  // Returns a bound below the distances of the outer patterns.
  constexpr float SearchSets(const Target& target, float base) {
    const int smallest = target.order[kE8pWidth - 1];
    for (int large = 0; large <= 1; ++large) {
      // From 1/2, a magnitude of 3/2 adds 2 - 2x to the distance, and one of 5/2 adds 6 - 4x.
      float distance = base + (large == 0 ? 0 : 6 - 4 * target.sizes[target.order[0]]);
      uint16_t pattern = large * 2 << (14 - 2 * target.order[0]);
      for (int medium = 0; medium <= (large == 0 ? 4 : 1); ++medium) {
        const bool flips = Parity(target.negative) != medium % 2;
        Consider({distance + (flips ? 2 * target.sizes[smallest] : 0), pattern, -1,
                  target.negative ^ (flips ? 1U << smallest : 0), target.parity});
        const int next = target.order[large + medium];
        distance += 2 - 2 * target.sizes[next];
        pattern |= 1 << (14 - 2 * next);
      }
    }
    float bound = base;
    for (int place = 0; place < 5; ++place) bound += 2 - 2 * target.sizes[target.order[place]];
    return bound;
  }

  constexpr void SearchOuter(const Target& target, float base) {
    for (int row = kNumE8pInnerPatterns; row < 256; ++row) {
      Choice choice = {base, patterns_[row], row, target.negative, target.parity};
      float least_cost = 0x1p127F;
      int cheapest = 0;
      for (int i = 0; i < kE8pWidth; ++i) {
        const auto level = static_cast<float>(E8pLevel(choice.pattern, i));
        choice.distance += level * (2 - 2 * target.sizes[i]);
        const float cost = (2 + 4 * level) * target.sizes[i];
        cheapest = cost < least_cost ? i : cheapest;
        least_cost = cost < least_cost ? cost : least_cost;
      }
      if (Parity(target.negative) == 0) {
        choice.distance += least_cost;
        choice.negated ^= 1U << cheapest;
      }
      Consider(choice);
    }
  }

  constexpr void Consider(const Choice& choice) {
    if (choice.distance < best_.distance) best_ = choice;
  }

  const uint16_t* patterns_;
  Choice best_;
};

}  // namespace baton
