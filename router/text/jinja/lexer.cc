#include "router/text/jinja/lexer.h"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "router/text/jinja/text.h"

namespace baton::jinja {
namespace {

constexpr size_t kNotFound = std::string_view::npos;

// A longer symbol comes before its prefix.
constexpr std::string_view kSymbols[] = {"//", "**", "==", "!=", "<=", ">=", "+", "-", "*",
                                         "/",  "%",  "~",  "(",  ")",  "[",  "]", "{", "}",
                                         "<",  ">",  "=",  ".",  ":",  "|",  ","};

bool IsNameCharacter(char32_t code) { return code == '_' || IsAlpha(code) || IsDigit(code); }

// Resolves the escape whose backslash came just before `rest`, as in a Python literal.
std::optional<std::string> ConsumeEscape(std::string_view& rest) {
  constexpr std::string_view kLetters = "\\'\"abfnrtv";
  constexpr std::string_view kMeanings = "\\'\"\a\b\f\n\r\t\v";
  const char letter = rest[0];
  if (const size_t index = kLetters.find(letter); index != kNotFound || letter == '\n') {
    rest.remove_prefix(1);
    return letter == '\n' ? std::string() : std::string(1, kMeanings[index]);
  }
  uint32_t code = 0;
  if (letter >= '0' && letter <= '7') {
    for (int i = 0; i < 3 && !rest.empty() && rest[0] >= '0' && rest[0] <= '7'; ++i) {
      code = 8 * code + (rest[0] - '0');
      rest.remove_prefix(1);
    }
    return EncodeCharacter(code);
  }
  if (letter == 'N') return std::nullopt;
  const size_t form = std::string_view("xuU").find(letter);
  if (form == kNotFound) return "\\";
  const size_t num_digits = size_t{2} << form;
  const std::string_view digits = rest.substr(1, num_digits);
  if (digits.size() < num_digits || !std::ranges::all_of(digits, absl::ascii_isxdigit) ||
      !absl::SimpleHexAtoi(digits, &code) || code > 0x10FFFF || (code >= 0xD800 && code < 0xE000)) {
    return std::nullopt;
  }
  rest.remove_prefix(1 + num_digits);
  return EncodeCharacter(code);
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source) {}

  absl::StatusOr<std::vector<Token>> Run() {
    for (size_t tag = FindTag(); tag != kNotFound; tag = FindTag()) {
      ReadTextBefore(tag);
      if (source_[tag + 1] == '#') {
        ABSL_RETURN_IF_ERROR(SkipComment());
      } else if (const size_t end = MatchBareTag(tag, "raw"); end != kNotFound) {
        ABSL_RETURN_IF_ERROR(ReadRaw(end));
      } else {
        ABSL_RETURN_IF_ERROR(ReadTag());
      }
    }
    if (!rest().empty()) Emit(Token::Type::kText, rest(), source_.size());
    Emit(Token::Type::kEnd, "", source_.size());
    return std::move(tokens_);
  }

 private:
  std::string_view rest() const { return source_.substr(offset_); }
  char At(size_t offset) const { return offset < source_.size() ? source_[offset] : '\0'; }

  void MoveTo(size_t offset) {
    line_ += static_cast<int>(std::ranges::count(source_.substr(offset_, offset - offset_), '\n'));
    offset_ = offset;
  }

  void Emit(Token::Type type, std::string_view text, size_t end) {
    tokens_.push_back({type, std::string(text), line_});
    MoveTo(end);
  }

  size_t FindTag() const {
    size_t brace = source_.find('{', offset_);
    while (brace != kNotFound && !absl::StrContains("{%#", At(brace + 1))) {
      brace = source_.find('{', brace + 1);
    }
    return brace;
  }

  // A tag may open or close with a sign: "-" strips all white space on that side, "+" none.
  bool IsSign(size_t offset) const { return At(offset) == '-' || At(offset) == '+'; }
  size_t AfterOpening(size_t tag) const { return tag + (IsSign(tag + 2) ? 3 : 2); }

  // Where text resumes after the closing delimiter, or its sign, at `offset`.
  size_t AfterClosing(size_t offset, bool trims_newline) const {
    if (At(offset) == '-') return SkipSpace(source_, offset + 3);
    if (At(offset) == '+') return offset + 3;
    return offset + (trims_newline && At(offset + 2) == '\n' ? 3 : 2);
  }

  bool ClosesAt(size_t offset, std::string_view delimiter) const {
    const bool has_sign = At(offset) == '-' || (At(offset) == '+' && delimiter != "}}");
    return source_.substr(offset + (has_sign ? 1 : 0)).starts_with(delimiter);
  }

  void ReadTextBefore(size_t tag) {
    std::string_view text = source_.substr(offset_, tag - offset_);
    if (At(tag + 2) == '-') {
      text = text.substr(0, SkipSpaceBackward(text, text.size()));
    } else if (At(tag + 2) != '+' && At(tag + 1) != '{') {
      const size_t newline = text.rfind('\n');
      const size_t last_line = newline == kNotFound ? 0 : newline + 1;
      const bool starts_line = last_line > 0 || offset_ == 0 || source_[offset_ - 1] == '\n';
      if (starts_line && SkipSpace(text, last_line) == text.size())
        text = text.substr(0, last_line);
    }
    if (!text.empty()) Emit(Token::Type::kText, text, tag);
    MoveTo(tag);
  }

  absl::Status SkipComment() {
    const size_t inside = AfterOpening(offset_);
    size_t close = source_.find("#}", inside);
    if (close == kNotFound) return ErrorAtLine(line_, "a comment is never closed");
    if (close > inside && IsSign(close - 1)) --close;
    MoveTo(AfterClosing(close, /*trims_newline=*/true));
    return absl::OkStatus();
  }

