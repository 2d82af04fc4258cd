#include "router/grammar/regex.h"

#include <algorithm>
#include <cstddef>
#include <optional>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "router/grammar/ebnf.h"
#include "router/text/unicode.h"

namespace baton {
namespace {

using Kind = Regex::Kind;

constexpr size_t kMaxPatternBytes = size_t{64} << 10;
constexpr int kMaxGroupDepth = 64;
constexpr int kMaxRepeatCount = 1 << 20;

// \d, \w and \s as JavaScript has them.
std::optional<CharSet> NamedClass(char letter) {
  if (letter == 'd') return CharSet{{'0', '9'}};
  if (letter == 'w') return CharSet{{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
  if (letter != 's') return std::nullopt;
  CharSet spaces = {{'\t', '\r'}, {0x2000, 0x200A}, {0x2028, 0x2029}};
  for (const char32_t space : {0x20, 0xA0, 0x1680, 0x202F, 0x205F, 0x3000, 0xFEFF}) {
    spaces.Add({space, space});
  }
  return spaces;
}

std::optional<char32_t> OnlyCharacter(const CharSet& chars) {
  if (chars.runs().size() != 1 || chars.runs()[0].first != chars.runs()[0].last) return {};
  return chars.runs()[0].first;
}

class Parser {
 public:
  Parser(std::string_view pattern, std::string_view what) : text_(pattern), what_(what) {}

  absl::StatusOr<Regex> Parse() {
    ABSL_ASSIGN_OR_RETURN(Regex regex, ParseChoice(0));
    if (!AtEnd()) return Error("a ) without a (");
    return regex;
  }

 private:
  bool AtEnd() const { return offset_ == text_.size(); }
  bool Sees(std::string_view token) const { return text_.substr(offset_).starts_with(token); }
  bool Take(std::string_view token) {
    if (!Sees(token)) return false;
    offset_ += token.size();
    return true;
  }
  template <typename Predicate>
  std::string_view TakeWhile(Predicate accepts, size_t limit = std::string_view::npos) {
    const size_t start = offset_;
    while (!AtEnd() && offset_ - start < limit && accepts(text_[offset_])) ++offset_;
    return text_.substr(start, offset_ - start);
  }
  absl::Status Error(std::string_view finding) const {
    return absl::InvalidArgumentError(absl::StrCat(what_, " has ", finding, ", at byte ", offset_));
  }

  absl::StatusOr<Regex> ParseChoice(int depth) {
    if (depth > kMaxGroupDepth) return Error("groups that are nested too deeply");
    Regex choice = {.kind = Kind::kChoice};
    do {
      Regex& sequence = choice.parts.emplace_back();
      while (!AtEnd() && !Sees("|") && !Sees(")")) {
        ABSL_ASSIGN_OR_RETURN(Regex atom, ParseAtom(depth));
        ABSL_ASSIGN_OR_RETURN(sequence.parts.emplace_back(), ParseRepeat(std::move(atom)));
      }
    } while (Take("|"));
    if (choice.parts.size() == 1) return std::move(choice.parts.front());
    return choice;
  }

  absl::StatusOr<Regex> ParseAtom(int depth) {
    if (Take("(")) return ParseGroup(depth);
    if (Take("^") || Take("\\A")) return Regex{.kind = Kind::kStart};
    if (Take("$") || Take("\\Z") || Take("\\z")) return Regex{.kind = Kind::kEnd};
    if (Take(".")) return Regex::Chars(CharSet{{'\n', '\n'}, {'\r', '\r'}}.Complement());
    if (TakeCount().has_value()) return Error("a repeat of nothing, or of another repeat");
    ABSL_ASSIGN_OR_RETURN(CharSet chars, Take("[") ? ParseClass() : ParseCharacter());
    if (chars.Without({{0xD800, 0xDFFF}}).empty()) return Error("a class that matches nothing");
    return Regex::Chars(std::move(chars));
  }

  absl::StatusOr<Regex> ParseGroup(int depth) {
    if (Sees("?=") || Sees("?!") || Sees("?<=") || Sees("?<!")) {
      return Error("a lookahead or lookbehind, which is not supported");
    }
    if (Take("?<") || Take("?P<")) {
      TakeWhile([](char byte) { return absl::ascii_isalnum(byte) || byte == '_'; });
      if (!Take(">")) return Error("a group with a bad name");
    } else if (!Take("?:") && Sees("?")) {
      return Error("a flag or a special group, which is not supported");
    }
    ABSL_ASSIGN_OR_RETURN(Regex group, ParseChoice(depth + 1));
    if (!Take(")")) return Error("a ( without a )");
    return group;
  }

  // A brace that starts no count is an ordinary character.
  std::optional<std::pair<int, int>> TakeCount() {
    if (Take("*")) return {{0, kUnbounded}};
    if (Take("+")) return {{1, kUnbounded}};
    if (Take("?")) return {{0, 1}};
    const size_t start = offset_;
    if (!Take("{")) return std::nullopt;
    const std::string_view low = TakeWhile(absl::ascii_isdigit);
    const std::string_view high = Take(",") ? TakeWhile(absl::ascii_isdigit) : low;
    if ((low.empty() && high.empty()) || !Take("}")) {
      offset_ = start;
      return std::nullopt;
    }
    const auto number = [](std::string_view digits) {
      int count = 0;
      return absl::SimpleAtoi(digits, &count) ? count : kUnbounded - 1;
    };
    return {{low.empty() ? 0 : number(low), high.empty() ? kUnbounded : number(high)}};
  }

  absl::StatusOr<Regex> ParseRepeat(Regex atom) {
    const auto count = TakeCount();
    if (!count.has_value()) return atom;
    const auto [min, max] = *count;
    if (min > max) return Error("a count whose limits are out of order");
    if (min > kMaxRepeatCount || (max > kMaxRepeatCount && max != kUnbounded)) {
      return Error(absl::StrCat("a count above ", kMaxRepeatCount));
    }
    Take("?");  // A lazy repeat matches the same texts.
    return Regex::Repeat(std::move(atom), min, max);
  }

  absl::StatusOr<CharSet> ParseClass() {
    const bool negated = Take("^");
    // JavaScript reads an empty class there, and Python a bracket.
    if (Sees("]")) return Error("a class that starts with an unescaped ]");
    CharSet chars;
    while (!Take("]")) {
      if (AtEnd()) return Error("a [ without a ]");
      if (Sees("[:")) return Error("a POSIX class, which is not supported");
      ABSL_ASSIGN_OR_RETURN(const CharSet item, ParseCharacter());
      const std::optional<char32_t> first = OnlyCharacter(item);
      if (!first.has_value() || Sees("-]") || !Take("-") || AtEnd()) {
        chars.Add(item);
        continue;
      }
      ABSL_ASSIGN_OR_RETURN(const CharSet end, ParseCharacter());
      const std::optional<char32_t> last = OnlyCharacter(end);
      if (!last.has_value() || *last < *first) return Error("a range with a bad end");
      chars.Add({*first, *last});
    }
    return negated ? chars.Complement() : chars;
  }

  absl::StatusOr<CharSet> ParseCharacter() {
    if (!Take("\\")) return CharSet::Of(NextCodePoint(text_, offset_));
    if (AtEnd()) return Error("a \\ at its end");
    const char letter = text_[offset_];
    if (!absl::ascii_isalnum(letter)) return CharSet::Of(NextCodePoint(text_, offset_));
    ++offset_;
    if (const std::optional<CharSet> named = NamedClass(absl::ascii_tolower(letter))) {
      return absl::ascii_isupper(letter) ? named->Complement() : *named;
    }
    if (const size_t index = std::string_view("tnvfr").find(letter); index != std::string::npos) {
      return CharSet::Of('\t' + index);
    }
    if (letter == 'x' || letter == 'u') {
      ABSL_ASSIGN_OR_RETURN(const char32_t character, ParseCodePoint(letter == 'x' ? 2 : 4));
      return CharSet::Of(character);
    }
    return Error(absl::StrCat("the escape \\", std::string(1, letter), ", which is not supported"));
  }

  absl::StatusOr<char32_t> ParseCodePoint(size_t num_digits) {
    const bool braced = Take("{");
    const std::string_view digits = TakeWhile(absl::ascii_isxdigit, braced ? 6 : num_digits);
    uint32_t number = 0;
    if (!absl::SimpleHexAtoi(digits, &number) || number > kLastCodePoint ||
        !(braced ? Take("}") : digits.size() == num_digits)) {
      return Error("a bad hexadecimal escape");
    }
    return number;
  }

  const std::string_view text_;
  const std::string_view what_;
  size_t offset_ = 0;
};

void Pad(Regex& regex, Kind anchor, const Regex& padding) {
  Regex padded = {.parts = {padding}};
  padded.parts.insert(anchor == Kind::kStart ? padded.parts.end() : padded.parts.begin(),
                      std::move(regex));
  regex = std::move(padded);
}

// Removes the anchors at one edge. Returns false, having changed nothing, if there is none.
// `padding` goes beside the alternatives that lack one.
bool DropAnchors(Regex& regex, Kind anchor, const Regex& padding) {
  if (regex.kind == anchor) {
    regex = {};
    return true;
  }
  if (regex.kind == Kind::kSequence && !regex.parts.empty()) {
    Regex& edge = anchor == Kind::kStart ? regex.parts.front() : regex.parts.back();
    return DropAnchors(edge, anchor, padding);
  }
  if (regex.kind != Kind::kChoice) return false;
  std::vector<Regex*> open;
  for (Regex& part : regex.parts) {
    if (!DropAnchors(part, anchor, padding)) open.push_back(&part);
  }
  if (open.size() == regex.parts.size()) return false;
  for (Regex* part : open) Pad(*part, anchor, padding);
  return true;
}

bool HasAnchor(const Regex& regex) {
  return regex.kind == Kind::kStart || regex.kind == Kind::kEnd ||
         std::ranges::any_of(regex.parts, HasAnchor);
}

}  // namespace

Regex Regex::Chars(CharSet chars) { return {.kind = Kind::kChars, .chars = std::move(chars)}; }

Regex Regex::Repeat(Regex part, int min, int max) {
  Regex repeat = {.kind = Kind::kRepeat, .min = min, .max = max};
  repeat.parts.push_back(std::move(part));
  return repeat;
}

absl::StatusOr<Regex> ParseRegex(std::string_view pattern, RegexMatch match,
                                 std::string_view what) {
  if (pattern.size() > kMaxPatternBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat(what, " has more than ", kMaxPatternBytes, " bytes"));
  }
  if (FindInvalidUtf8(pattern) != std::string_view::npos) {
    return absl::InvalidArgumentError(absl::StrCat(what, " is not UTF-8"));
  }
  ABSL_ASSIGN_OR_RETURN(Regex regex, Parser(pattern, what).Parse());
  const Regex padding = match == RegexMatch::kWhole
                            ? Regex()
                            : Regex::Repeat(Regex::Chars(CharSet::All()), 0, kUnbounded);
  for (const Kind anchor : {Kind::kStart, Kind::kEnd}) {
    if (!DropAnchors(regex, anchor, padding)) Pad(regex, anchor, padding);
  }
  if (!HasAnchor(regex)) return regex;
  return absl::InvalidArgumentError(
      absl::StrCat(what, " has a ^ or $ that is not at its start or end, which is not supported"));
}

}  // namespace baton
