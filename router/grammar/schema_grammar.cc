#include "router/grammar/schema_grammar.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "router/grammar/regex.h"
#include "router/grammar/string_formats.h"
#include "router/grammar/text_grammar.h"

namespace baton {
namespace {

constexpr int kMaxListedMultiples = 1000;
constexpr size_t kWrittenBytesPerWork = 8;

// Nothing stands for a schema that no value fits.
using Expression = std::optional<std::string>;

Expression ChoiceOf(const std::vector<std::string>& ways) {
  return ways.empty() ? Expression() : ebnf::Choice(ways);
}

absl::StatusOr<Expression> WriteListedValues(const Shape& shape) {
  std::vector<std::string> ways;
  for (const Json* value : shape.values.value()) {
    const std::optional<bool> fits = shape.Admits(*value);
    if (!fits.has_value()) {
      return SchemaError(shape.values_path,
                         "is not supported beside pattern, format, items, properties or required");
    }
    if (*fits) ways.push_back(ebnf::Literal(DumpJson(*value)));
  }
  return ChoiceOf(ways);
}

absl::StatusOr<Expression> WriteMultiples(const Shape& shape) {
  const NumberRange::Number first = std::floor(shape.range.low.value / shape.multiple);
  const NumberRange::Number last = std::ceil(shape.range.high.value / shape.multiple);
  if (last - first > kMaxListedMultiples || std::max(-first, last) * shape.multiple > 0x1p62L) {
    return SchemaError(shape.multiple_path,
                       absl::StrCat("is supported only between a minimum and a maximum that leave "
                                    "at most ",
                                    kMaxListedMultiples, " numbers"));
  }
  if (first > last) return Expression();
  std::vector<std::string> ways;
  for (auto factor = static_cast<int64_t>(first); factor <= last; ++factor) {
    const int64_t value = factor * shape.multiple;
    if (shape.range.Contains(value)) ways.push_back(ebnf::Literal(absl::StrCat(value)));
  }
  return ChoiceOf(ways);
}

absl::StatusOr<Regex> ReadTextRule(const Shape::TextRule& rule) {
  if (!rule.is_format) return ParseRegex(rule.value, RegexMatch::kAnywhere, rule.path);
  const std::optional<std::string> pattern = FormatPattern(rule.value);
  if (pattern.has_value()) return ParseRegex(*pattern, RegexMatch::kWhole, rule.path);
  return SchemaError(rule.path, absl::StrCat(DumpJson(rule.value), " is not supported"));
}

class SchemaWriter {
 public:
  SchemaWriter(const Json& schema, std::string_view what, RuleSet& rules)
      : reader_(schema, what, rules.schema_work()),
        rules_(rules),
        space_(WriteJsonSpace(rules)),
        comma_(absl::StrCat(R"("," )", space_, " ")) {}

  absl::StatusOr<Expression> WriteRoot(JsonTypes types) {
    const AllOf root = {reader_.root()};
    return types == kAnyType ? WriteRule(root, 0) : WriteShapes(root, types, 0);
  }

 private:
  struct Rule {
    bool finished = false;
    // Before it is finished, set only once something inside it has referred to it.
    Expression name;
  };

  absl::StatusOr<Expression> WriteRule(const AllOf& schemas, int depth) {
    std::set<const Json*> key;
    AllOf distinct;
    for (const Subschema& schema : schemas) {
      if (key.insert(schema.json).second) distinct.push_back(schema);
    }
    const auto [entry, is_new] = known_.try_emplace(std::move(key));
    Rule& rule = entry->second;
    if (!is_new) {
      if (!rule.finished && !rule.name.has_value()) rule.name = rules_.NewName();
      return rule.name;
    }
    ABSL_ASSIGN_OR_RETURN(const Expression body, WriteShapes(distinct, kAnyType, depth));
    rule.finished = true;
    if (rule.name.has_value()) {
      if (!body) return SchemaError(distinct.at(0).path, "has a $ref to itself, but no value fits");
      rules_.Define(*rule.name, *body);
    } else if (body.has_value()) {
      rule.name = rules_.Add(*body);
    }
    return rule.name;
  }

