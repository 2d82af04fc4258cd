#include "router/grammar/schema_shape.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "router/grammar/schema_keywords.h"

namespace baton {
namespace {

constexpr int kMaxDepth = 128;
// Roughly in keywords, properties and values visited or copied. Combinations multiply them.
constexpr int64_t kMaxWork = 2'000'000;
// How deep into objects oneOf looks for a property that tells its alternatives apart.
constexpr int kDiscriminatorLevels = 2;
constexpr size_t kMaxPathBytes = 256;

JsonTypes TypeOf(const Json& value) {
  if (value.is_number()) {
    const auto number = value.get<NumberRange::Number>();
    return number == std::floor(number) ? kIntegerType : kFractionType;
  }
  if (value.is_null()) return kNullType;
  if (value.is_boolean()) return kBooleanType;
  if (value.is_string()) return kStringType;
  return value.is_array() ? kArrayType : kObjectType;
}

bool IsWithin(int64_t count, CountRange range) { return count >= range.min && count <= range.max; }

// Whether a schema with this $id, if any, is where its references start.
bool IsBase(const Json* id) {
  return id != nullptr && id->is_string() && !id->get_ref<const std::string&>().starts_with('#');
}

std::string ExtendPath(std::string_view parent, std::string_view key) {
  std::string path = absl::StrCat(parent, ".", key);
  if (path.size() <= kMaxPathBytes) return path;
  const size_t cut = path.find('.', path.size() - kMaxPathBytes / 2);
  return cut == std::string::npos ? "..." : ".." + path.substr(cut);
}

std::string DecodePercents(std::string_view text) {
  std::string decoded;
  for (size_t i = 0; i < text.size(); ++i) {
    uint32_t byte = 0;
    if (text[i] == '%' && i + 2 < text.size() &&
        absl::SimpleHexAtoi(text.substr(i + 1, 2), &byte)) {
      decoded += static_cast<char>(byte);
      i += 2;
    } else {
      decoded += text[i];
    }
  }
  return decoded;
}

// What copying or narrowing the shape takes.
int64_t WorkOf(const Shape& shape) {
  return 16 + shape.weight + shape.properties.size() * shape.other_properties.size() +
         shape.first_items.size() * shape.other_items.size();
}

// What ApplyKeywords takes, for a schema of that weight. Each new property or item gets the schemas
// of the others, and two lists of values are compared pair by pair.
int64_t WorkOfApplying(const Json& schema, int64_t weight, const Shape& shape) {
  const Json* list = shape.values.has_value() ? FindMember(schema, "enum") : nullptr;
  return weight * (1 + shape.other_properties.size() + shape.other_items.size()) +
         (list == nullptr ? 0 : list->size() * shape.weight);
}

// Whether `a` has a list of values, of which `b` admits none.
bool ListsOthers(const Shape& a, const Shape& b) {
  if (!a.values.has_value()) return false;
  return std::ranges::all_of(*a.values, [&](const Json* value) {
    const auto is_alike = [&](const Json* other) {
      return value->is_structured() ? other->type() == value->type() : *other == *value;
    };
    return a.Admits(*value) == false || b.Admits(*value) == false ||
           (b.values.has_value() && std::ranges::none_of(*b.values, is_alike));
  });
}

}  // namespace

absl::Status SchemaError(std::string_view path, std::string_view complaint) {
  return absl::InvalidArgumentError(absl::StrCat(path, " ", complaint));
}

Subschema Descend(const Subschema& parent, const Json& child, std::string_view key) {
  return {&child, ExtendPath(parent.path, key), parent.rebased || IsBase(FindMember(child, "$id"))};
}

std::optional<bool> Shape::Admits(const Json& value) const {
  const JsonTypes type = TypeOf(value);
  if ((types & type) == 0) return false;
  if (value.is_number()) {
    const auto number = value.get<NumberRange::Number>();
    return range.Contains(number) && (multiple == 0 || std::fmod(number, multiple) == 0);
  }
  bool is_decided = true;
  if (type == kStringType) {
    const auto starts_character = [](char byte) { return (byte & 0xC0) != 0x80; };
    const auto& text = value.get_ref<const std::string&>();
    if (!IsWithin(std::ranges::count_if(text, starts_character), length)) return false;
    is_decided = text_rules.empty();
  } else if (type == kArrayType) {
    if (!IsWithin(std::ssize(value), num_items)) return false;
    is_decided = first_items.empty() && other_items.empty();
  } else if (type == kObjectType) {
    is_decided = properties.empty() && other_properties.empty();
  }
  return is_decided ? std::optional(true) : std::nullopt;
}

const AllOf& Shape::SchemaOfProperty(const std::string& name) const {
  const auto found = properties.find(name);
  return found == properties.end() ? other_properties : found->second;
}

SchemaReader::SchemaReader(const Json& document, std::string_view what, int64_t& work)
    : root_{&document, std::string(what)}, work_(work) {}

absl::Status SchemaReader::Spend(int64_t work) {
  work_ += work;
  if (work_ <= kMaxWork) return absl::OkStatus();
  return SchemaError(root_.path, "is too large, or has too many cases of anyOf, oneOf and allOf");
}

absl::StatusOr<std::vector<Shape>> SchemaReader::Read(const AllOf& schemas, int depth) {
  Shapes shapes(1);
  for (const Subschema& schema : schemas) {
    ABSL_ASSIGN_OR_RETURN(shapes, Narrow(std::move(shapes), schema, depth));
  }
  return shapes;
}

absl::StatusOr<std::vector<Shape>> SchemaReader::Narrow(Shapes shapes, const Subschema& schema,
                                                        int depth) {
  const Json& json = *schema.json;
  if (json.is_boolean()) return json.get<bool>() ? std::move(shapes) : Shapes();
  if (!json.is_object()) return SchemaError(schema.path, "must be an object, true or false");
  if (depth > kMaxDepth) {
    return SchemaError(schema.path, "is nested too deeply, or has a $ref that leads back to it");
  }
  const int64_t weight = WeightOfKeywords(json);
  ABSL_RETURN_IF_ERROR(Spend(weight));
  for (Shape& shape : shapes) {
    ABSL_RETURN_IF_ERROR(Spend(WorkOfApplying(json, weight, shape)));
    ABSL_RETURN_IF_ERROR(ApplyKeywords(schema, shape));
    shape.weight += weight;
    ABSL_RETURN_IF_ERROR(Spend(WorkOf(shape)));
  }
  std::erase_if(shapes, [](const Shape& shape) { return shape.types == 0; });

  if (FindMember(json, "$ref") != nullptr) {
    ABSL_ASSIGN_OR_RETURN(const Subschema target, Resolve(schema));
    ABSL_ASSIGN_OR_RETURN(shapes, Narrow(std::move(shapes), target, depth + 1));
  }
  for (const std::string_view keyword : {"allOf", "anyOf", "oneOf"}) {
    if (FindMember(json, keyword) == nullptr) continue;
    ABSL_ASSIGN_OR_RETURN(shapes, Branch(shapes, schema, keyword, depth + 1));
  }
  return shapes;
}

absl::StatusOr<std::vector<Shape>> SchemaReader::Branch(const Shapes& shapes,
                                                        const Subschema& schema,
                                                        std::string_view keyword, int depth) {
  const Json& list = *FindMember(*schema.json, keyword);
  const std::string path = absl::StrCat(schema.path, ".", keyword);
  if (!list.is_array() || list.empty()) return SchemaError(path, "must be an array of schemas");
  ABSL_RETURN_IF_ERROR(Spend(std::ssize(list)));
  Shapes all = keyword == "allOf" ? shapes : Shapes();
  for (size_t i = 0; i < list.size(); ++i) {
    const Subschema part = Descend(schema, list[i], absl::StrCat(keyword, "[", i, "]"));
    if (keyword == "allOf") {
      ABSL_ASSIGN_OR_RETURN(all, Narrow(std::move(all), part, depth));
      continue;
    }
    for (const Shape& shape : shapes) ABSL_RETURN_IF_ERROR(Spend(WorkOf(shape)));
    ABSL_ASSIGN_OR_RETURN(Shapes own, Narrow(shapes, part, depth));
    if (keyword == "oneOf") {
      ABSL_ASSIGN_OR_RETURN(const bool apart, AreDisjoint(all, own, kDiscriminatorLevels, depth));
      if (!apart) {
        return SchemaError(path,
                           "is supported only if its alternatives differ in their type, in their "
                           "constant values, or in those of a required property; anyOf always is");
      }
    }
    std::ranges::move(own, std::back_inserter(all));
  }
  return all;
}

absl::StatusOr<Subschema> SchemaReader::Resolve(const Subschema& schema) {
  const std::string path = schema.path + ".$ref";
  ABSL_ASSIGN_OR_RETURN(const std::string reference,
                        JsonAs<std::string>(*FindMember(*schema.json, "$ref"), path));
  if (schema.rebased) return SchemaError(path, "is not supported under a nested $id");
  std::string_view pointer = reference;
  if (const Json* id = Lookup(*root_.json, "$id"); IsBase(id)) {
    absl::ConsumePrefix(&pointer, id->get_ref<const std::string&>());
  }
  if (pointer.empty() || pointer == "#") return root_;
  if (!absl::ConsumePrefix(&pointer, "#/")) {
    return SchemaError(path, R"(is supported only within the schema, as in "#/$defs/name")");
  }
  Subschema target = root_;
  const std::string decoded = DecodePercents(pointer);
  for (const std::string_view token : absl::StrSplit(decoded, '/')) {
    const std::string key = absl::StrReplaceAll(token, {{"~1", "/"}, {"~0", "~"}});
    const Json& parent = *target.json;
    const Json* child = Lookup(parent, key);
    if (size_t i = 0; parent.is_array() && absl::SimpleAtoi(key, &i) && i < parent.size()) {
      child = &parent[i];
    }
    if (child == nullptr) return SchemaError(path, "points to nothing");
    target = {child, ExtendPath(target.path, token),
              target.rebased || IsBase(Lookup(*child, "$id"))};
  }
  return target;
}

const Json* SchemaReader::Lookup(const Json& parent, std::string_view key) {
  if (!parent.is_object()) return nullptr;
  const auto [index, is_new] = indexes_.try_emplace(&parent);
  if (is_new) {
    for (const auto& [name, member] : parent.get_ref<const Json::object_t&>()) {
      if (!member.is_null()) index->second.emplace(name, &member);
    }
  }
  const auto found = index->second.find(key);
  return found == index->second.end() ? nullptr : found->second;
}

absl::StatusOr<bool> SchemaReader::AreDisjoint(const Shapes& a, const Shapes& b, int levels,
                                               int depth) {
  for (const Shape& first : a) {
    for (const Shape& second : b) {
      ABSL_ASSIGN_OR_RETURN(const bool apart, AreDisjoint(first, second, levels, depth));
      if (!apart) return false;
    }
  }
  return true;
}

absl::StatusOr<bool> SchemaReader::AreDisjoint(const Shape& a, const Shape& b, int levels,
                                               int depth) {
  const auto count = [](const Shape& shape) {
    return shape.values ? std::ssize(*shape.values) : 0;
  };
  const int64_t listed_weight = (a.values ? a.weight : 0) + (b.values ? b.weight : 0);
  ABSL_RETURN_IF_ERROR(Spend(1 + count(a) * count(b) + listed_weight / 2));
  const JsonTypes shared = a.types & b.types;
  if (shared == 0 || ListsOthers(a, b) || ListsOthers(b, a)) return true;
  if (shared != kObjectType || levels == 0) return false;
  for (const Shape* shape : {&a, &b}) {
    for (const std::string& name : shape->required) {
      ABSL_ASSIGN_OR_RETURN(const Shapes in_a, Read(a.SchemaOfProperty(name), depth + 1));
      ABSL_ASSIGN_OR_RETURN(const Shapes in_b, Read(b.SchemaOfProperty(name), depth + 1));
      ABSL_ASSIGN_OR_RETURN(const bool apart, AreDisjoint(in_a, in_b, levels - 1, depth + 1));
      if (apart) return true;
    }
  }
  return false;
}

}  // namespace baton
