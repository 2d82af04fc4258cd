// UTF-8, and the byte alphabet of byte-level vocabularies. Safe from any thread.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

namespace baton {

struct Utf8Prefix {
  enum class Kind {
    kCharacter,
    // The bytes end inside what may still become a character.
    kIncomplete,
    // `size` covers the longest start of a character, and at least one byte.
    kInvalid,
  };

  Kind kind;
  size_t size;
};

// What `bytes`, which must not be empty, starts with.
Utf8Prefix ScanUtf8(std::string_view bytes);

// The offset of the first byte that is part of no character, or npos.
size_t FindInvalidUtf8(std::string_view bytes);

// Reads the character at `offset` of valid UTF-8, and moves `offset` past it.
inline char32_t NextCodePoint(std::string_view text, size_t& offset) {
  const auto lead = static_cast<unsigned char>(text[offset++]);
  if (lead < 0x80) return lead;
  const int continuations = 1 + (lead >= 0xE0) + (lead >= 0xF0);
  char32_t code_point = lead & (0x3F >> continuations);
  for (int i = 0; i < continuations; ++i) code_point = code_point << 6 | (text[offset++] & 0x3F);
  return code_point;
}

// Where the character that ends at `offset` of valid UTF-8 starts.
inline size_t PreviousCharacter(std::string_view text, size_t offset) {
  --offset;
  while ((text[offset] & 0xC0) == 0x80) --offset;
  return offset;
}

void AppendCodePoint(char32_t code_point, std::string& text);

// The size of the run of Unicode White_Space that starts or ends valid UTF-8, in bytes.
size_t LeadingSpaceSize(std::string_view text);
size_t TrailingSpaceSize(std::string_view text);

// The byte alphabet gives each byte a printable character, all of them below kByteAlphabetEnd.
inline constexpr char32_t kByteAlphabetEnd = 0x144;
void AppendInByteAlphabet(std::string_view bytes, std::string& text);
// Nothing if `text` has a character from outside the alphabet.
std::optional<std::string> FromByteAlphabet(std::string_view text);

}  // namespace baton
