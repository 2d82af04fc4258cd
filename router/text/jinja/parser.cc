#include "router/text/jinja/parser.h"

#include <algorithm>
#include <initializer_list>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "router/text/jinja/expression_parser.h"
#include "router/text/jinja/lexer.h"
#include "router/text/jinja/token_stream.h"

namespace baton::jinja {
namespace {

using Type = Expression::Type;

bool IsTarget(const Expression& expression) {
  if (expression.type == Type::kTuple) return std::ranges::all_of(expression.operands, IsTarget);
  if (expression.type == Type::kAttribute) return expression.operands[0].type == Type::kName;
  return expression.type == Type::kName;
}

// A rule for a tag starts after the tag's name, and stops before the "%}" that ends the statement.
class StatementParser {
 public:
  explicit StatementParser(TokenStream& tokens) : tokens_(tokens), expressions_(tokens) {}

  // Stops at the end, or at the name of a tag that is one of `closers`.
  Body ParseBody(std::initializer_list<std::string_view> closers) {
    Body body;
    while (!tokens_.AtEnd()) {
      const int line = tokens_.Peek().line;
      if (tokens_.At(Token::Type::kText)) {
        const Value text = Value::String(tokens_.Next().text);
        body.push_back({line, Output{expressions_.Leaf(Type::kLiteral, text)}});
      } else if (tokens_.Accept("{{")) {
        body.push_back({line, Output{expressions_.ParseTuple()}});
        tokens_.Expect("}}");
      } else {
        tokens_.Expect("{%");
        if (std::ranges::any_of(closers, [&](auto name) { return tokens_.At(name); })) break;
        body.push_back({line, ParseTag()});
        tokens_.Expect("%}");
      }
    }
    return body;
  }

 private:
  using Node = decltype(Statement::node);

  Node ParseTag() {
    if (tokens_.Accept("if")) return ParseIf();
    if (tokens_.Accept("for")) return ParseFor();
    if (tokens_.Accept("set")) return ParseSet();
    if (tokens_.Accept("macro")) return ParseMacro();
    if (tokens_.Accept("call")) return ParseCallBlock();
    if (tokens_.Accept("with")) return ParseWith();
    if (tokens_.Accept("filter")) return ParseFilterBlock();
    if (tokens_.Accept("generation")) return With{.body = ParseFunctionBody("endgeneration")};
    if (tokens_.At("break") || tokens_.At("continue")) {
      if (!in_loop_) tokens_.Fail(absl::StrCat("'", tokens_.Peek().text, "' is outside any loop"));
      return tokens_.Next().text == "break" ? Flow::kBreak : Flow::kContinue;
    }
    tokens_.Fail(absl::StrCat("the tag '", tokens_.Peek().text, "' is unknown or out of place"));
    return Flow::kNext;
  }

  // Parses from the "%}" of an opening tag. The last of `closers` is the block's end tag.
  Body ParseBlock(std::initializer_list<std::string_view> closers) {
    const TokenStream::Level level(tokens_);
    const int line = tokens_.Peek().line;
    tokens_.Accept(":");
    tokens_.Expect("%}");
    Body body = ParseBody(closers);
    if (tokens_.AtEnd()) {
      tokens_.FailExpecting(
          absl::StrCat("'", *std::rbegin(closers), "' for the block of line ", line));
    }
    return body;
  }

  Body ParseBlockThrough(std::string_view end_tag) {
    Body body = ParseBlock({end_tag});
    tokens_.Expect(end_tag);
    return body;
  }

  // A body that runs as a function, out of reach of the loops around it.
  Body ParseFunctionBody(std::string_view end_tag) {
    const bool was_in_loop = std::exchange(in_loop_, false);
    Body body = ParseBlockThrough(end_tag);
    in_loop_ = was_in_loop;
    return body;
  }

  Expression ParseTarget() {
    Expression target = expressions_.ParseTuple(&ExpressionParser::ParsePostfix);
    if (!IsTarget(target))
      tokens_.Fail("only a name or a namespace's attribute can be assigned to");
    return target;
  }

