// A parsed template. It never changes after parsing, so threads may share it.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "router/text/jinja/operators.h"
#include "router/text/jinja/value.h"

namespace baton::jinja {

struct Expression {
  enum class Type {
    kLiteral,       // value
    kName,          // value, as a variable
    kCapturedText,  // what the body of the enclosing Capture wrote
    kAttribute,     // operands[0].value
    kItem,          // operands[0][operands[1]]
    kSlice,         // operands[0][operands[1]:operands[2]:operands[3]]
    kList,          // [operands...]
    kTuple,         // (operands...)
    kDict,          // {operands[0]: operands[1], ...}
    kNot,           // not operands[0]
    kSigned,        // -operands[0] or +operands[0], as value is -1 or 1
    kAnd,           // operands[0] and operands[1] and ...
    kOr,            // operands[0] or operands[1] or ...
    kArithmetic,    // operands[0] operators[0] operands[1] ..., from the left
    kComparison,    // the same, but each operator compares its two neighbours
    kConditional,   // operands[0] if operands[1] else operands[2]
    kCall,          // operands[0](operands[1], ...)
    kFilter,        // operands[0] | value(operands[1], ...)
    kTest,          // operands[0] is value(operands[1], ...)
  };

  Type type = Type::kLiteral;
  int line = 0;
  // Levels of operands below this node.
  int height = 0;
  Value value;
  std::vector<Expression> operands;
  std::vector<Operator> operators;
  // The names of the last operands of a call, filter or test.
  Items keywords;
};

struct Statement;
using Body = std::vector<Statement>;

// Text, or {{ value }}.
struct Output {
  Expression value;
};

struct If {
  // The `else` is a branch whose condition is true.
  struct Branch {
    Expression condition;
    Body body;
  };
  std::vector<Branch> branches;
};

// Here and below, a target is a name, a tuple of targets or the attribute of a namespace.
struct For {
  Expression target;
  Expression sequence;
  std::optional<Expression> condition;
  Body body;
  Body otherwise;
  bool mentions_loop = false;
};

struct Assign {
  Expression target;
  Expression value;
};

// A set block or, without a target, a filter block. `value` is built on kCapturedText.
struct Capture {
  std::optional<Expression> target;
  Expression value;
  Body body;
};

// A body with a scope of its own: {% with %}, and {% generation %}, which only marks its text.
struct With {
  std::vector<Assign> assignments;
  Body body;
};

struct MacroDefinition {
  struct Parameter {
    Value name;
    std::optional<Expression> fallback;
  };
  Value name;
  std::vector<Parameter> parameters;
  Body body;
  // A macro accepts further arguments only if its body names the variable that holds them.
  bool mentions_varargs = false;
  bool mentions_kwargs = false;
};

// {% call %}: calls a macro, which can render `caller`.
struct CallBlock {
  Expression call;
  MacroDefinition caller;
};

// How a statement ends. As a statement of its own, it is {% break %} or {% continue %}.
enum class Flow { kNext, kBreak, kContinue };

struct Statement {
  int line = 0;
  std::variant<Output, If, For, Assign, Capture, With, MacroDefinition, CallBlock, Flow> node;
};

}  // namespace baton::jinja
