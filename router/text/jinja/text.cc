#include "router/text/jinja/text.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "absl/strings/str_cat.h"

namespace baton::jinja {
namespace {

constexpr char32_t kReplacementCharacter = 0xFFFD;

bool IsContinuationByte(char byte) { return (static_cast<uint8_t>(byte) & 0xC0) == 0x80; }

utf8proc_category_t Category(char32_t code) {
  return utf8proc_category(static_cast<int32_t>(code));
}

bool IsLineBreak(char32_t code) {
  return (code >= '\n' && code <= '\r') || (code >= 0x1C && code <= 0x1E) || code == 0x85 ||
         code == 0x2028 || code == 0x2029;
}

bool HasCase(char32_t code) {
  return IsLower(code) || IsUpper(code) || Category(code) == UTF8PROC_CATEGORY_LT;
}

std::string ToLower(char32_t code, bool ends_word) {
  if (code == U'İ') return "i\u0307";
  if (code == U'Σ' && ends_word) return "ς";
  return EncodeCharacter(utf8proc_tolower(static_cast<int32_t>(code)));
}

// Some small letters, such as "ß" and the ligatures, have no single capital. They become the
// capitals of the letters that they fold to.
std::string ToUpper(char32_t code, bool first_only) {
  std::array<int32_t, 4> letters = {static_cast<int32_t>(code)};
  utf8proc_ssize_t count = 1;
  if (IsLower(code)) {
    count = utf8proc_decompose_char(letters[0], letters.data(), letters.size(), UTF8PROC_CASEFOLD,
                                    nullptr);
  }
  std::string upper;
  for (utf8proc_ssize_t i = 0; i < count; ++i) {
    upper += EncodeCharacter(i > 0 && first_only ? letters[i] : utf8proc_toupper(letters[i]));
  }
  return upper;
}

bool WantsCapital(Case target, bool first, char32_t previous) {
  switch (target) {
    case Case::kLower:
      return false;
    case Case::kUpper:
      return true;
    case Case::kCapitalized:
      return first;
    case Case::kTitle:
      return !HasCase(previous);
    case Case::kHeadline:
      return IsSpace(previous) ||
             std::u32string_view(U"-({[<").find(previous) != std::u32string_view::npos;
  }
  return false;
}

}  // namespace

Text::Text(std::string bytes, Origin origin) : bytes_(std::move(bytes)) {
  if (origin == Origin::kTyped && !empty()) typed_.emplace_back(0, size());
}

std::vector<ByteRange>::const_iterator Text::FirstRangeEndingAfter(size_t offset) const {
  return std::ranges::upper_bound(typed_, offset, {}, &ByteRange::second);
}

Origin Text::OriginAt(size_t offset) const {
  const auto range = FirstRangeEndingAfter(offset);
  return range != typed_.end() && range->first <= offset ? Origin::kTyped : Origin::kTemplate;
}

bool TextBuilder::Admit(size_t bytes) {
  const size_t limit = budget_.limits().max_text_bytes;
  if (bytes > limit - text_.size()) {
    budget_.Fail(absl::StrCat("rendering makes a text of more than ", limit, " bytes"));
  }
  return budget_.SpendBytes(bytes);
}

void TextBuilder::MarkTyped(size_t begin, size_t end) {
  if (begin >= end) return;
  if (!text_.typed_.empty() && text_.typed_.back().second == begin) {
    text_.typed_.back().second = end;
  } else {
    budget_.Spend(1);
    text_.typed_.emplace_back(begin, end);
  }
}

void TextBuilder::Append(std::string_view bytes, Origin origin) {
  if (!Admit(bytes.size())) return;
  if (origin == Origin::kTyped) MarkTyped(text_.size(), text_.size() + bytes.size());
  text_.bytes_.append(bytes);
}

void TextBuilder::Append(const Text& text, size_t begin, size_t end) {
  if (!Admit(end - begin)) return;
  const size_t base = text_.size();
  for (auto range = text.FirstRangeEndingAfter(begin);
       range != text.typed_.end() && range->first < end; ++range) {
    MarkTyped(base + std::max(range->first, begin) - begin,
              base + std::min(range->second, end) - begin);
  }
  text_.bytes_.append(text.bytes_, begin, end - begin);
}

void TextBuilder::AppendRepeated(const Text& text, int64_t times) {
  if (text.empty()) return;
  for (int64_t i = 0; i < times && budget_.ok(); ++i) Append(text);
}

Text Substring(const Text& text, size_t begin, size_t end, Budget& budget) {
  TextBuilder out(budget);
  out.Append(text, begin, end);
  return out.Finish();
}

Character CharacterAt(std::string_view text, size_t offset) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(text.data() + offset);
  if (*bytes < 0x80) return {*bytes, 1};
  int32_t code = 0;
  const utf8proc_ssize_t size = utf8proc_iterate(bytes, text.size() - offset, &code);
  if (size <= 0) return {kReplacementCharacter, 1};
  return {static_cast<char32_t>(code), static_cast<size_t>(size)};
}

