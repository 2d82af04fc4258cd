#include "router/text/jinja/evaluator.h"

#include <algorithm>
#include <memory>
#include <utility>
#include <variant>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "router/text/jinja/builtins.h"
#include "router/text/jinja/lexer.h"
#include "router/text/jinja/operators.h"
#include "router/text/jinja/printer.h"

namespace baton::jinja {

// The variables of a macro call, a block, or one round of a loop. An `if` has none of its own.
struct Scope {
  std::shared_ptr<Scope> parent;
  Dict variables;
};

struct Macro {
  const MacroDefinition* definition;
  // Weak, because that scope holds the macro.
  std::weak_ptr<Scope> scope;
};

namespace {

using Type = Expression::Type;
using ScopePtr = std::shared_ptr<Scope>;

ScopePtr ScopeWithin(const ScopePtr& parent) { return std::make_shared<Scope>(Scope{parent}); }

Value CloseOver(const MacroDefinition& definition, const ScopePtr& scope) {
  return Value::Closure(std::make_shared<Macro>(Macro{&definition, scope}));
}

Value Lookup(const Value& name, const Scope& innermost) {
  for (const Scope* scope = &innermost; scope != nullptr; scope = scope->parent.get()) {
    if (const Value* value = scope->variables.Find(name.view())) return *value;
  }
  const Builtin* global = FindGlobal(name.view());
  return global != nullptr ? Value::Function(*global, {}) : Value::Undefined(name);
}

class Evaluator {
 public:
  Evaluator(const Limits& limits, absl::Time now) : context_{Budget(limits), now} {}

  absl::StatusOr<Text> Render(const Body& body, const Dict& variables) {
    TextBuilder out(budget_);
    const absl::Status status =
        Run(body, std::make_shared<Scope>(Scope{nullptr, variables}), out).status();
    if (status.ok()) return out.Finish();
    return context_.raised ? status : ErrorAtLine(error_line_, status.message());
  }

 private:
  // Every statement and expression passes through here, to be counted and blamed for its errors.
  template <typename Action>
  auto Step(int line, Action action) -> decltype(action()) {
    if (const int limit = budget_.limits().max_recursion; ++depth_ > limit) {
      budget_.Fail(absl::StrCat("recursion goes more than ", limit, " levels deep"));
    }
    auto result = budget_.Spend(1) ? action() : budget_.status();
    --depth_;
    if (!budget_.ok()) result = budget_.status();
    if (!result.ok() && error_line_ == 0) error_line_ = line;
    return result;
  }

  absl::StatusOr<Flow> Run(const Body& body, const ScopePtr& scope, TextBuilder& out) {
    for (const Statement& statement : body) {
      absl::StatusOr<Flow> flow = Step(statement.line, [&] {
        return std::visit([&](const auto& node) { return Execute(node, scope, out); },
                          statement.node);
      });
      if (!flow.ok() || *flow != Flow::kNext) return flow;
    }
    return Flow::kNext;
  }

  static absl::StatusOr<Flow> Execute(Flow jump, const ScopePtr& /*scope*/, TextBuilder& /*out*/) {
    return jump;
  }

  absl::StatusOr<Flow> Execute(const Output& node, const ScopePtr& scope, TextBuilder& out) {
    ABSL_ASSIGN_OR_RETURN(const Value value, Eval(node.value, *scope));
    Print(value, out);
    return Flow::kNext;
  }

  absl::StatusOr<Flow> Execute(const If& node, const ScopePtr& scope, TextBuilder& out) {
    for (const If::Branch& branch : node.branches) {
      ABSL_ASSIGN_OR_RETURN(const Value condition, Eval(branch.condition, *scope));
      if (condition.IsTrue()) return Run(branch.body, scope, out);
    }
    return Flow::kNext;
  }

  absl::StatusOr<Flow> Execute(const For& node, const ScopePtr& scope, TextBuilder& out) {
    ABSL_ASSIGN_OR_RETURN(Value sequence, Eval(node.sequence, *scope));
    ABSL_ASSIGN_OR_RETURN(sequence, Iterate(sequence, budget_));
    // `loop` counts the elements that pass the condition, so it needs them all beforehand.
    // Otherwise each is tested in its turn, and the condition sees what the body has changed.
    const bool filter_first = node.condition.has_value() && node.mentions_loop;
    if (filter_first) {
      ABSL_ASSIGN_OR_RETURN(sequence, Filter(node, sequence, scope));
    }
    bool finished_a_round = false;
    for (size_t i = 0; i < sequence.items().size(); ++i) {
      const ScopePtr round = ScopeWithin(scope);
      ABSL_RETURN_IF_ERROR(Store(node.target, sequence.items()[i], *round));
      if (node.condition.has_value() && !filter_first) {
        ABSL_ASSIGN_OR_RETURN(const Value passes, Eval(*node.condition, *round));
        if (!passes.IsTrue()) continue;
      }
      round->variables.Set(loop_name_, Value::Loop(sequence, i), budget_);
      ABSL_ASSIGN_OR_RETURN(const Flow flow, Run(node.body, round, out));
      if (flow == Flow::kBreak) break;
      finished_a_round |= flow == Flow::kNext;
    }
    if (finished_a_round) return Flow::kNext;
    return Run(node.otherwise, ScopeWithin(scope), out);
  }

