// The cursor that the statement and expression parsers share. It belongs to one thread.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "router/text/jinja/lexer.h"

namespace baton::jinja {

// Of blocks and brackets together, and separately of an expression's tree. Parsing and freeing a
// template recurse no deeper.
inline constexpr int kMaxNesting = 100;

// The first error sticks, and from then on the stream is at its end. Parsing therefore winds down
// by itself, with a tree that is thrown away, and no rule has to pass errors up.
class TokenStream {
 public:
  // Counts one level of nesting while it lives.
  class Level {
   public:
    explicit Level(TokenStream& stream) : stream_(stream) {
      stream_.CheckNesting(++stream_.depth_);
    }
    ~Level() { --stream_.depth_; }
    Level(const Level&) = delete;
    Level& operator=(const Level&) = delete;

   private:
    TokenStream& stream_;
  };

  // The last of `tokens` is kEnd.
  explicit TokenStream(std::span<const Token> tokens) : tokens_(tokens) {}

  const Token& Peek(size_t ahead = 0) const {
    return tokens_[std::min(position_ + ahead, tokens_.size() - 1)];
  }
  const Token& Next() {
    const Token& token = Peek();
    if (!AtEnd()) ++position_;
    return token;
  }

  bool AtEnd() const { return At(Token::Type::kEnd); }
  bool At(Token::Type type) const { return Peek().type == type; }
  // `word` is a name or a symbol.
  bool At(std::string_view word, size_t ahead = 0) const { return Spells(Peek(ahead), word); }

  bool Accept(std::string_view word) {
    if (!At(word)) return false;
    Next();
    return true;
  }
  void Expect(std::string_view word) {
    if (!Accept(word)) FailExpecting(absl::StrCat("'", word, "'"));
  }
  std::string_view ExpectName() {
    if (!At(Token::Type::kName)) FailExpecting("a name");
    return Next().text;
  }

  size_t position() const { return position_; }
  // Whether `word` is among the tokens read since `start`.
  bool MentionedSince(size_t start, std::string_view word) const {
    return std::ranges::any_of(tokens_.subspan(start, position_ - start),
                               [&](const Token& token) { return Spells(token, word); });
  }

  void CheckNesting(int depth) {
    if (depth > kMaxNesting) Fail(absl::StrCat("nested more than ", kMaxNesting, " levels deep"));
  }
  void Fail(std::string_view message) {
    if (status_.ok()) status_ = ErrorAtLine(Peek().line, message);
    position_ = tokens_.size() - 1;
  }
  void FailExpecting(std::string_view what) {
    const std::string found = AtEnd() ? "the end" : absl::StrCat("'", Peek().text, "'");
    Fail(
        absl::StrCat("expected ", what, ", found ", At(Token::Type::kString) ? "a string" : found));
  }
  const absl::Status& status() const { return status_; }

 private:
  static bool Spells(const Token& token, std::string_view word) {
    return (token.type == Token::Type::kName || token.type == Token::Type::kSymbol) &&
           token.text == word;
  }

  std::span<const Token> tokens_;
  size_t position_ = 0;
  int depth_ = 0;
  absl::Status status_;
};

}  // namespace baton::jinja