  absl::StatusOr<Expression> WriteShapes(const AllOf& schemas, JsonTypes types, int depth) {
    ABSL_ASSIGN_OR_RETURN(std::vector<Shape> shapes, reader_.Read(schemas, depth));
    std::vector<std::string> ways;
    size_t num_bytes = 0;
    for (Shape& shape : shapes) {
      // A schema with `properties` and no `type` is valid for a number too, but asks for an object.
      const bool has_no_type = (shape.types | kFractionType) == kAnyType;
      const JsonTypes meant = shape.described_types & types;
      shape.types &= has_no_type && meant != 0 && !shape.values.has_value() ? meant : types;
      ABSL_ASSIGN_OR_RETURN(Expression way, shape.values.has_value() ? WriteListedValues(shape)
                                                                     : WriteTypes(shape, depth));
      if (!way.has_value()) continue;
      // Equal rules are kept once, so the grammar's size does not bound what is written.
      ABSL_RETURN_IF_ERROR(reader_.Spend(way->size() / kWrittenBytesPerWork));
      num_bytes += way->size();
      ABSL_RETURN_IF_ERROR(rules_.CheckSize(reader_.root().path, num_bytes));
      ways.push_back(*std::move(way));
    }
    return ChoiceOf(ways);
  }

  absl::StatusOr<Expression> WriteTypes(const Shape& shape, int depth) {
    std::vector<std::string> ways;
    const auto add = [&](absl::StatusOr<Expression> way) {
      if (way.ok() && way->has_value()) ways.push_back(**way);
      return way.status();
    };
    if (shape.types & kNullType) ways.emplace_back(R"("null")");
    if (shape.types & kBooleanType) ways.emplace_back(R"(("true" | "false"))");
    if (shape.types & kNumberTypes) {
      const bool integer = (shape.types & kFractionType) == 0;
      ABSL_RETURN_IF_ERROR(add(shape.multiple > 1 ? WriteMultiples(shape)
                                                  : WriteNumber(shape.range, integer, rules_)));
    }
    if (shape.types & kStringType) {
      ABSL_RETURN_IF_ERROR(add(WriteString(shape)));
    }
    if (shape.types & kArrayType) {
      ABSL_RETURN_IF_ERROR(add(WriteArray(shape, depth + 1)));
    }
    if (shape.types & kObjectType) {
      ABSL_RETURN_IF_ERROR(add(WriteObject(shape, depth + 1)));
    }
    return ChoiceOf(ways);
  }

  absl::StatusOr<Expression> WriteString(const Shape& shape) {
    const std::vector<Shape::TextRule>& text_rules = shape.text_rules;
    if (text_rules.size() > 1) {
      return SchemaError(text_rules[1].path, "is not supported beside " + text_rules[0].path);
    }
    Regex regex = Regex::Repeat(Regex::Chars(CharSet::All()), 0, kUnbounded);
    if (!text_rules.empty()) {
      ABSL_RETURN_IF_ERROR(reader_.Spend(std::ssize(text_rules[0].value)));
      ABSL_ASSIGN_OR_RETURN(regex, ReadTextRule(text_rules[0]));
    }
    const LengthFit fit = LimitLength(regex, shape.length.min, shape.length.max);
    if (fit == LengthFit::kNoneLeft) return Expression();
    if (fit == LengthFit::kDone) return WriteJsonString(regex, rules_);
    return SchemaError(text_rules.at(0).path,
                       "is supported beside minLength or maxLength only if a single one of its "
                       "parts varies in length, as in ^[a-z]+$");
  }

