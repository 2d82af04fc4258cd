// Python's operators, attributes, subscripts and slices on template values. Safe from any thread.
#pragma once

#include "absl/status/statusor.h"
#include "router/text/jinja/budget.h"
#include "router/text/jinja/value.h"

namespace baton::jinja {

enum class Operator {
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kFloorDivide,
  kModulo,
  kPower,
  // `~`, which joins the text of any two values.
  kConcatenate,
  kEqual,
  kNotEqual,
  kLess,
  kLessOrEqual,
  kGreater,
  kGreaterOrEqual,
  kIn,
  kNotIn,
};

// Integers have 64 bits here, and overflow is an error.
absl::StatusOr<Value> Apply(Operator op, const Value& left, const Value& right, Budget& budget);

// `left < right`.
absl::StatusOr<bool> Less(const Value& left, const Value& right, Budget& budget);

// `object.name` prefers a method to a key, and `object[key]` a key to a method. What is missing is
// undefined; only looking into an undefined object is an error.
absl::StatusOr<Value> GetAttribute(const Value& object, const Value& name);
absl::StatusOr<Value> GetItem(const Value& object, const Value& key, Budget& budget);

// `object[start:stop:step]`, where None stands for a part that is left out.
absl::StatusOr<Value> GetSlice(const Value& object, const Value& start, const Value& stop,
                               const Value& step, Budget& budget);

}  // namespace baton::jinja