  Result Filter(const For& node, const Value& sequence, const ScopePtr& scope) {
    Scope trial{scope};
    Items passed;
    for (const Value& item : sequence.items()) {
      ABSL_RETURN_IF_ERROR(Store(node.target, item, trial));
      ABSL_ASSIGN_OR_RETURN(const Value passes, Eval(*node.condition, trial));
      if (passes.IsTrue()) passed.push_back(item);
    }
    return Value::Sequence(Kind::kList, std::move(passed), budget_);
  }

  absl::StatusOr<Flow> Execute(const Assign& node, const ScopePtr& scope, TextBuilder& /*out*/) {
    const bool may_accumulate =
        node.target.type == Type::kAttribute && node.value.type == Type::kArithmetic;
    ABSL_ASSIGN_OR_RETURN(const Value value,
                          may_accumulate ? Accumulate(node, *scope) : Eval(node.value, *scope));
    ABSL_RETURN_IF_ERROR(Store(node.target, value, *scope));
    return Flow::kNext;
  }

  // Templates build a text or a list with `set ns.all = ns.all + more`, which would be quadratic if
  // each round made a copy. Once the namespace has let go of the old value, it can grow in place.
  Result Accumulate(const Assign& node, Scope& scope) {
    ABSL_ASSIGN_OR_RETURN(Items terms, EvalOperands(node.value, scope));
    ABSL_RETURN_IF_ERROR(Store(node.target, Value(), scope));
    Value total = std::move(terms[0]);
    for (size_t i = 1; i < terms.size(); ++i) {
      const Operator op = node.value.operators[i - 1];
      if (op == Operator::kConcatenate) terms[i] = ToString(terms[i], budget_);
      const bool joins = op == Operator::kAdd || op == Operator::kConcatenate;
      if (joins && total.AppendInPlace(terms[i], budget_)) continue;
      ABSL_ASSIGN_OR_RETURN(total, Apply(op, total, terms[i], budget_));
    }
    return total;
  }

  absl::StatusOr<Flow> Execute(const Capture& node, const ScopePtr& scope, TextBuilder& out) {
    TextBuilder captured(budget_);
    ABSL_ASSIGN_OR_RETURN(const Flow flow, Run(node.body, ScopeWithin(scope), captured));
    if (flow != Flow::kNext) return flow;
    captured_text_ = Value::String(captured.Finish());
    ABSL_ASSIGN_OR_RETURN(const Value value, Eval(node.value, *scope));
    if (node.target.has_value()) {
      ABSL_RETURN_IF_ERROR(Store(*node.target, value, *scope));
    } else {
      Print(value, out);
    }
    return Flow::kNext;
  }

  absl::StatusOr<Flow> Execute(const With& node, const ScopePtr& scope, TextBuilder& out) {
    const ScopePtr inner = ScopeWithin(scope);
    for (const Assign& assignment : node.assignments) {
      ABSL_ASSIGN_OR_RETURN(const Value value, Eval(assignment.value, *scope));
      ABSL_RETURN_IF_ERROR(Store(assignment.target, value, *inner));
    }
    return Run(node.body, inner, out);
  }

  absl::StatusOr<Flow> Execute(const MacroDefinition& node, const ScopePtr& scope,
                               TextBuilder& /*out*/) {
    scope->variables.Set(node.name, CloseOver(node, scope), budget_);
    return Flow::kNext;
  }

  absl::StatusOr<Flow> Execute(const CallBlock& node, const ScopePtr& scope, TextBuilder& out) {
    ABSL_ASSIGN_OR_RETURN(const Value callee, Eval(node.call.operands[0], *scope));
    if (callee.kind() != Kind::kMacro) return Unsupported("give a call block to", callee);
    ABSL_ASSIGN_OR_RETURN(Arguments arguments, EvalArguments(node.call, *scope));
    arguments.keywords.emplace_back(node.caller.name, CloseOver(node.caller, scope));
    ABSL_ASSIGN_OR_RETURN(const Value text, CallMacro(callee.macro(), arguments));
    Print(text, out);
    return Flow::kNext;
  }

