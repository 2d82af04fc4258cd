#include "router/grammar/text_grammar.h"

#include <algorithm>
#include <cstddef>
#include <map>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "proto/json.h"
#include "router/text/unicode.h"

namespace baton {
namespace {

using Kind = Regex::Kind;

// Each node of a trie of names costs a pass over the vocabulary when the grammar is compiled.
constexpr size_t kMaxTrieNodes = 64;

// \u escapes of the characters beyond ASCII. A surrogate comes only in a pair.
constexpr char kWideEscapes[] =
    R"("\\u" ("00" [89a-fA-F] [0-9a-fA-F] | "0" [1-9a-fA-F] [0-9a-fA-F]{2} )"
    R"(| [1-9a-cefA-CEF] [0-9a-fA-F]{3} | [dD] [0-7] [0-9a-fA-F]{2} )"
    R"(| [dD] [89abAB] [0-9a-fA-F]{2} "\\u" [dD] [c-fC-F] [0-9a-fA-F]{2}))";

CharSet NeedEscapes() { return {{0, 0x1F}, {'"', '"'}, {'\\', '\\'}}; }

class TextWriter {
 public:
  TextWriter(RuleSet& rules, bool in_json) : rules_(rules), in_json_(in_json) {}

  std::string Write(const Regex& regex) {
    if (regex.kind == Kind::kChars) return WriteChars(regex.chars, 1, 1);
    if (regex.kind == Kind::kRepeat) {
      const Regex& part = regex.parts.front();
      if (part.kind == Kind::kChars) return WriteChars(part.chars, regex.min, regex.max);
      return ebnf::Repeat(Write(part), regex.min, regex.max);
    }
    std::vector<std::string> parts;
    parts.reserve(regex.parts.size());
    for (const Regex& part : regex.parts) parts.push_back(Write(part));
    if (regex.kind == Kind::kChoice) return ebnf::Choice(parts);
    std::erase(parts, ebnf::kEmpty);
    return parts.empty() ? ebnf::kEmpty : absl::StrJoin(parts, " ");
  }

  std::string WriteChars(const CharSet& chars, int min, int max) {
    const CharSet bare = in_json_ ? chars.Without(NeedEscapes()) : chars;
    const std::optional<std::string> escape = WriteEscape(chars, /*all=*/bare.empty());
    if (bare.empty()) return ebnf::Repeat(escape.value(), min, max);
    const std::string plain = ebnf::AnyOf(bare);
    if (!escape.has_value() || (max > 1 && max != kUnbounded)) return ebnf::Repeat(plain, min, max);
    const std::string either = absl::StrCat("(", plain, " | ", *escape, ")");
    if (max != kUnbounded) return ebnf::Repeat(either, min, max);
    return absl::StrCat(ebnf::Repeat(min == 1 ? either : plain, min, min), " ", plain, "* (",
                        *escape, " ", plain, "*)*");
  }

 private:
  // Unless `all`, it leaves out the control characters that have no short escape.
  std::optional<std::string> WriteEscape(const CharSet& chars, bool all) {
    if (!in_json_) return std::nullopt;
    std::vector<std::string> escapes;
    const CharSet needy = chars.Without(NeedEscapes().Complement());
    for (const auto [first, last] : needy.runs()) {
      for (char32_t character = first; character <= last; ++character) {
        const std::string quoted = DumpJson(std::string(1, static_cast<char>(character)));
        const std::string escape = quoted.substr(1, quoted.size() - 2);
        if (all || escape.size() == 2) escapes.push_back(ebnf::Literal(escape));
      }
    }
    if (chars.HasAllBeyondAscii()) escapes.emplace_back(kWideEscapes);
    if (escapes.empty()) return std::nullopt;
    return rules_.Add(ebnf::Choice(escapes));
  }

