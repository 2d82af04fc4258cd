// Jinja's tests: the predicates that follow `is`, and that `select` and its kin name.
#include <string_view>

#include "absl/status/status_macros.h"
#include "router/text/jinja/builtins.h"
#include "router/text/jinja/operators.h"
#include "router/text/jinja/printer.h"

namespace baton::jinja {
namespace {

template <Kind kKind>
Result IsKind(const Call& call) {
  return Value::Bool(call.self.kind() == kKind);
}

template <bool (Value::*kPredicate)() const, bool kOutcome = true>
Result Satisfies(const Call& call) {
  return Value::Bool((call.self.*kPredicate)() == kOutcome);
}

template <bool kValue>
Result IsBool(const Call& call) {
  return Value::Bool(call.self.IsSameAs(Value::Bool(kValue)));
}

template <Operator kOperator>
Result Compares(const Call& call) {
  return Apply(kOperator, call.self, call[0], call.budget);
}

// An undefined value acts as an empty sequence, and calling it is an error of its own.
Result IsSequence(const Call& call) {
  const Value& value = call.self;
  return Value::Bool(value.is_undefined() || value.is_string() || value.is_dict() ||
                     value.has_subscripts());
}

Result IsIterable(const Call& call) {
  return call.self.has_items() ? Value::Bool(true) : IsSequence(call);
}

Result IsCallable(const Call& call) {
  return Value::Bool(call.self.is_undefined() || call.self.kind() >= Kind::kLoop);
}

Result HasRemainder(const Call& call, const Value& divisor, int remainder) {
  ABSL_ASSIGN_OR_RETURN(const Value actual,
                        Apply(Operator::kModulo, call.self, divisor, call.budget));
  return Value::Bool(Equal(actual, Value::Int(remainder), call.budget));
}

Result TextSatisfies(const Call& call, std::string_view method) {
  return Invoke(*FindStringMethod(method), ToString(call.self, call.budget), {}, call.context);
}

Result IsSameAs(const Call& call) { return Value::Bool(call.self.IsSameAs(call[0])); }

constexpr Builtin kTests[] = {
    {"defined", "", Satisfies<&Value::is_undefined, false>},
    {"undefined", "", Satisfies<&Value::is_undefined>},
    {"none", "", IsKind<Kind::kNone>},
    {"boolean", "", IsKind<Kind::kBool>},
    {"true", "", IsBool<true>},
    {"false", "", IsBool<false>},
    {"integer", "", IsKind<Kind::kInt>},
    {"float", "", IsKind<Kind::kFloat>},
    {"number", "", Satisfies<&Value::is_number>},
    {"string", "", Satisfies<&Value::is_string>},
    {"escaped", "", IsKind<Kind::kMarkup>},
    {"mapping", "", IsKind<Kind::kDict>},
    {"sequence", "", IsSequence},
    {"iterable", "", IsIterable},
    {"callable", "", IsCallable},
    {"sameas", "other", IsSameAs},
    {"lower", "", [](const Call& call) { return TextSatisfies(call, "islower"); }},
    {"upper", "", [](const Call& call) { return TextSatisfies(call, "isupper"); }},
    {"even", "", [](const Call& call) { return HasRemainder(call, Value::Int(2), 0); }},
    {"odd", "", [](const Call& call) { return HasRemainder(call, Value::Int(2), 1); }},
    {"divisibleby", "num", [](const Call& call) { return HasRemainder(call, call[0], 0); }},
    {"in", "seq", Compares<Operator::kIn>},
    {"==", "other", Compares<Operator::kEqual>},
    {"eq", "other", Compares<Operator::kEqual>},
    {"equalto", "other", Compares<Operator::kEqual>},
    {"!=", "other", Compares<Operator::kNotEqual>},
    {"ne", "other", Compares<Operator::kNotEqual>},
    {"<", "other", Compares<Operator::kLess>},
    {"lt", "other", Compares<Operator::kLess>},
    {"lessthan", "other", Compares<Operator::kLess>},
    {"<=", "other", Compares<Operator::kLessOrEqual>},
    {"le", "other", Compares<Operator::kLessOrEqual>},
    {">", "other", Compares<Operator::kGreater>},
    {"gt", "other", Compares<Operator::kGreater>},
    {"greaterthan", "other", Compares<Operator::kGreater>},
    {">=", "other", Compares<Operator::kGreaterOrEqual>},
    {"ge", "other", Compares<Operator::kGreaterOrEqual>},
};

}  // namespace

const Builtin* FindTest(std::string_view name) { return FindBuiltin(kTests, name); }

}  // namespace baton::jinja