  absl::Status Store(const Expression& target, const Value& value, Scope& scope) {
    if (target.type == Type::kName) {
      scope.variables.Set(target.value, value, budget_);
    } else if (target.type == Type::kAttribute) {
      const Value object = Lookup(target.operands[0].value, scope);
      if (object.kind() != Kind::kNamespace) return Unsupported("set an attribute of", object);
      object.attributes().Set(target.value, value, budget_);
    } else {
      ABSL_ASSIGN_OR_RETURN(const Value parts, Iterate(value, budget_));
      if (parts.items().size() != target.operands.size()) {
        return absl::InvalidArgumentError(absl::StrCat("cannot unpack ", parts.items().size(),
                                                       " values into ", target.operands.size()));
      }
      for (size_t i = 0; i < target.operands.size(); ++i) {
        ABSL_RETURN_IF_ERROR(Store(target.operands[i], parts.items()[i], scope));
      }
    }
    return budget_.status();
  }

  Result Eval(const Expression& node, const Scope& scope) {
    return Step(node.line, [&]() -> Result {
      switch (node.type) {
        case Type::kLiteral:
          return node.value;
        case Type::kName:
          return Lookup(node.value, scope);
        case Type::kCapturedText:
          return captured_text_;
        case Type::kList:
        case Type::kTuple:
        case Type::kDict:
        case Type::kItem:
        case Type::kSlice:
          return EvalFromAllOperands(node, scope);
        case Type::kAnd:
        case Type::kOr:
          return EvalJunction(node, scope);
        case Type::kArithmetic:
        case Type::kComparison:
          return EvalChain(node, scope);
        case Type::kConditional:
          return EvalConditional(node, scope);
        case Type::kAttribute:
        case Type::kNot:
        case Type::kSigned:
          return EvalUnary(node, scope);
        case Type::kCall:
        case Type::kFilter:
        case Type::kTest:
          return EvalCall(node, scope);
      }
      return Value();
    });
  }

  absl::StatusOr<Items> EvalOperands(const Expression& node, const Scope& scope) {
    Items values;
    values.reserve(node.operands.size());
    for (const Expression& operand : node.operands) {
      ABSL_ASSIGN_OR_RETURN(values.emplace_back(), Eval(operand, scope));
    }
    return values;
  }

  Result EvalFromAllOperands(const Expression& node, const Scope& scope) {
    ABSL_ASSIGN_OR_RETURN(Items values, EvalOperands(node, scope));
    if (node.type == Type::kItem) return GetItem(values[0], values[1], budget_);
    if (node.type == Type::kSlice) {
      return GetSlice(values[0], values[1], values[2], values[3], budget_);
    }
    if (node.type != Type::kDict) {
      const Kind kind = node.type == Type::kList ? Kind::kList : Kind::kTuple;
      return Value::Sequence(kind, std::move(values), budget_);
    }
    Dict dict;
    for (size_t i = 0; i < values.size(); i += 2) dict.Set(values[i], values[i + 1], budget_);
    return Value::Mapping(std::move(dict), budget_);
  }

  Result EvalJunction(const Expression& node, const Scope& scope) {
    Value value;
    for (const Expression& operand : node.operands) {
      ABSL_ASSIGN_OR_RETURN(value, Eval(operand, scope));
      if (value.IsTrue() == (node.type == Type::kOr)) break;
    }
    return value;
  }

  Result EvalChain(const Expression& node, const Scope& scope) {
    const bool compares = node.type == Type::kComparison;
    ABSL_ASSIGN_OR_RETURN(Value left, Eval(node.operands[0], scope));
    Value result;
    for (size_t i = 0; i < node.operators.size(); ++i) {
      ABSL_ASSIGN_OR_RETURN(const Value right, Eval(node.operands[i + 1], scope));
      ABSL_ASSIGN_OR_RETURN(result, Apply(node.operators[i], left, right, budget_));
      if (compares && !result.IsTrue()) break;
      left = compares ? right : result;
    }
    return result;
  }

  Result EvalConditional(const Expression& node, const Scope& scope) {
    ABSL_ASSIGN_OR_RETURN(const Value condition, Eval(node.operands[1], scope));
    return Eval(node.operands[condition.IsTrue() ? 0 : 2], scope);
  }

