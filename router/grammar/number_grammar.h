// The grammar of the JSON numbers in a range. Pure.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <string>

#include "router/grammar/ebnf.h"

namespace baton {

struct NumberRange {
  // It holds every double and every 64-bit integer exactly.
  using Number = long double;
  static constexpr Number kInfinity = std::numeric_limits<Number>::infinity();

  struct Bound {
    Number value = 0;
    bool exclusive = false;
  };

  void RaiseLow(Bound bound);
  void LowerHigh(Bound bound);
  bool Contains(Number value) const;

  Bound low = {-kInfinity};
  Bound high = {kInfinity};
};

// An expression, or nothing if no number is left. Numbers have at most 20 digits before the point.
// Under a bound they have no exponent, and a fraction only within 15 digits, so that rounding to a
// double takes none across it.
std::optional<std::string> WriteNumber(const NumberRange& range, bool integer, RuleSet& rules);

}  // namespace baton