  absl::StatusOr<Expression> WriteArray(const Shape& shape, int depth) {
    auto [min, max] = shape.num_items;
    // The first item is always apart, since it has no comma.
    std::vector<std::string> items;
    const int num_apart = std::max(1, static_cast<int>(shape.first_items.size()));
    for (int i = 0; i < max && i <= num_apart; ++i) {
      const bool is_listed = i < std::ssize(shape.first_items);
      ABSL_ASSIGN_OR_RETURN(const Expression item,
                            WriteRule(is_listed ? shape.first_items[i] : shape.other_items, depth));
      if (item.has_value()) {
        items.push_back(*item);
      } else {
        max = i;
      }
    }
    if (min > max) return Expression();

    std::string rest = ebnf::kEmpty;
    for (int i = static_cast<int>(items.size()) - 1; i >= 0; --i) {
      if (i == num_apart) {
        const int most = max == kUnbounded ? max : max - i;
        rest = ebnf::Repeat(comma_ + items[i], std::max(0, min - i), most);
      } else {
        rest = absl::StrCat(i > 0 ? comma_ : "", items[i], " ", rest, i > 0 ? "" : " " + space_);
        if (i >= min) rest = ebnf::Optional(rest);
      }
      rest = rules_.Add(rest);
    }
    return absl::StrCat(R"("[" )", space_, " ", rest, R"( "]")");
  }

  // Properties come in the schema's order, and any others after them.
  absl::StatusOr<Expression> WriteObject(const Shape& shape, int depth) {
    const auto member = [this](const std::string& key, const std::string& value) {
      return rules_.Add(absl::StrCat(key, R"( ":" " "? )", value));
    };
    // Going backwards: the ways to write the first member, and what may follow an earlier one.
    std::vector<std::string> firsts;
    std::string rest = ebnf::kEmpty;
    if (!shape.lists_properties || !shape.other_properties.empty()) {
      ABSL_ASSIGN_OR_RETURN(const Expression value, WriteRule(shape.other_properties, depth));
      if (value.has_value()) {
        const std::string other = member(WriteJsonStringExcept(shape.names, rules_), *value);
        rest = rules_.Add(ebnf::Repeat(comma_ + other, 0, kUnbounded));
        firsts.push_back(absl::StrCat(other, " ", rest));
      }
    }
    for (auto name = shape.names.rbegin(); name != shape.names.rend(); ++name) {
      const bool is_required = shape.required.contains(*name);
      ABSL_ASSIGN_OR_RETURN(const Expression value, WriteRule(shape.properties.at(*name), depth));
      if (!value.has_value() && is_required) return Expression();
      if (!value.has_value()) continue;
      const std::string own = member(ebnf::Literal(DumpJson(*name)), *value);
      if (is_required) firsts.clear();
      firsts.push_back(absl::StrCat(own, " ", rest));
      const std::string later = ebnf::Repeat(absl::StrCat(comma_, own), is_required, 1);
      rest = rules_.Add(absl::StrCat(later, " ", rest));
      ABSL_RETURN_IF_ERROR(rules_.CheckSize(reader_.root().path));
    }
    if (firsts.empty()) return absl::StrCat(R"("{" )", space_, R"( "}")");
    const std::string members =
        ebnf::Repeat(absl::StrCat(ebnf::Choice(firsts), " ", space_), !shape.required.empty(), 1);
    return absl::StrCat(R"("{" )", space_, " ", members, R"( "}")");
  }

  SchemaReader reader_;
  RuleSet& rules_;
  const std::string space_;
  const std::string comma_;
  std::map<std::set<const Json*>, Rule> known_;
};

}  // namespace

std::string WriteJsonSpace(RuleSet& rules) { return rules.Add(R"("" | " " | "\n" [ \t]{0,32})"); }

absl::StatusOr<std::string> WriteSchema(const Json& schema, std::string_view what, RuleSet& rules,
                                        JsonTypes types) {
  ABSL_ASSIGN_OR_RETURN(Expression value, SchemaWriter(schema, what, rules).WriteRoot(types));
  if (value.has_value()) return *std::move(value);
  return SchemaError(what, types == kObjectType ? "allows no object" : "allows no value");
}

}  // namespace baton