  If ParseIf() {
    If statement;
    do {
      Expression condition = expressions_.ParseTuple(&ExpressionParser::ParseOr);
      statement.branches.push_back({std::move(condition), ParseBlock({"elif", "else", "endif"})});
    } while (tokens_.Accept("elif"));
    if (tokens_.Accept("else")) {
      statement.branches.push_back(
          {expressions_.Leaf(Type::kLiteral, Value::Bool(true)), ParseBlock({"endif"})});
    }
    tokens_.Expect("endif");
    return statement;
  }

  For ParseFor() {
    For statement{.target = ParseTarget()};
    tokens_.Expect("in");
    statement.sequence = expressions_.ParseTuple(&ExpressionParser::ParseOr);
    if (tokens_.Accept("if")) statement.condition = expressions_.ParseConditional();
    if (tokens_.At("recursive")) tokens_.Fail("recursive loops are not supported; use a macro");
    const size_t start = tokens_.position();
    const bool was_in_loop = std::exchange(in_loop_, true);
    statement.body = ParseBlock({"else", "endfor"});
    in_loop_ = was_in_loop;
    statement.mentions_loop = tokens_.MentionedSince(start, "loop");
    if (tokens_.Accept("else")) statement.otherwise = ParseBlock({"endfor"});
    tokens_.Expect("endfor");
    return statement;
  }

  Node ParseSet() {
    Expression target = ParseTarget();
    if (tokens_.Accept("=")) return Assign{std::move(target), expressions_.ParseTuple()};
    return Capture{std::move(target), ParseMoreFilters(expressions_.Leaf(Type::kCapturedText)),
                   ParseBlockThrough("endset")};
  }

  Capture ParseFilterBlock() {
    Expression first = expressions_.ParseFilter(expressions_.Leaf(Type::kCapturedText));
    return {.value = ParseMoreFilters(std::move(first)), .body = ParseBlockThrough("endfilter")};
  }

  Expression ParseMoreFilters(Expression input) {
    while (tokens_.Accept("|")) input = expressions_.ParseFilter(std::move(input));
    return input;
  }

  With ParseWith() {
    With statement;
    while (!tokens_.At("%}") && !tokens_.AtEnd()) {
      if (!statement.assignments.empty()) tokens_.Expect(",");
      Expression target = ParseTarget();
      tokens_.Expect("=");
      statement.assignments.push_back({std::move(target), expressions_.ParseConditional()});
    }
    statement.body = ParseBlockThrough("endwith");
    return statement;
  }

  MacroDefinition ParseMacro() {
    MacroDefinition macro{.name = Value::String(tokens_.ExpectName())};
    ParseParameters(macro);
    ParseMacroBody(macro, "endmacro");
    return macro;
  }

  CallBlock ParseCallBlock() {
    CallBlock block{.caller = {.name = Value::String("caller")}};
    if (tokens_.At("(")) ParseParameters(block.caller);
    block.call = expressions_.ParseConditional();
    if (block.call.type != Type::kCall) tokens_.Fail("a call block needs a call");
    ParseMacroBody(block.caller, "endcall");
    return block;
  }

  void ParseParameters(MacroDefinition& macro) {
    tokens_.Expect("(");
    while (!tokens_.At(")") && !tokens_.AtEnd()) {
      if (!macro.parameters.empty()) tokens_.Expect(",");
      macro.parameters.push_back({.name = Value::String(tokens_.ExpectName())});
      if (tokens_.Accept("=")) macro.parameters.back().fallback = expressions_.ParseConditional();
    }
    tokens_.Expect(")");
  }

  void ParseMacroBody(MacroDefinition& macro, std::string_view end_tag) {
    const size_t start = tokens_.position();
    macro.body = ParseFunctionBody(end_tag);
    macro.mentions_varargs = tokens_.MentionedSince(start, "varargs");
    macro.mentions_kwargs = tokens_.MentionedSince(start, "kwargs");
  }

  TokenStream& tokens_;
  ExpressionParser expressions_;
  bool in_loop_ = false;
};

}  // namespace

absl::StatusOr<Body> Parse(std::string_view source) {
  ABSL_ASSIGN_OR_RETURN(const std::vector<Token> tokens, Tokenize(source));
  TokenStream stream(tokens);
  Body body = StatementParser(stream).ParseBody({});
  ABSL_RETURN_IF_ERROR(stream.status());
  return body;
}

}  // namespace baton::jinja