Character CharacterBefore(std::string_view text, size_t offset) {
  size_t start = offset - 1;
  while (start > 0 && offset - start < 4 && IsContinuationByte(text[start])) --start;
  const Character character = CharacterAt(text, start);
  return start + character.size == offset ? character : Character{kReplacementCharacter, 1};
}

std::string EncodeCharacter(char32_t code) {
  std::array<uint8_t, 4> bytes{};
  const utf8proc_ssize_t size = utf8proc_encode_char(static_cast<int32_t>(code), bytes.data());
  return {reinterpret_cast<const char*>(bytes.data()), static_cast<size_t>(size)};
}

int64_t CountCharacters(std::string_view text) {
  int64_t count = 0;
  for (size_t offset = 0; offset < text.size(); offset += CharacterAt(text, offset).size) ++count;
  return count;
}

size_t OffsetOfCharacter(std::string_view text, int64_t index) {
  size_t offset = 0;
  for (; index > 0 && offset < text.size(); --index) offset += CharacterAt(text, offset).size;
  return offset;
}

size_t Find(std::string_view text, std::string_view needle, size_t from) {
  if (from > text.size()) return std::string_view::npos;
  if (needle.empty()) return from;
  const void* match = memmem(text.data() + from, text.size() - from, needle.data(), needle.size());
  return match == nullptr ? std::string_view::npos : static_cast<const char*>(match) - text.data();
}

bool IsSpace(char32_t code) {
  if (code < 0x80) return (code >= '\t' && code <= '\r') || (code >= 0x1C && code <= ' ');
  return IsLineBreak(code) || Category(code) == UTF8PROC_CATEGORY_ZS;
}

bool IsAlpha(char32_t code) {
  return Category(code) >= UTF8PROC_CATEGORY_LU && Category(code) <= UTF8PROC_CATEGORY_LO;
}

bool IsDigit(char32_t code) { return Category(code) == UTF8PROC_CATEGORY_ND; }
bool IsLower(char32_t code) { return Category(code) == UTF8PROC_CATEGORY_LL; }
bool IsUpper(char32_t code) { return Category(code) == UTF8PROC_CATEGORY_LU; }

bool IsPrintable(char32_t code) {
  if (code < 0x80) return code >= ' ' && code != 0x7F;
  // Left out are the unassigned, and the separators and controls at the end of the list.
  return Category(code) != UTF8PROC_CATEGORY_CN && Category(code) < UTF8PROC_CATEGORY_ZS;
}

size_t SkipSpace(std::string_view text, size_t offset) {
  while (offset < text.size()) {
    const Character character = CharacterAt(text, offset);
    if (!IsSpace(character.code)) break;
    offset += character.size;
  }
  return offset;
}

size_t SkipSpaceBackward(std::string_view text, size_t offset) {
  while (offset > 0) {
    const Character character = CharacterBefore(text, offset);
    if (!IsSpace(character.code)) break;
    offset -= character.size;
  }
  return offset;
}

std::vector<ByteRange> FindLines(std::string_view text, bool keep_ends, Budget& budget) {
  std::vector<ByteRange> lines;
  size_t begin = 0;
  for (size_t offset = 0; offset < text.size();) {
    const Character character = CharacterAt(text, offset);
    const size_t end = offset;
    offset += text.substr(offset).starts_with("\r\n") ? 2 : character.size;
    if (!IsLineBreak(character.code)) continue;
    if (!budget.Spend(1)) return {};
    lines.emplace_back(begin, keep_ends ? offset : end);
    begin = offset;
  }
  if (begin < text.size()) lines.emplace_back(begin, text.size());
  return lines;
}

Text ChangeCase(const Text& text, Case target, Budget& budget) {
  const std::string_view bytes = text.view();
  TextBuilder out(budget);
  char32_t previous = ' ';
  for (size_t offset = 0; offset < bytes.size() && budget.ok();) {
    const auto [code, size] = CharacterAt(bytes, offset);
    const size_t next = offset + size;
    if (WantsCapital(target, offset == 0, previous)) {
      const bool first_only = target == Case::kCapitalized || target == Case::kTitle;
      out.Append(ToUpper(code, first_only), text.OriginAt(offset));
    } else {
      const bool continues = next < bytes.size() && HasCase(CharacterAt(bytes, next).code);
      out.Append(ToLower(code, HasCase(previous) && !continues), text.OriginAt(offset));
    }
    previous = code;
    offset = next;
  }
  return out.Finish();
}

}  // namespace baton::jinja
