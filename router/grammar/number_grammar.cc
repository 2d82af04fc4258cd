#include "router/grammar/number_grammar.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/numeric/int128.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace baton {
namespace {

using Bound = NumberRange::Bound;
using Integer = absl::int128;

constexpr int kMaxWholeDigits = 20;
constexpr int kExactDigits = std::numeric_limits<double>::digits10;

constexpr char kAnyInteger[] = R"("-"? ("0" | [1-9] [0-9]{0,19}))";
constexpr char kAnyFraction[] = R"(("." [0-9]{1,20})? ([eE] [+\-]? [0-9]{1,2})?)";

Integer PowerOfTen(int exponent) { return exponent == 0 ? 1 : 10 * PowerOfTen(exponent - 1); }

// A bound that is not negative, times 10 ^ decimals: its whole part, and whether that is all of it.
// A fraction counts as the shortest decimal that reads as it, which is what its author wrote.
std::pair<Integer, bool> Scale(NumberRange::Number value, int decimals) {
  value = std::min(value, static_cast<NumberRange::Number>(PowerOfTen(kMaxWholeDigits)));
  Integer scaled(std::floor(value));
  std::string_view fraction;
  std::array<char, 400> text = {};  // The least double has 324 decimals.
  if (value != std::floor(value)) {
    const auto written = std::to_chars(text.data(), text.data() + text.size(),
                                       static_cast<double>(value), std::chars_format::fixed);
    fraction = std::string_view(text.data(), written.ptr);
    fraction.remove_prefix(fraction.find('.') + 1);
  }
  for (int place = 0; place < decimals; ++place) {
    scaled = 10 * scaled + (place < std::ssize(fraction) ? fraction[place] - '0' : 0);
  }
  return {scaled, std::ssize(fraction) <= decimals};
}

// The numbers from `low` to `high`, which have equally many digits, `num_whole` of them before the
// point. A number may stop anywhere after those, and then counts as padded with zeros.
class DigitWriter {
 public:
  DigitWriter(std::string low, std::string high, int num_whole, RuleSet& rules)
      : low_(std::move(low)), high_(std::move(high)), num_whole_(num_whole), rules_(rules) {}

  // From `place` on. The flags say whether the digits before it equal a limit's.
  std::string Write(int place, bool at_low, bool at_high) {
    at_low = at_low && low_.find_first_not_of('0', place) != std::string::npos;
    at_high = at_high && high_.find_first_not_of('9', place) != std::string::npos;
    if (!at_low && !at_high) return WriteAny(place);

    char first = at_low ? low_[place] : '0';
    char last = at_high ? high_[place] : '9';
    std::vector<std::string> ways;
    const auto add = [&](char32_t from, char32_t to, bool stays_low, bool stays_high) {
      ways.push_back(
          absl::StrCat(ebnf::AnyOf({{from, to}}), " ", Write(place + 1, stays_low, stays_high)));
    };
    if (first == last) {
      add(first, last, at_low, at_high);
    } else {
      if (at_low) add(first, first, true, false);
      if (at_high) add(last, last, false, true);
      first += at_low;
      last -= at_high;
      if (first <= last) add(first, last, false, false);
    }
    const std::string rest = (place == num_whole_ ? R"("." )" : "") + ebnf::Choice(ways);
    return place >= num_whole_ && !at_low ? ebnf::Optional(rest) : rest;
  }

 private:
  std::string WriteAny(int place) {
    const int num_left = static_cast<int>(low_.size()) - std::max(place, num_whole_);
    if (place > num_whole_) return rules_.Add(ebnf::Repeat("[0-9]", 0, num_left));
    std::string text = ebnf::Repeat("[0-9]", num_whole_ - place, num_whole_ - place);
    if (num_left == 0) return text;
    const std::string fraction = R"("." )" + ebnf::Repeat("[0-9]", 1, num_left);
    return absl::StrCat(text, " ", rules_.Add(ebnf::Optional(fraction)));
  }

  const std::string low_;
  const std::string high_;
  const int num_whole_;
  RuleSet& rules_;
};

// Adds an expression for each length of the whole part. `low` is not negative.
void AddMagnitudes(std::string_view sign, Bound low, Bound high, bool integer, RuleSet& rules,
                   std::vector<std::string>& ways) {
  if (high.value < 0) return;
  for (int num_whole = 1; num_whole <= kMaxWholeDigits; ++num_whole) {
    const int decimals = integer ? 0 : std::max(0, kExactDigits - num_whole);
    const int width = num_whole + decimals;
    auto [first, first_is_exact] = Scale(low.value, decimals);
    auto [last, last_is_exact] = Scale(high.value, decimals);
    if (!first_is_exact || low.exclusive) ++first;
    if (last_is_exact && high.exclusive) --last;
    if (num_whole > 1) first = std::max(first, PowerOfTen(width - 1));
    last = std::min(last, PowerOfTen(width) - 1);
    if (first > last) continue;
    DigitWriter writer(absl::StrFormat("%0*d", width, first), absl::StrFormat("%0*d", width, last),
                       num_whole, rules);
    ways.push_back(absl::StrCat(sign, writer.Write(0, true, true)));
  }
}

}  // namespace

void NumberRange::RaiseLow(Bound bound) {
  if (bound.value > low.value || (bound.value == low.value && bound.exclusive)) low = bound;
}

void NumberRange::LowerHigh(Bound bound) {
  if (bound.value < high.value || (bound.value == high.value && bound.exclusive)) high = bound;
}

bool NumberRange::Contains(Number value) const {
  return (low.exclusive ? value > low.value : value >= low.value) &&
         (high.exclusive ? value < high.value : value <= high.value);
}

std::optional<std::string> WriteNumber(const NumberRange& range, bool integer, RuleSet& rules) {
  if (std::isinf(range.low.value) && std::isinf(range.high.value)) {
    return rules.Add(integer ? kAnyInteger : absl::StrCat(kAnyInteger, " ", kAnyFraction));
  }
  NumberRange positive = range;
  positive.RaiseLow({0});
  NumberRange negative = {.low = {-range.high.value, range.high.exclusive},
                          .high = {-range.low.value, range.low.exclusive}};
  negative.RaiseLow({0, true});
  std::vector<std::string> ways;
  AddMagnitudes("", positive.low, positive.high, integer, rules, ways);
  AddMagnitudes(R"("-" )", negative.low, negative.high, integer, rules, ways);
  if (ways.empty()) return std::nullopt;
  return rules.Add(ebnf::Choice(ways));
}

}  // namespace baton
