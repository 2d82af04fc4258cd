#include "router/text/unicode.h"

#include <utf8proc.h>

#include <array>
#include <cstdint>

namespace baton {
namespace {

struct ByteAlphabet {
  std::array<char32_t, 256> characters{};
  // -1 for a character that is not in the alphabet.
  std::array<int16_t, kByteAlphabetEnd> bytes{};
};

// Printable Latin-1 stands for itself, and the other bytes take the characters from U+0100 on.
constexpr ByteAlphabet kAlphabet = [] {
  ByteAlphabet alphabet;
  alphabet.bytes.fill(-1);
  char32_t next_spare = 0x100;
  for (int16_t byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    alphabet.characters[byte] = printable ? byte : next_spare++;
    alphabet.bytes[alphabet.characters[byte]] = byte;
  }
  return alphabet;
}();

bool IsSpace(char32_t code_point) {
  if ((code_point >= '\t' && code_point <= '\r') || code_point == 0x85) return true;
  const utf8proc_category_t category = utf8proc_category(static_cast<int32_t>(code_point));
  return category == UTF8PROC_CATEGORY_ZS || category == UTF8PROC_CATEGORY_ZL ||
         category == UTF8PROC_CATEGORY_ZP;
}

}  // namespace

Utf8Prefix ScanUtf8(std::string_view bytes) {
  using enum Utf8Prefix::Kind;
  const auto lead = static_cast<unsigned char>(bytes[0]);
  if (lead < 0x80) return {kCharacter, 1};
  if (lead < 0xC2 || lead > 0xF4) return {kInvalid, 1};

  // The second byte rules out overlong forms, surrogates and anything past U+10FFFF.
  unsigned char lowest = 0x80;
  unsigned char highest = 0xBF;
  if (lead == 0xE0) lowest = 0xA0;
  if (lead == 0xED) highest = 0x9F;
  if (lead == 0xF0) lowest = 0x90;
  if (lead == 0xF4) highest = 0x8F;

  const size_t size = 2 + (lead >= 0xE0) + (lead >= 0xF0);
  for (size_t i = 1; i < size; ++i) {
    if (i == bytes.size()) return {kIncomplete, i};
    const auto byte = static_cast<unsigned char>(bytes[i]);
    if (byte < lowest || byte > highest) return {kInvalid, i};
    lowest = 0x80;
    highest = 0xBF;
  }
  return {kCharacter, size};
}

size_t FindInvalidUtf8(std::string_view bytes) {
  for (size_t offset = 0; offset < bytes.size();) {
    const Utf8Prefix prefix = ScanUtf8(bytes.substr(offset));
    if (prefix.kind != Utf8Prefix::Kind::kCharacter) return offset;
    offset += prefix.size;
  }
  return std::string_view::npos;
}

void AppendCodePoint(char32_t code_point, std::string& text) {
  if (code_point < 0x80) {
    text.push_back(static_cast<char>(code_point));
    return;
  }
  std::array<utf8proc_uint8_t, 4> bytes{};
  const size_t size = utf8proc_encode_char(static_cast<int32_t>(code_point), bytes.data());
  text.append(reinterpret_cast<const char*>(bytes.data()), size);
}

size_t LeadingSpaceSize(std::string_view text) {
  size_t size = 0;
  for (size_t next = 0; next < text.size() && IsSpace(NextCodePoint(text, next));) size = next;
  return size;
}

size_t TrailingSpaceSize(std::string_view text) {
  size_t begin = text.size();
  while (begin > 0) {
    const size_t previous = PreviousCharacter(text, begin);
    size_t next = previous;
    if (!IsSpace(NextCodePoint(text, next))) break;
    begin = previous;
  }
  return text.size() - begin;
}

void AppendInByteAlphabet(std::string_view bytes, std::string& text) {
  for (const unsigned char byte : bytes) AppendCodePoint(kAlphabet.characters[byte], text);
}

std::optional<std::string> FromByteAlphabet(std::string_view text) {
  std::string bytes;
  for (size_t offset = 0; offset < text.size();) {
    const char32_t code_point = NextCodePoint(text, offset);
    if (code_point >= kByteAlphabetEnd || kAlphabet.bytes[code_point] < 0) return std::nullopt;
    bytes.push_back(static_cast<char>(kAlphabet.bytes[code_point]));
  }
  return bytes;
}

}  // namespace baton
