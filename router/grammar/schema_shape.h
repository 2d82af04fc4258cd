// Reads JSON Schema into shapes: alternatives in which references and combinations are resolved.
// A keyword that asserts something is either taken in whole, or refused by name. Pure.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "proto/json.h"
#include "router/grammar/ebnf.h"
#include "router/grammar/number_grammar.h"

namespace baton {

// A schema inside a document.
struct Subschema {
  const Json* json = nullptr;
  std::string path;  // For errors.
  // It lies under a nested $id, so its references start elsewhere.
  bool rebased = false;
};

// A value must fit them all, so any value fits none.
using AllOf = std::vector<Subschema>;

using JsonTypes = unsigned;
inline constexpr JsonTypes kNullType = 1;
inline constexpr JsonTypes kBooleanType = 2;
inline constexpr JsonTypes kIntegerType = 4;
inline constexpr JsonTypes kFractionType = 8;  // The other numbers.
inline constexpr JsonTypes kStringType = 16;
inline constexpr JsonTypes kArrayType = 32;
inline constexpr JsonTypes kObjectType = 64;
inline constexpr JsonTypes kNumberTypes = kIntegerType | kFractionType;
inline constexpr JsonTypes kAnyType = 127;

struct CountRange {
  int min = 0;
  int max = kUnbounded;
};

struct Shape {
  // A `pattern` or a `format`.
  struct TextRule {
    std::string path;
    std::string value;
    bool is_format = false;
  };

  // Whether `value` fits, `values` aside. Nothing if that depends on a pattern, on items or on
  // properties.
  std::optional<bool> Admits(const Json& value) const;
  const AllOf& SchemaOfProperty(const std::string& name) const;

  JsonTypes types = kAnyType;
  // Those that its keywords speak of, and so most likely were meant.
  JsonTypes described_types = 0;
  // From `enum` and `const`, the last of which is at `values_path`.
  std::optional<std::vector<const Json*>> values;
  std::string values_path;

  NumberRange range;
  int64_t multiple = 0;  // 0 is none.
  std::string multiple_path;

  CountRange length;
  std::vector<TextRule> text_rules;

  CountRange num_items;
  std::vector<AllOf> first_items;
  AllOf other_items;

  std::vector<std::string> names;  // Of the properties, and then of what else is required.
  std::map<std::string, AllOf> properties;
  std::set<std::string> required;
  AllOf other_properties;
  bool lists_properties = false;

  // The WeightOfKeywords of the schemas that have narrowed it.
  int64_t weight = 0;
};

class SchemaReader {
 public:
  // `document` must outlive the reader and its shapes. `what` names it in errors. `work` is
  // the counter that Spend adds to.
  SchemaReader(const Json& document, std::string_view what, int64_t& work);

  const Subschema& root() const { return root_; }
  // The values that fit are those of any of the shapes. Fails with INVALID_ARGUMENT.
  absl::StatusOr<std::vector<Shape>> Read(const AllOf& schemas, int depth = 0);
  // Counts work done on the document, and fails once that has been too much.
  absl::Status Spend(int64_t work);

 private:
  using Shapes = std::vector<Shape>;

  absl::StatusOr<Shapes> Narrow(Shapes shapes, const Subschema& schema, int depth);
  absl::StatusOr<Shapes> Branch(const Shapes& shapes, const Subschema& schema,
                                std::string_view keyword, int depth);
  absl::StatusOr<Subschema> Resolve(const Subschema& schema);
  // FindMember through an index, since each of many references looks among many definitions.
  const Json* Lookup(const Json& parent, std::string_view key);
  // False if it cannot prove that no value fits both.
  absl::StatusOr<bool> AreDisjoint(const Shapes& a, const Shapes& b, int levels, int depth);
  absl::StatusOr<bool> AreDisjoint(const Shape& a, const Shape& b, int levels, int depth);

  Subschema root_;
  int64_t& work_;
  absl::flat_hash_map<const Json*, absl::flat_hash_map<std::string_view, const Json*>> indexes_;
};

// INVALID_ARGUMENT: the path, then the complaint.
absl::Status SchemaError(std::string_view path, std::string_view complaint);

// `child`, which lies at `key` in `parent`.
Subschema Descend(const Subschema& parent, const Json& child, std::string_view key);

}  // namespace baton
