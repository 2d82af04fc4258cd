// The methods of Python's str. Indices and widths count characters, not bytes.
#include <algorithm>
#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "router/text/jinja/builtins.h"
#include "router/text/jinja/format.h"

namespace baton::jinja {
namespace {

constexpr size_t kNotFound = std::string_view::npos;

enum class Side { kLeft, kRight, kBoth };

Value Part(const Call& call, size_t begin, size_t end) {
  if (begin == 0 && end == call.self.text().size()) return call.self;
  call.budget.Spend(kStepsPerAllocation);
  return Value::String(Substring(call.self.text(), begin, end, call.budget), call.self.kind());
}

Value Parts(const Call& call, Kind kind, const std::vector<ByteRange>& ranges) {
  Items parts;
  for (size_t i = 0; i < ranges.size() && call.budget.ok(); ++i) {
    parts.push_back(Part(call, ranges[i].first, ranges[i].second));
  }
  return Value::Sequence(kind, std::move(parts), call.budget);
}

// The first or last match of `needle` that lies wholly within `range`.
size_t Search(Side side, const Call& call, ByteRange range, std::string_view needle) {
  const std::string_view text = call.self.view().substr(range.first, range.second - range.first);
  const size_t found = side == Side::kLeft ? Find(text, needle) : text.rfind(needle);
  const size_t skipped = side == Side::kLeft ? found : text.size() - found;
  call.budget.SpendBytes(found == kNotFound ? text.size() : skipped);
  return found == kNotFound ? kNotFound : range.first + found;
}

// The bytes that the optional start and end, parameters 1 and 2, select.
ByteRange SearchRange(const Call& call) {
  const std::string_view text = call.self.view();
  const auto offset = [&](int64_t index) {
    call.budget.SpendBytes(text.size());
    return OffsetOfCharacter(text, index < 0 ? index + CountCharacters(text) : index);
  };
  const size_t begin = call.Has(1) ? offset(call[1].integer()) : 0;
  return {begin, std::max(begin, call.Has(2) ? offset(call[2].integer()) : text.size())};
}

template <Side kSide>
Result Strip(const Call& call) {
  const std::string_view text = call.self.view();
  const auto strips = [&](Character character, size_t offset) {
    if (!call.budget.SpendBytes(call.Has(0) ? call[0].text().size() : 0)) return false;
    if (!call.Has(0)) return IsSpace(character.code);
    return Find(call[0].view(), text.substr(offset, character.size)) != kNotFound;
  };
  size_t begin = 0;
  size_t end = text.size();
  while (kSide != Side::kRight && begin < end) {
    const Character character = CharacterAt(text, begin);
    if (!strips(character, begin)) break;
    begin += character.size;
  }
  while (kSide != Side::kLeft && begin < end) {
    const Character character = CharacterBefore(text, end);
    if (!strips(character, end - character.size)) break;
    end -= character.size;
  }
  return Part(call, begin, end);
}

// The first or last run of white space in `range`, which neither starts nor ends with any on that
// side. It is empty if there is none.
ByteRange FindSpace(Side side, std::string_view text, ByteRange range) {
  size_t offset = side == Side::kLeft ? range.first : range.second;
  if (side == Side::kLeft) {
    while (offset < range.second && SkipSpace(text, offset) == offset) {
      offset += CharacterAt(text, offset).size;
    }
    return {offset, SkipSpace(text, offset)};
  }
  while (offset > range.first && SkipSpaceBackward(text, offset) == offset) {
    offset -= CharacterBefore(text, offset).size;
  }
  return {SkipSpaceBackward(text, offset), offset};
}

template <Side kSide>
Result Split(const Call& call) {
  const std::string_view text = call.self.view();
  const bool at_space = !call.Has(0);
  if (!at_space && call[0].text().empty()) {
    return absl::InvalidArgumentError("cannot split at an empty separator");
  }
  ByteRange rest{0, text.size()};
  if (at_space && kSide == Side::kLeft) rest.first = SkipSpace(text, 0);
  if (at_space && kSide == Side::kRight) rest.second = SkipSpaceBackward(text, text.size());
  std::vector<ByteRange> parts;
  while (std::ssize(parts) != call.IntOr(1, -1) && call.budget.Spend(1)) {
    ByteRange gap;
    if (at_space) {
      gap = FindSpace(kSide, text, rest);
    } else if (const size_t found = Search(kSide, call, rest, call[0].view()); found != kNotFound) {
      gap = {found, found + call[0].text().size()};
    }
    if (gap.first == gap.second) break;
    const ByteRange before{rest.first, gap.first};
    const ByteRange after{gap.second, rest.second};
    parts.push_back(kSide == Side::kLeft ? before : after);
    rest = kSide == Side::kLeft ? after : before;
  }
  if (!at_space || rest.first < rest.second) parts.push_back(rest);
  if (kSide == Side::kRight) std::ranges::reverse(parts);
  return Parts(call, Kind::kList, parts);
}

Result SplitLines(const Call& call) {
  return Parts(call, Kind::kList, FindLines(call.self.view(), call.Flag(0), call.budget));
}

template <Side kSide>
Result Partition(const Call& call) {
  if (call[0].text().empty())
    return absl::InvalidArgumentError("cannot split at an empty separator");
  const size_t size = call.self.text().size();
  size_t begin = Search(kSide, call, {0, size}, call[0].view());
  size_t end = begin + call[0].text().size();
  if (begin == kNotFound) begin = end = kSide == Side::kLeft ? size : 0;
  return Parts(call, Kind::kTuple, {{0, begin}, {begin, end}, {end, size}});
}

template <Side kSide>
Result HasAffix(const Call& call) {
  const auto [begin, end] = SearchRange(call);
  const std::string_view text = call.self.view().substr(begin, end - begin);
  for (const Value& affix : call[0].kind() == Kind::kTuple ? call[0].items() : Items{call[0]}) {
    if (!affix.is_string()) return Unsupported("match the end of a string with", affix);
    if (!call.budget.SpendBytes(affix.text().size())) break;
    if (kSide == Side::kLeft ? text.starts_with(affix.view()) : text.ends_with(affix.view())) {
      return Value::Bool(true);
    }
  }
  return Value::Bool(false);
}

Result RemovePrefix(const Call& call) {
  if (!call.self.view().starts_with(call[0].view())) return call.self;
  return Part(call, call[0].text().size(), call.self.text().size());
}

Result RemoveSuffix(const Call& call) {
  if (!call.self.view().ends_with(call[0].view())) return call.self;
  return Part(call, 0, call.self.text().size() - call[0].text().size());
}

template <Side kSide, bool kMustExist>
Result FindIndex(const Call& call) {
  const size_t found = Search(kSide, call, SearchRange(call), call[0].view());
  if (found == kNotFound) {
    if (kMustExist) return absl::InvalidArgumentError("index() did not find the substring");
    return Value::Int(-1);
  }
  call.budget.SpendBytes(found);
  return Value::Int(CountCharacters(call.self.view().substr(0, found)));
}

// Where parameter 0 occurs in `range` without overlap: at most `limit` times, unless that is
// negative. An empty string occurs before every character and at the end.
std::vector<size_t> FindAll(const Call& call, ByteRange range, int64_t limit) {
  const std::string_view needle = call[0].view();
  std::vector<size_t> matches;
  while (std::ssize(matches) != limit && call.budget.ok()) {
    const size_t found = Search(Side::kLeft, call, range, needle);
    if (found == kNotFound) break;
    matches.push_back(found);
    if (found == range.second) break;
    range.first =
        found + (needle.empty() ? CharacterAt(call.self.view(), found).size : needle.size());
  }
  return matches;
}

Result Count(const Call& call) {
  return Value::Int(std::ssize(FindAll(call, SearchRange(call), -1)));
}

Result Replace(const Call& call) {
  const Text& text = call.self.text();
  TextBuilder out(call.budget);
  size_t copied = 0;
  for (const size_t match : FindAll(call, {0, text.size()}, call.IntOr(2, -1))) {
    out.Append(text, copied, match);
    out.Append(call[1].text());
    copied = match + call[0].text().size();
  }
  out.Append(text, copied, text.size());
  return Value::String(out.Finish());
}

Result Join(const Call& call) {
  ABSL_ASSIGN_OR_RETURN(const Value parts, Iterate(call[0], call.budget));
  TextBuilder out(call.budget);
  for (const Value& part : parts.items()) {
    if (!part.is_string()) return Unsupported("join", part);
    if (&part != parts.items().data()) out.Append(call.self.text());
    out.Append(part.text());
  }
  return Value::String(out.Finish());
}

Result Format(const Call& call) {
  return FormatBraces(call.self.text(), call.arguments, call.budget);
}

template <Case kCase>
Result Recase(const Call& call) {
  return Value::String(ChangeCase(call.self.text(), kCase, call.budget), call.self.kind());
}

// Fills on `kSide` up to a width.
template <Side kSide>
Result Pad(const Call& call) {
  const Value fill = call.Or(1, Value::String(" "));
  if (CountCharacters(fill.view()) != 1) {
    return absl::InvalidArgumentError("the fill must be one character");
  }
  const int64_t width = std::max<int64_t>(call[0].integer(), 0);
  const int64_t padding = std::max<int64_t>(0, width - CountCharacters(call.self.view()));
  int64_t before = kSide == Side::kLeft ? padding : 0;
  // Python puts an odd character of padding on the left when the width is odd too.
  if (kSide == Side::kBoth) before = padding / 2 + (padding & width & 1);
  TextBuilder out(call.budget);
  out.AppendRepeated(fill.text(), before);
  out.Append(call.self.text());
  out.AppendRepeated(fill.text(), padding - before);
  return Value::String(out.Finish());
}

Result ZeroFill(const Call& call) {
  const Text& text = call.self.text();
  const size_t sign = text.view().starts_with('-') || text.view().starts_with('+') ? 1 : 0;
  TextBuilder out(call.budget);
  out.Append(text, 0, sign);
  out.AppendRepeated(Text("0"),
                     std::max<int64_t>(call[0].integer(), 0) - CountCharacters(text.view()));
  out.Append(text, sign, text.size());
  return Value::String(out.Finish());
}

bool AnyCharacter(const Call& call, bool (*predicate)(char32_t), bool outcome) {
  const std::string_view text = call.self.view();
  for (size_t offset = 0; offset < text.size() && call.budget.Spend(1);) {
    const Character character = CharacterAt(text, offset);
    if (predicate(character.code) == outcome) return true;
    offset += character.size;
  }
  return false;
}

template <bool (*kPredicate)(char32_t)>
Result ConsistsOf(const Call& call) {
  return Value::Bool(call.self.IsTrue() && !AnyCharacter(call, kPredicate, false));
}

template <bool (*kWanted)(char32_t), bool (*kOpposite)(char32_t)>
Result IsInCase(const Call& call) {
  return Value::Bool(AnyCharacter(call, kWanted, true) && !AnyCharacter(call, kOpposite, true));
}

bool IsAlphaOrDigit(char32_t code) { return IsAlpha(code) || IsDigit(code); }

constexpr Builtin kStringMethods[] = {
    {"capitalize", "", Recase<Case::kCapitalized>},
    {"center", "width:int fillchar:str?", Pad<Side::kBoth>},
    {"count", "sub:str start:int? end:int?", Count},
    {"endswith", "suffix start:int? end:int?", HasAffix<Side::kRight>},
    {"find", "sub:str start:int? end:int?", FindIndex<Side::kLeft, false>},
    {"format", "*", Format},
    {"index", "sub:str start:int? end:int?", FindIndex<Side::kLeft, true>},
    {"isalnum", "", ConsistsOf<IsAlphaOrDigit>},
    {"isalpha", "", ConsistsOf<IsAlpha>},
    {"isdecimal", "", ConsistsOf<IsDigit>},
    {"isdigit", "", ConsistsOf<IsDigit>},
    {"islower", "", IsInCase<IsLower, IsUpper>},
    {"isspace", "", ConsistsOf<IsSpace>},
    {"isupper", "", IsInCase<IsUpper, IsLower>},
    {"join", "iterable", Join},
    {"ljust", "width:int fillchar:str?", Pad<Side::kRight>},
    {"lower", "", Recase<Case::kLower>},
    {"lstrip", "chars:str?", Strip<Side::kLeft>},
    {"partition", "sep:str", Partition<Side::kLeft>},
    {"removeprefix", "prefix:str", RemovePrefix},
    {"removesuffix", "suffix:str", RemoveSuffix},
    {"replace", "old:str new:str count:int?", Replace},
    {"rfind", "sub:str start:int? end:int?", FindIndex<Side::kRight, false>},
    {"rindex", "sub:str start:int? end:int?", FindIndex<Side::kRight, true>},
    {"rjust", "width:int fillchar:str?", Pad<Side::kLeft>},
    {"rpartition", "sep:str", Partition<Side::kRight>},
    {"rsplit", "sep:str? maxsplit:int?", Split<Side::kRight>},
    {"rstrip", "chars:str?", Strip<Side::kRight>},
    {"split", "sep:str? maxsplit:int?", Split<Side::kLeft>},
    {"splitlines", "keepends?", SplitLines},
    {"startswith", "prefix start:int? end:int?", HasAffix<Side::kLeft>},
    {"strip", "chars:str?", Strip<Side::kBoth>},
    {"title", "", Recase<Case::kTitle>},
    {"upper", "", Recase<Case::kUpper>},
    {"zfill", "width:int", ZeroFill},
};

}  // namespace

const Builtin* FindStringMethod(std::string_view name) { return FindBuiltin(kStringMethods, name); }

}  // namespace baton::jinja