  // If the tag at `tag` is "{% name %}", the offset of its closing delimiter.
  size_t MatchBareTag(size_t tag, std::string_view name) const {
    if (At(tag + 1) != '%') return kNotFound;
    const size_t begin = SkipSpace(source_, AfterOpening(tag));
    if (!source_.substr(begin).starts_with(name)) return kNotFound;
    const size_t close = SkipSpace(source_, begin + name.size());
    return ClosesAt(close, "%}") ? close : kNotFound;
  }

  absl::Status ReadRaw(size_t opening_close) {
    const int line = line_;
    MoveTo(AfterClosing(opening_close, /*trims_newline=*/false));
    for (size_t tag = source_.find("{%", offset_); tag != kNotFound;
         tag = source_.find("{%", tag + 2)) {
      const size_t close = MatchBareTag(tag, "endraw");
      if (close == kNotFound) continue;
      ReadTextBefore(tag);
      MoveTo(AfterClosing(close, /*trims_newline=*/true));
      return absl::OkStatus();
    }
    return ErrorAtLine(line, "a raw block is never closed");
  }

  absl::Status ReadTag() {
    const int line = line_;
    const bool is_statement = rest()[1] == '%';
    const std::string_view delimiter = is_statement ? "%}" : "}}";
    Emit(Token::Type::kSymbol, rest().substr(0, 2), AfterOpening(offset_));
    // Within a dict, "}}" is two closing braces.
    open_braces_ = 0;
    for (MoveTo(SkipSpace(source_, offset_)); open_braces_ > 0 || !ClosesAt(offset_, delimiter);
         MoveTo(SkipSpace(source_, offset_))) {
      if (rest().empty()) return ErrorAtLine(line, "a tag is never closed");
      ABSL_RETURN_IF_ERROR(ReadToken());
    }
    Emit(Token::Type::kSymbol, delimiter, AfterClosing(offset_, is_statement));
    return absl::OkStatus();
  }

  absl::Status ReadToken() {
    const char first = rest()[0];
    if (first == '"' || first == '\'') return ReadString();
    if (absl::ascii_isdigit(first)) {
      ReadNumber();
      return absl::OkStatus();
    }
    size_t end = offset_;
    while (end < source_.size() && IsNameCharacter(CharacterAt(source_, end).code)) {
      end += CharacterAt(source_, end).size;
    }
    if (end > offset_) {
      Emit(Token::Type::kName, source_.substr(offset_, end - offset_), end);
      return absl::OkStatus();
    }
    for (const std::string_view symbol : kSymbols) {
      if (!rest().starts_with(symbol)) continue;
      if (symbol == "{") ++open_braces_;
      if (symbol == "}") --open_braces_;
      Emit(Token::Type::kSymbol, symbol, offset_ + symbol.size());
      return absl::OkStatus();
    }
    const std::string_view character = rest().substr(0, CharacterAt(source_, offset_).size);
    return ErrorAtLine(line_, absl::StrCat("unexpected character '", character, "'"));
  }

  size_t SkipDigits(size_t offset) const {
    while (absl::ascii_isdigit(At(offset)) ||
           (At(offset) == '_' && absl::ascii_isdigit(At(offset + 1)))) {
      ++offset;
    }
    return offset;
  }

  void ReadNumber() {
    const size_t integer_end = SkipDigits(offset_);
    size_t end = integer_end;
    // In `rows.0.1`, each number is a subscript.
    if (source_[offset_ - 1] != '.') {
      if (At(end) == '.' && absl::ascii_isdigit(At(end + 1))) end = SkipDigits(end + 1);
      const size_t exponent = end + (IsSign(end + 1) ? 2 : 1);
      if (absl::ascii_tolower(At(end)) == 'e' && absl::ascii_isdigit(At(exponent))) {
        end = SkipDigits(exponent);
      }
    }
    Emit(end == integer_end ? Token::Type::kInteger : Token::Type::kFloat,
         absl::StrReplaceAll(source_.substr(offset_, end - offset_), {{"_", ""}}), end);
  }

  absl::Status ReadString() {
    const char quote = rest()[0];
    std::string text;
    for (std::string_view unread = rest().substr(1); !unread.empty();) {
      const char next = unread[0];
      unread.remove_prefix(1);
      if (next == quote) {
        Emit(Token::Type::kString, text, source_.size() - unread.size());
        return absl::OkStatus();
      }
      if (next != '\\' || unread.empty()) {
        text += next;
      } else if (const std::optional<std::string> meaning = ConsumeEscape(unread)) {
        text += *meaning;
      } else {
        return ErrorAtLine(line_, "a string has an escape that names no character");
      }
    }
    return ErrorAtLine(line_, "a string is never closed");
  }

  std::string_view source_;
  size_t offset_ = 0;
  int line_ = 1;
  int open_braces_ = 0;
  std::vector<Token> tokens_;
};

absl::Status CheckUtf8(std::string_view source) {
  int line = 1;
  for (size_t offset = 0; offset < source.size();) {
    const auto [code, size] = CharacterAt(source, offset);
    if (code == 0 || (size == 1 && code >= 0x80)) return ErrorAtLine(line, "not UTF-8 text");
    if (code == '\n') ++line;
    offset += size;
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<Token>> Tokenize(std::string_view source) {
  const std::string normalized = absl::StrReplaceAll(source, {{"\r\n", "\n"}, {"\r", "\n"}});
  ABSL_RETURN_IF_ERROR(CheckUtf8(normalized));
  return Lexer(absl::StripSuffix(normalized, "\n")).Run();
}

absl::Status ErrorAtLine(int line, std::string_view message) {
  return absl::InvalidArgumentError(absl::StrCat("line ", line, ": ", message));
}

}  // namespace baton::jinja
