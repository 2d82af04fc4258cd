// Parses expressions with Jinja's precedence, which is not quite Python's. Errors go to the stream.
// A parser belongs to one thread.
#pragma once

#include <cstddef>
#include <string_view>

#include "router/text/jinja/syntax_tree.h"
#include "router/text/jinja/token_stream.h"

namespace baton::jinja {

class ExpressionParser {
 public:
  // One of the public methods that take no argument.
  using Rule = Expression (ExpressionParser::*)();

  explicit ExpressionParser(TokenStream& tokens) : tokens_(tokens) {}

  // Any expression but a tuple without brackets.
  Expression ParseConditional();
  // The same, but it stops at an `if`.
  Expression ParseOr();
  // A name, a literal or anything in brackets, with its attributes, subscripts and calls.
  Expression ParsePostfix();

  // One `element`, or a tuple of them if there is a comma.
  Expression ParseTuple(Rule element = &ExpressionParser::ParseConditional);
  // What follows a "|".
  Expression ParseFilter(Expression input);

  // A node without operands, on the current line.
  Expression Leaf(Expression::Type type, Value value = {}) const;

 private:
  Expression ParseAnd();
  Expression ParseJunction(Expression::Type type, std::string_view word, Rule operand);
  Expression ParseNot();
  Expression ParseInfix(int precedence);
  Expression ParseSigned();
  Expression ParseFiltered();
  Expression ParseTest(Expression input);
  Expression ParsePrimary();
  Expression ParseLiteral();
  Expression ParseBrackets(Expression::Type type, std::string_view closing);
  Expression ParseSubscript(Expression object);
  void ParseArguments(Expression& call);

  // Whether another element follows, in a list that has `count` so far and may end with a comma.
  bool HasNextElement(size_t count, std::string_view closing);
  Expression Parent(Expression::Type type, Expression first, Value value = {});
  void AddOperand(Expression& parent, Expression operand);

  TokenStream& tokens_;
};

}  // namespace baton::jinja
