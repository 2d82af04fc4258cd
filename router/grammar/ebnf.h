// Writes grammars in the EBNF that workers compile, which is XGrammar's. An "expression" is text
// that can stand in a sequence as it is. Pure.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>
#include <string>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "router/grammar/char_set.h"

namespace baton {

inline constexpr size_t kMaxGrammarBytes = size_t{1} << 20;
// As the upper limit of a count.
inline constexpr int kUnbounded = std::numeric_limits<int>::max();

namespace ebnf {

inline constexpr char kEmpty[] = R"("")";

// `text` is valid UTF-8.
std::string Literal(std::string_view text);
// Any one of `chars`, of which there is at least one.
std::string AnyOf(const CharSet& chars);
// There is at least one.
std::string Choice(std::span<const std::string> expressions);
std::string Repeat(std::string_view expression, int min, int max);
inline std::string Optional(std::string_view expression) { return Repeat(expression, 0, 1); }

}  // namespace ebnf

// The rules of one grammar.
class RuleSet {
 public:
  // `text` is a user's rules. They come first, so that errors give the right line.
  explicit RuleSet(std::string text = {});

  // Returns the rule's name. Equal bodies share one.
  std::string Add(const std::string& body);
  // For a rule that is referred to before its body is known.
  std::string NewName();
  void Define(std::string_view name, std::string_view body);

  // INVALID_ARGUMENT, naming `what`, if the text and `more_bytes` are past kMaxGrammarBytes.
  absl::Status CheckSize(std::string_view what, size_t more_bytes = 0) const;
  const std::string& text() const { return text_; }
  // The work that all of its schemas have taken so far. They share one limit.
  int64_t& schema_work() { return schema_work_; }

 private:
  std::string text_;
  absl::flat_hash_map<std::string, std::string> names_;  // By body.
  int num_names_ = 0;
  int64_t schema_work_ = 0;
};

}  // namespace baton
