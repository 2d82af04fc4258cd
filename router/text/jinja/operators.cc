#include "router/text/jinja/operators.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <string_view>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "router/text/jinja/builtins.h"
#include "router/text/jinja/format.h"
#include "router/text/jinja/printer.h"

namespace baton::jinja {
namespace {

absl::Status Mismatch(std::string_view action, const Value& left, const Value& right) {
  if (left.is_undefined()) return Unsupported(action, left);
  if (right.is_undefined()) return Unsupported(action, right);
  return absl::InvalidArgumentError(
      absl::StrCat("cannot ", action, " '", left.TypeName(), "' and '", right.TypeName(), "'"));
}

bool IsListOrTuple(const Value& value) {
  return value.kind() == Kind::kList || value.kind() == Kind::kTuple;
}

bool FitsInt(__int128_t number) { return number == static_cast<int64_t>(number); }

// `op` is arithmetic, but not a true division or a negative power, and no divisor is zero.
Result IntegerArithmetic(Operator op, __int128_t left, __int128_t right) {
  __int128_t result = 1;
  if (op == Operator::kAdd) {
    result = left + right;
  } else if (op == Operator::kSubtract) {
    result = left - right;
  } else if (op == Operator::kMultiply) {
    result = left * right;
  } else if (op == Operator::kPower) {
    // Any base but -1, 0 and 1 overflows within 64 rounds, and for those only parity matters.
    const __int128_t rounds = std::min<__int128_t>(right, 64 + right % 2);
    for (int i = 0; i < rounds && FitsInt(result); ++i) result *= left;
  } else {
    const bool rounded_up = left % right != 0 && (left < 0) != (right < 0);
    const __int128_t quotient = left / right - (rounded_up ? 1 : 0);
    result = op == Operator::kModulo ? left - quotient * right : quotient;
  }
  if (!FitsInt(result)) return absl::InvalidArgumentError("an integer overflows 64 bits");
  return Value::Int(static_cast<int64_t>(result));
}

double FloatArithmetic(Operator op, double left, double right) {
  if (op == Operator::kAdd) return left + right;
  if (op == Operator::kSubtract) return left - right;
  if (op == Operator::kMultiply) return left * right;
  if (op == Operator::kDivide) return left / right;
  if (op == Operator::kPower) return std::pow(left, right);
  double remainder = std::fmod(left, right);
  if (remainder != 0 && (remainder < 0) != (right < 0)) remainder += right;
  if (op == Operator::kModulo) return std::copysign(remainder, right);
  return std::round((left - remainder) / right);
}

Result Arithmetic(Operator op, const Value& left, const Value& right) {
  if (!left.is_number() || !right.is_number()) {
    return Mismatch(op == Operator::kAdd ? "add" : "do arithmetic on", left, right);
  }
  const bool divides =
      op == Operator::kDivide || op == Operator::kFloorDivide || op == Operator::kModulo;
  const bool inverts = op == Operator::kPower && right.number() < 0;
  if ((divides && right.number() == 0) || (inverts && left.number() == 0)) {
    return absl::InvalidArgumentError("division by zero");
  }
  if (left.is_integer() && right.is_integer() && op != Operator::kDivide && !inverts) {
    return IntegerArithmetic(op, left.integer(), right.integer());
  }
  return Value::Float(FloatArithmetic(op, left.number(), right.number()));
}

Value Concatenate(const Value& left, const Value& right, Kind kind, Budget& budget) {
  TextBuilder out(budget);
  Print(left, out);
  Print(right, out);
  return Value::String(out.Finish(), kind);
}

Result Add(const Value& left, const Value& right, Budget& budget) {
  if (left.kind() == Kind::kString && right.kind() == Kind::kString) {
    return Concatenate(left, right, Kind::kString, budget);
  }
  if (left.is_string() && right.is_string()) {
    return Concatenate(EscapeHtml(left, budget), EscapeHtml(right, budget), Kind::kMarkup, budget);
  }
  if (IsListOrTuple(left) && left.kind() == right.kind()) {
    Items items = left.items();
    items.insert(items.end(), right.items().begin(), right.items().end());
    return Value::Sequence(left.kind(), std::move(items), budget);
  }
  return Arithmetic(Operator::kAdd, left, right);
}

Result Multiply(const Value& left, const Value& right, Budget& budget) {
  if (left.is_integer() && (right.is_string() || IsListOrTuple(right))) {
    return Multiply(right, left, budget);
  }
  if (left.is_string() && right.is_integer()) {
    TextBuilder out(budget);
    out.AppendRepeated(left.text(), right.integer());
    return Value::String(out.Finish());
  }
  if (IsListOrTuple(left) && right.is_integer()) {
    Items items;
    for (int64_t i = 0; i < right.integer() && budget.Spend(1 + left.items().size()); ++i) {
      items.insert(items.end(), left.items().begin(), left.items().end());
    }
    return Value::Sequence(left.kind(), std::move(items), budget);
  }
  return Arithmetic(Operator::kMultiply, left, right);
}

absl::StatusOr<bool> Contains(const Value& container, const Value& item, Budget& budget) {
  if (container.is_undefined()) return false;
  if (container.is_dict()) return container.dict().Find(item, budget) != nullptr;
  if (container.has_items()) {
    return std::ranges::any_of(container.items(),
                               [&](const Value& other) { return Equal(item, other, budget); });
  }
  if (!container.is_string()) return Unsupported("search in", container);
  if (!item.is_string()) return Unsupported("search a string for", item);
  budget.SpendBytes(container.text().size());
  return Find(container.view(), item.view()) != std::string_view::npos;
}

absl::StatusOr<bool> Compare(Operator op, const Value& left, const Value& right, Budget& budget) {
  if (op == Operator::kEqual) return Equal(left, right, budget);
  if (op == Operator::kNotEqual) return !Equal(left, right, budget);
  if (op == Operator::kIn || op == Operator::kNotIn) {
    ABSL_ASSIGN_OR_RETURN(const bool found, Contains(right, left, budget));
    return found == (op == Operator::kIn);
  }
  const bool ascending = op == Operator::kLess || op == Operator::kLessOrEqual;
  const bool or_equal = op == Operator::kLessOrEqual || op == Operator::kGreaterOrEqual;
  ABSL_ASSIGN_OR_RETURN(const bool strictly,
                        ascending ? Less(left, right, budget) : Less(right, left, budget));
  return strictly || (or_equal && Equal(left, right, budget));
}

Value LoopAttribute(const Value& loop, const Value& attribute) {
  const std::string_view name = attribute.view();
  const int64_t index = loop.integer();
  const int64_t length = std::ssize(loop.items());
  if (name == "index0") return Value::Int(index);
  if (name == "index") return Value::Int(index + 1);
  if (name == "first") return Value::Bool(index == 0);
  if (name == "last") return Value::Bool(index + 1 == length);
  if (name == "length") return Value::Int(length);
  if (name == "revindex") return Value::Int(length - index);
  if (name == "revindex0") return Value::Int(length - index - 1);
  if (name == "depth") return Value::Int(1);
  if (name == "depth0") return Value::Int(0);
  if (name == "previtem" && index > 0) return loop.items()[index - 1];
  if (name == "nextitem" && index + 1 < length) return loop.items()[index + 1];
  return BindMethod(loop, attribute);
}

// The elements at `start`, `start + step` and so on, `count` in all.
struct Stride {
  int64_t start = 0;
  int64_t step = 1;
  int64_t count = 0;
};

Stride ResolveSlice(int64_t length, const Value& start, const Value& stop, int64_t step) {
  // Going backward, the bounds run from the last element to just before the first.
  const int64_t lowest = step > 0 ? 0 : -1;
  const int64_t highest = length + lowest;
  const auto resolve = [&](const Value& bound, int64_t fallback) {
    if (bound.is_none()) return fallback;
    return std::clamp(bound.integer() + (bound.integer() < 0 ? length : 0), lowest, highest);
  };
  const int64_t first = resolve(start, step > 0 ? lowest : highest);
  const int64_t end = resolve(stop, step > 0 ? highest : lowest);
  step = std::clamp(step, -length - 1, length + 1);
  return {first, step, std::max<int64_t>(0, (end - first + step - (step > 0 ? 1 : -1)) / step)};
}

Value Characters(const Value& string, int64_t start, int64_t count, Budget& budget) {
  const size_t begin = OffsetOfCharacter(string.view(), start);
  const size_t end = begin + OffsetOfCharacter(string.view().substr(begin), count);
  return Value::String(Substring(string.text(), begin, end, budget));
}

}  // namespace

Result Apply(Operator op, const Value& left, const Value& right, Budget& budget) {
  if (op == Operator::kAdd) return Add(left, right, budget);
  if (op == Operator::kMultiply) return Multiply(left, right, budget);
  if (op == Operator::kConcatenate) return Concatenate(left, right, Kind::kString, budget);
  if (op == Operator::kModulo && left.is_string()) return FormatPercent(left.text(), right, budget);
  if (op < Operator::kEqual) return Arithmetic(op, left, right);
  ABSL_ASSIGN_OR_RETURN(const bool holds, Compare(op, left, right, budget));
  return Value::Bool(holds);
}

absl::StatusOr<bool> Less(const Value& left, const Value& right, Budget& budget) {
  if (!budget.Spend(1)) return budget.status();
  if (left.is_integer() && right.is_integer()) return left.integer() < right.integer();
  if (left.is_number() && right.is_number()) return left.number() < right.number();
  if (left.is_string() && right.is_string()) {
    // The order of UTF-8 bytes is that of the code points.
    budget.SpendBytes(std::min(left.text().size(), right.text().size()));
    return left.view() < right.view();
  }
  if (!IsListOrTuple(left) || left.kind() != right.kind()) return Mismatch("order", left, right);
  const auto [a, b] = std::ranges::mismatch(
      left.items(), right.items(),
      [&](const Value& first, const Value& second) { return Equal(first, second, budget); });
  if (b == right.items().end()) return false;
  if (a == left.items().end()) return true;
  return Less(*a, *b, budget);
}

Result GetAttribute(const Value& object, const Value& name) {
  if (object.is_undefined()) return Unsupported("look into", object);
  if (object.kind() == Kind::kLoop) return LoopAttribute(object, name);
  if (object.kind() == Kind::kNamespace) {
    const Value* attribute = object.attributes().Find(name.view());
    return attribute != nullptr ? *attribute : Value::Undefined(name);
  }
  Value method = BindMethod(object, name);
  if (object.is_dict() && method.kind() == Kind::kUndefined) {
    if (const Value* item = object.dict().Find(name.view())) return *item;
  }
  return method;
}

Result GetItem(const Value& object, const Value& key, Budget& budget) {
  if (object.is_undefined()) return Unsupported("look into", object);
  if (object.is_dict()) {
    if (const Value* item = object.dict().Find(key, budget)) return *item;
  } else if (key.is_integer() && (object.is_string() || object.has_subscripts())) {
    ABSL_ASSIGN_OR_RETURN(const int64_t length, Length(object, budget));
    const int64_t index = key.integer() + (key.integer() < 0 ? length : 0);
    if (index >= 0 && index < length) {
      return object.is_string() ? Characters(object, index, 1, budget) : object.items()[index];
    }
  }
  if (key.is_string()) return GetAttribute(object, key);
  return Value::Undefined(key.is_integer() ? Value::String(absl::StrCat("[", key.integer(), "]"))
                                           : key);
}

Result GetSlice(const Value& object, const Value& start, const Value& stop, const Value& step,
                Budget& budget) {
  if (!object.is_string() && !object.has_subscripts()) return Unsupported("slice", object);
  for (const Value* part : {&start, &stop, &step}) {
    if (!part->is_integer() && !part->is_none()) return Unsupported("slice with", *part);
  }
  if (!step.is_none() && step.integer() == 0) {
    return absl::InvalidArgumentError("the step of a slice must not be zero");
  }
  ABSL_ASSIGN_OR_RETURN(const int64_t length, Length(object, budget));
  const Stride stride = ResolveSlice(length, start, stop, step.is_none() ? 1 : step.integer());
  if (object.is_string() && stride.step == 1) {
    return Characters(object, stride.start, stride.count, budget);
  }

  ABSL_ASSIGN_OR_RETURN(const Value all, Iterate(object, budget));
  ABSL_RETURN_IF_ERROR(budget.status());
  Items chosen;
  chosen.reserve(stride.count);
  for (int64_t i = 0; i < stride.count; ++i) {
    chosen.push_back(all.items()[stride.start + i * stride.step]);
  }
  if (!object.is_string()) return Value::Sequence(object.kind(), std::move(chosen), budget);
  TextBuilder out(budget);
  for (const Value& character : chosen) out.Append(character.text());
  return Value::String(out.Finish());
}

}  // namespace baton::jinja