  Result EvalUnary(const Expression& node, const Scope& scope) {
    ABSL_ASSIGN_OR_RETURN(const Value operand, Eval(node.operands[0], scope));
    if (node.type == Type::kAttribute) return GetAttribute(operand, node.value);
    if (node.type == Type::kNot) return Value::Bool(!operand.IsTrue());
    if (!operand.is_number()) return Unsupported("put a sign before", operand);
    return Apply(Operator::kMultiply, operand, node.value, budget_);
  }

  Result EvalCall(const Expression& node, const Scope& scope) {
    ABSL_ASSIGN_OR_RETURN(const Value first, Eval(node.operands[0], scope));
    ABSL_ASSIGN_OR_RETURN(const Arguments arguments, EvalArguments(node, scope));
    if (node.type == Type::kFilter)
      return ApplyFilter(node.value.view(), first, arguments, context_);
    if (node.type == Type::kTest) return ApplyTest(node.value.view(), first, arguments, context_);
    if (first.kind() == Kind::kMacro) return CallMacro(first.macro(), arguments);
    if (first.kind() != Kind::kFunction) return Unsupported("call", first);
    return Invoke(first.builtin(), first.self(), arguments, context_);
  }

  absl::StatusOr<Arguments> EvalArguments(const Expression& node, const Scope& scope) {
    const size_t first_keyword = node.operands.size() - node.keywords.size();
    Arguments arguments;
    for (size_t i = 1; i < node.operands.size(); ++i) {
      ABSL_ASSIGN_OR_RETURN(Value value, Eval(node.operands[i], scope));
      if (i < first_keyword) {
        arguments.positional.push_back(std::move(value));
      } else {
        arguments.keywords.emplace_back(node.keywords[i - first_keyword], std::move(value));
      }
    }
    return arguments;
  }

  Result CallMacro(const Macro& macro, const Arguments& arguments) {
    const ScopePtr scope = ScopeWithin(macro.scope.lock());
    if (scope->parent == nullptr) {
      return absl::InvalidArgumentError("a macro is called after the block that defined it ended");
    }
    ABSL_RETURN_IF_ERROR(BindArguments(*macro.definition, arguments, scope->variables));
    for (const auto& [name, fallback] : macro.definition->parameters) {
      if (scope->variables.Find(name.view()) != nullptr) continue;
      Value value = Value::Undefined(name);
      if (fallback.has_value()) {
        ABSL_ASSIGN_OR_RETURN(value, Eval(*fallback, *scope));
      }
      scope->variables.Set(name, std::move(value), budget_);
    }
    TextBuilder out(budget_);
    ABSL_RETURN_IF_ERROR(Run(macro.definition->body, scope, out).status());
    return Value::String(out.Finish());
  }

  // Not inlined, so that its locals are no part of the frame of a recursive macro.
  [[gnu::noinline]] absl::Status BindArguments(const MacroDefinition& macro,
                                               const Arguments& arguments, Dict& variables) {
    const size_t num_named = std::min(arguments.positional.size(), macro.parameters.size());
    for (size_t i = 0; i < num_named; ++i) {
      variables.Set(macro.parameters[i].name, arguments.positional[i], budget_);
    }
    Items varargs(arguments.positional.begin() + num_named, arguments.positional.end());
    Dict kwargs;
    for (const auto& [name, value] : arguments.keywords) {
      const bool expected =
          name.view() == "caller" ||
          std::any_of(macro.parameters.begin() + num_named, macro.parameters.end(),
                      [&](const auto& parameter) { return Equal(parameter.name, name, budget_); });
      (expected ? variables : kwargs).Set(name, value, budget_);
    }
    if ((!varargs.empty() && !macro.mentions_varargs) ||
        (!kwargs.entries().empty() && !macro.mentions_kwargs)) {
      return absl::InvalidArgumentError(
          absl::StrCat(macro.name.view(), "() was given an argument that it does not take"));
    }
    if (macro.mentions_varargs) {
      variables.Set(Value::String("varargs"),
                    Value::Sequence(Kind::kTuple, std::move(varargs), budget_), budget_);
    }
    if (macro.mentions_kwargs) {
      variables.Set(Value::String("kwargs"), Value::Mapping(std::move(kwargs), budget_), budget_);
    }
    return absl::OkStatus();
  }

  Context context_;
  Budget& budget_ = context_.budget;
  const Value loop_name_ = Value::String("loop");
  // The first thing that a Capture's expression evaluates, so no other Capture can come between.
  Value captured_text_;
  int depth_ = 0;
  // Of the innermost node that failed.
  int error_line_ = 0;
};

}  // namespace

absl::StatusOr<Text> Evaluate(const Body& body, const Dict& variables, const Limits& limits,
                              absl::Time now) {
  return Evaluator(limits, now).Render(body, variables);
}

}  // namespace baton::jinja