  RuleSet& rules_;
  const bool in_json_;
};

struct Trie {
  std::map<char32_t, Trie> next;
  bool is_name = false;
};

// Returns how many nodes that makes. Names are cut after `depth` characters, and then stand for all
// that start so.
size_t BuildTrie(std::span<const std::string> names, size_t depth, Trie& root) {
  size_t num_nodes = 0;
  for (const std::string& name : names) {
    Trie* node = &root;
    size_t offset = 0;
    for (size_t count = 0; count < depth && offset < name.size(); ++count) {
      const auto [entry, is_new] = node->next.try_emplace(NextCodePoint(name, offset));
      num_nodes += is_new;
      node = &entry->second;
    }
    node->is_name |= offset == name.size();
  }
  return num_nodes;
}

// The rest of a string, up to and with its closing quote. It leaves the trie only by a character
// that is written as itself.
std::string WriteBesideTrie(const Trie& node, size_t depth, const std::string& any_rest,
                            RuleSet& rules) {
  std::vector<std::string> ways;
  if (!node.is_name) ways.push_back(ebnf::Literal("\""));
  CharSet taken = NeedEscapes();
  for (const auto& [character, child] : node.next) {
    if (depth > 1 && !taken.Contains(character)) {
      ways.push_back(absl::StrCat(ebnf::AnyOf(CharSet::Of(character)), " ",
                                  WriteBesideTrie(child, depth - 1, any_rest, rules)));
    }
    taken.Add({character, character});
  }
  ways.push_back(absl::StrCat(ebnf::AnyOf(taken.Complement()), " ", any_rest));
  return rules.Add(ebnf::Choice(ways));
}

// They stop growing at kUnbounded.
struct Lengths {
  int64_t min = 0;
  int64_t max = 0;
};

Lengths LengthsOf(const Regex& regex) {
  if (regex.kind == Kind::kChars) return {1, 1};
  Lengths all = {.min = regex.kind == Kind::kChoice ? kUnbounded : 0};
  for (const Regex& part : regex.parts) {
    const Lengths own = LengthsOf(part);
    all = regex.kind == Kind::kChoice
              ? Lengths{std::min(all.min, own.min), std::max(all.max, own.max)}
              : Lengths{all.min + own.min, all.max + own.max};
  }
  if (regex.kind == Kind::kRepeat) all = {all.min * regex.min, all.max * regex.max};
  return {std::min<int64_t>(all.min, kUnbounded), std::min<int64_t>(all.max, kUnbounded)};
}

void FindVaryingParts(Regex& regex, std::vector<Regex*>& found) {
  if (regex.kind == Kind::kSequence) {
    for (Regex& part : regex.parts) FindVaryingParts(part, found);
  } else if (const Lengths lengths = LengthsOf(regex); lengths.min != lengths.max) {
    found.push_back(&regex);
  }
}

}  // namespace

std::string WriteText(const Regex& regex, RuleSet& rules) {
  return TextWriter(rules, /*in_json=*/false).Write(regex);
}

std::string WriteJsonString(const Regex& regex, RuleSet& rules) {
  const std::string quote = ebnf::Literal("\"");
  const std::string text = TextWriter(rules, /*in_json=*/true).Write(regex);
  return rules.Add(absl::StrCat(quote, " ", text, " ", quote));
}

std::string WriteJsonStringExcept(std::span<const std::string> names, RuleSet& rules) {
  const std::string quote = ebnf::Literal("\"");
  const std::string any_text =
      TextWriter(rules, /*in_json=*/true).WriteChars(CharSet::All(), 0, kUnbounded);
  if (names.empty()) return rules.Add(absl::StrCat(quote, " ", any_text, " ", quote));
  size_t depth = kMaxTrieNodes;
  Trie trie;
  while (BuildTrie(names, depth, trie = {}) > kMaxTrieNodes && depth > 1) depth /= 2;
  const std::string any_rest = rules.Add(absl::StrCat(any_text, " ", quote));
  return absl::StrCat(quote, " ", WriteBesideTrie(trie, depth, any_rest, rules));
}

LengthFit LimitLength(Regex& regex, int min, int max) {
  const Lengths lengths = LengthsOf(regex);
  if (min > max || lengths.min > max || lengths.max < min) return LengthFit::kNoneLeft;
  if (lengths.min >= min && lengths.max <= max) return LengthFit::kDone;

  std::vector<Regex*> varying;
  FindVaryingParts(regex, varying);
  if (varying.size() != 1 || varying.front()->kind != Kind::kRepeat) return LengthFit::kTooComplex;
  Regex& repeat = *varying.front();
  const Lengths step = LengthsOf(repeat.parts.front());
  if (step.min != step.max) return LengthFit::kTooComplex;
  const int64_t fixed = lengths.min - step.min * repeat.min;
  repeat.min = std::max<int64_t>(repeat.min, (min - fixed + step.min - 1) / step.min);
  if (max != kUnbounded) repeat.max = std::min<int64_t>(repeat.max, (max - fixed) / step.min);
  return repeat.min <= repeat.max ? LengthFit::kDone : LengthFit::kNoneLeft;
}

}  // namespace baton
