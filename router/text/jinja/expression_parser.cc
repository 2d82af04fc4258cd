#include "router/text/jinja/expression_parser.h"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/numbers.h"

namespace baton::jinja {
namespace {

using Type = Expression::Type;

struct InfixOperator {
  std::string_view spelling;
  Operator op;
  int precedence;
};

constexpr int kComparisonPrecedence = 0;
constexpr int kMaxPrecedence = 4;

constexpr InfixOperator kInfixOperators[] = {
    {"==", Operator::kEqual, 0},       {"!=", Operator::kNotEqual, 0},
    {"<", Operator::kLess, 0},         {"<=", Operator::kLessOrEqual, 0},
    {">", Operator::kGreater, 0},      {">=", Operator::kGreaterOrEqual, 0},
    {"in", Operator::kIn, 0},          {"+", Operator::kAdd, 1},
    {"-", Operator::kSubtract, 1},     {"~", Operator::kConcatenate, 2},
    {"*", Operator::kMultiply, 3},     {"/", Operator::kDivide, 3},
    {"//", Operator::kFloorDivide, 3}, {"%", Operator::kModulo, 3},
    {"**", Operator::kPower, 4},
};

std::optional<Operator> AcceptOperator(TokenStream& tokens, int precedence) {
  if (precedence == kComparisonPrecedence && tokens.At("in", 1) && tokens.Accept("not")) {
    tokens.Next();
    return Operator::kNotIn;
  }
  for (const InfixOperator& infix : kInfixOperators) {
    if (infix.precedence == precedence && tokens.Accept(infix.spelling)) return infix.op;
  }
  return std::nullopt;
}

// Whether the next token is the argument of a test, as in `n is divisibleby 3`.
bool AtBareArgument(const TokenStream& tokens) {
  if (tokens.At(Token::Type::kSymbol)) return tokens.At("[") || tokens.At("{");
  return !tokens.AtEnd() && !tokens.At("else") && !tokens.At("or") && !tokens.At("and");
}

}  // namespace

Expression ExpressionParser::Leaf(Type type, Value value) const {
  return {.type = type, .line = tokens_.Peek().line, .value = std::move(value)};
}

Expression ExpressionParser::Parent(Type type, Expression first, Value value) {
  Expression parent = Leaf(type, std::move(value));
  AddOperand(parent, std::move(first));
  return parent;
}

void ExpressionParser::AddOperand(Expression& parent, Expression operand) {
  parent.height = std::max(parent.height, operand.height + 1);
  tokens_.CheckNesting(parent.height);
  parent.operands.push_back(std::move(operand));
}

bool ExpressionParser::HasNextElement(size_t count, std::string_view closing) {
  if (count > 0 && !tokens_.At(closing)) tokens_.Expect(",");
  if (tokens_.AtEnd()) tokens_.Expect(closing);
  return !tokens_.AtEnd() && !tokens_.Accept(closing);
}

Expression ExpressionParser::ParseTuple(Rule element) {
  Expression first = (this->*element)();
  if (!tokens_.At(",")) return first;
  Expression tuple = Parent(Type::kTuple, std::move(first));
  while (tokens_.Accept(",") && !tokens_.At(")") && !tokens_.At("}}") && !tokens_.At("%}") &&
         !tokens_.At("in")) {
    AddOperand(tuple, (this->*element)());
  }
  return tuple;
}

Expression ExpressionParser::ParseConditional() {
  const TokenStream::Level level(tokens_);
  Expression result = ParseOr();
  while (tokens_.Accept("if")) {
    result = Parent(Type::kConditional, std::move(result));
    AddOperand(result, ParseOr());
    AddOperand(result, tokens_.Accept("else") ? ParseConditional() : Leaf(Type::kLiteral));
  }
  return result;
}

Expression ExpressionParser::ParseJunction(Type type, std::string_view word, Rule operand) {
  Expression first = (this->*operand)();
  if (!tokens_.At(word)) return first;
  Expression junction = Parent(type, std::move(first));
  while (tokens_.Accept(word)) AddOperand(junction, (this->*operand)());
  return junction;
}

Expression ExpressionParser::ParseOr() {
  return ParseJunction(Type::kOr, "or", &ExpressionParser::ParseAnd);
}

Expression ExpressionParser::ParseAnd() {
  return ParseJunction(Type::kAnd, "and", &ExpressionParser::ParseNot);
}

Expression ExpressionParser::ParseNot() {
  if (!tokens_.Accept("not")) return ParseInfix(kComparisonPrecedence);
  const TokenStream::Level level(tokens_);
  return Parent(Type::kNot, ParseNot());
}

Expression ExpressionParser::ParseInfix(int precedence) {
  if (precedence > kMaxPrecedence) return ParseFiltered();
  Expression first = ParseInfix(precedence + 1);
  std::optional<Operator> op = AcceptOperator(tokens_, precedence);
  if (!op.has_value()) return first;
  Expression chain =
      Parent(precedence == kComparisonPrecedence ? Type::kComparison : Type::kArithmetic,
             std::move(first));
  for (; op.has_value(); op = AcceptOperator(tokens_, precedence)) {
    chain.operators.push_back(*op);
    AddOperand(chain, ParseInfix(precedence + 1));
  }
  return chain;
}

Expression ExpressionParser::ParseFiltered() {
  Expression result = ParseSigned();
  while (true) {
    if (tokens_.Accept("|")) {
      result = ParseFilter(std::move(result));
    } else if (tokens_.Accept("is")) {
      result = ParseTest(std::move(result));
    } else {
      return result;
    }
  }
}

Expression ExpressionParser::ParseSigned() {
  if (!tokens_.At("-") && !tokens_.At("+")) return ParsePostfix();
  const TokenStream::Level level(tokens_);
  const Value sign = Value::Int(tokens_.Next().text == "-" ? -1 : 1);
  return Parent(Type::kSigned, ParseSigned(), sign);
}

Expression ExpressionParser::ParseFilter(Expression input) {
  Expression filter = Parent(Type::kFilter, std::move(input), Value::String(tokens_.ExpectName()));
  if (tokens_.Accept("(")) ParseArguments(filter);
  return filter;
}

Expression ExpressionParser::ParseTest(Expression input) {
  const bool negated = tokens_.Accept("not");
  Expression test = Parent(Type::kTest, std::move(input), Value::String(tokens_.ExpectName()));
  if (tokens_.Accept("(")) {
    ParseArguments(test);
  } else if (AtBareArgument(tokens_)) {
    AddOperand(test, ParsePostfix());
  }
  return negated ? Parent(Type::kNot, std::move(test)) : std::move(test);
}

void ExpressionParser::ParseArguments(Expression& call) {
  while (HasNextElement(call.operands.size() - 1, ")")) {
    if (tokens_.At("=", 1)) {
      call.keywords.push_back(Value::String(tokens_.ExpectName()));
      tokens_.Next();
    } else if (!call.keywords.empty()) {
      tokens_.Fail("a positional argument follows a keyword argument");
    }
    AddOperand(call, ParseConditional());
  }
}

Expression ExpressionParser::ParsePostfix() {
  Expression result = ParsePrimary();
  while (true) {
    if (tokens_.Accept("(")) {
      result = Parent(Type::kCall, std::move(result));
      ParseArguments(result);
    } else if (tokens_.Accept("[")) {
      result = ParseSubscript(std::move(result));
    } else if (!tokens_.Accept(".")) {
      return result;
    } else if (tokens_.At(Token::Type::kInteger)) {
      result = Parent(Type::kItem, std::move(result));
      AddOperand(result, ParseLiteral());
    } else {
      result = Parent(Type::kAttribute, std::move(result), Value::String(tokens_.ExpectName()));
    }
  }
}

Expression ExpressionParser::ParseSubscript(Expression object) {
  const auto parse_bound = [&] {
    const bool absent = tokens_.At(":") || tokens_.At("]");
    return absent ? Leaf(Type::kLiteral, Value::None()) : ParseConditional();
  };
  Expression subscript = Parent(Type::kItem, std::move(object));
  AddOperand(subscript, tokens_.At(":") ? parse_bound() : ParseTuple());
  if (tokens_.Accept(":")) {
    subscript.type = Type::kSlice;
    AddOperand(subscript, parse_bound());
    AddOperand(subscript,
               tokens_.Accept(":") ? parse_bound() : Leaf(Type::kLiteral, Value::None()));
  }
  tokens_.Expect("]");
  return subscript;
}

Expression ExpressionParser::ParsePrimary() {
  if (tokens_.Accept("[")) return ParseBrackets(Type::kList, "]");
  if (tokens_.Accept("{")) return ParseBrackets(Type::kDict, "}");
  if (!tokens_.Accept("(")) return ParseLiteral();
  Expression inside = tokens_.At(")") ? Leaf(Type::kTuple) : ParseTuple();
  tokens_.Expect(")");
  return inside;
}

Expression ExpressionParser::ParseBrackets(Type type, std::string_view closing) {
  Expression container = Leaf(type);
  while (HasNextElement(container.operands.size(), closing)) {
    AddOperand(container, ParseConditional());
    if (type != Type::kDict) continue;
    tokens_.Expect(":");
    AddOperand(container, ParseConditional());
  }
  return container;
}

Expression ExpressionParser::ParseLiteral() {
  Expression leaf = Leaf(Type::kLiteral);
  if (tokens_.Accept("true") || tokens_.Accept("True")) {
    leaf.value = Value::Bool(true);
  } else if (tokens_.Accept("false") || tokens_.Accept("False")) {
    leaf.value = Value::Bool(false);
  } else if (tokens_.Accept("none") || tokens_.Accept("None")) {
    leaf.value = Value::None();
  } else if (tokens_.At(Token::Type::kName)) {
    leaf.type = Type::kName;
    leaf.value = Value::String(tokens_.Next().text);
  } else if (tokens_.At(Token::Type::kString)) {
    std::string text;
    while (tokens_.At(Token::Type::kString)) text += tokens_.Next().text;
    leaf.value = Value::String(text);
  } else if (tokens_.At(Token::Type::kInteger)) {
    int64_t integer = 0;
    if (!absl::SimpleAtoi(tokens_.Next().text, &integer))
      tokens_.Fail("an integer overflows 64 bits");
    leaf.value = Value::Int(integer);
  } else if (double real = 0;
             tokens_.At(Token::Type::kFloat) && absl::SimpleAtod(tokens_.Next().text, &real)) {
    leaf.value = Value::Float(real);
  } else {
    tokens_.FailExpecting("an expression");
  }
  return leaf;
}

}  // namespace baton::jinja
