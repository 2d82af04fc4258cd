#include "router/grammar/schema_keywords.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <string>
#include <string_view>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace baton {
namespace {

// A higher limit on a count is lowered to this.
constexpr int kMaxCount = 1 << 20;
constexpr int64_t kMaxMultiple = int64_t{1} << 31;

// Each with the one value that asserts nothing, as JSON, if it has one.
constexpr std::pair<std::string_view, std::string_view> kUnsupported[] = {
    {"$dynamicRef", ""},
    {"$recursiveRef", ""},
    {"contains", ""},
    {"dependencies", "{}"},
    {"dependentRequired", "{}"},
    {"dependentSchemas", "{}"},
    {"if", ""},
    {"maxProperties", ""},
    {"minProperties", "0"},
    {"not", "false"},
    {"patternProperties", "{}"},
    {"propertyNames", R"({"type":"string"})"},
    {"unevaluatedItems", "true"},
    {"unevaluatedProperties", "true"},
    {"uniqueItems", "false"},
};

constexpr std::pair<std::string_view, JsonTypes> kTypes[] = {
    {"null", kNullType},      {"boolean", kBooleanType}, {"integer", kIntegerType},
    {"number", kNumberTypes}, {"string", kStringType},   {"array", kArrayType},
    {"object", kObjectType},
};

// Unlike Json's own comparison, it ignores the order of keys.
bool AreEqual(const Json& a, const Json& b) {
  if (a.is_array() && b.is_array())
    return std::equal(a.begin(), a.end(), b.begin(), b.end(), AreEqual);
  if (!a.is_object() || !b.is_object()) return a == b;
  if (a.size() != b.size()) return false;
  absl::flat_hash_map<std::string_view, const Json*> members;
  for (const auto& [key, value] : b.get_ref<const Json::object_t&>()) members[key] = &value;
  return std::ranges::all_of(a.get_ref<const Json::object_t&>(), [&](const auto& member) {
    const auto other = members.find(member.first);
    return other != members.end() && AreEqual(member.second, *other->second);
  });
}

int64_t WeightOfText(std::string_view text) {
  constexpr size_t kBytesPerUnit = 64;
  return text.size() / kBytesPerUnit;
}

// What lies deeper than `levels` is only counted.
int64_t WeightOf(const Json& value, int levels) {
  if (value.is_string()) return WeightOfText(value.get_ref<const std::string&>());
  if (!value.is_structured()) return 0;
  int64_t weight = std::ssize(value);
  if (levels == 0) return weight;
  for (auto item = value.begin(); item != value.end(); ++item) {
    weight += WeightOf(*item, levels - 1) + (value.is_object() ? WeightOfText(item.key()) : 0);
  }
  return weight;
}

class KeywordReader {
 public:
  KeywordReader(const Subschema& schema, Shape& shape) : schema_(schema), shape_(shape) {}

  absl::Status Run() {
    for (const auto& [keyword, neutral] : kUnsupported) {
      const Json* value = Find(keyword);
      if (value != nullptr && DumpJson(*value) != neutral)
        return Error(keyword, "is not supported");
    }
    ABSL_RETURN_IF_ERROR(ReadType());
    ABSL_RETURN_IF_ERROR(ReadValues());
    ABSL_RETURN_IF_ERROR(ReadNumber());
    ABSL_RETURN_IF_ERROR(ReadString());
    ABSL_RETURN_IF_ERROR(ReadItems());
    ABSL_RETURN_IF_ERROR(ReadProperties());
    return ReadRequired();
  }

 private:
  // Notes that the schema describes `types` if it has the keyword.
  const Json* Find(std::string_view keyword, JsonTypes types = 0) {
    const Json* value = FindMember(*schema_.json, keyword);
    if (value != nullptr) shape_.described_types |= types;
    return value;
  }
  std::string PathOf(std::string_view keyword) const {
    return absl::StrCat(schema_.path, ".", keyword);
  }
  absl::Status Error(std::string_view keyword, std::string_view complaint) const {
    return SchemaError(PathOf(keyword), complaint);
  }

  absl::Status ReadType() {
    const Json* value = Find("type");
    if (value == nullptr) return absl::OkStatus();
    JsonTypes types = 0;
    for (const Json& name : value->is_array() ? *value : Json::array({*value})) {
      const auto* found =
          std::ranges::find_if(kTypes, [&](auto type) { return name == type.first; });
      if (found == std::end(kTypes)) return Error("type", "has a value that is no JSON type");
      types |= found->second;
    }
    shape_.types &= types;
    return absl::OkStatus();
  }

  absl::Status ReadValues() {
    if (const Json* list = Find("enum")) {
      if (!list->is_array()) return Error("enum", "must be an array");
      std::vector<const Json*> values;
      for (const Json& value : *list) values.push_back(&value);
      KeepValues("enum", std::move(values));
    }
    // Here null is a value, and does not mean unset.
    if (const auto value = schema_.json->find("const"); value != schema_.json->end()) {
      KeepValues("const", {&*value});
    }
    return absl::OkStatus();
  }

  void KeepValues(std::string_view keyword, std::vector<const Json*> values) {
    if (shape_.values.has_value()) {
      std::erase_if(values, [&](const Json* value) {
        return std::ranges::none_of(*shape_.values,
                                    [&](const Json* known) { return AreEqual(*known, *value); });
      });
    }
    shape_.values = std::move(values);
    shape_.values_path = PathOf(keyword);
  }

  absl::Status ReadNumber() {
    for (const std::string_view keyword :
         {"minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"}) {
      const Json* value = Find(keyword, kNumberTypes);
      if (value == nullptr) continue;
      if (!value->is_number()) return Error(keyword, "must be a number");
      const NumberRange::Bound bound = {value->get<NumberRange::Number>(), keyword[0] == 'e'};
      keyword.ends_with("inimum") ? shape_.range.RaiseLow(bound) : shape_.range.LowerHigh(bound);
    }
    const Json* value = Find("multipleOf", kNumberTypes);
    if (value == nullptr) return absl::OkStatus();
    const absl::StatusOr<int32_t> multiple = JsonAs<int32_t>(*value, "");
    if (multiple.ok() && *multiple > 0) {
      shape_.multiple = std::lcm(std::max<int64_t>(shape_.multiple, 1), *multiple);
      shape_.multiple_path = PathOf("multipleOf");
      shape_.types &= ~kFractionType;
      if (shape_.multiple <= kMaxMultiple) return absl::OkStatus();
    }
    return Error("multipleOf", "is supported only as a positive integer of 32 bits");
  }

  absl::Status ReadCounts(std::string_view noun, JsonTypes type, CountRange& range) {
    for (const std::string_view side : {"min", "max"}) {
      const std::string keyword = absl::StrCat(side, noun);
      const Json* value = Find(keyword, type);
      if (value == nullptr) continue;
      const double count = value->is_number() ? value->get<double>() : -1;
      if (count < 0 || count != std::floor(count)) return Error(keyword, "must be a count");
      if (side == "max") {
        range.max = std::min<double>({count, kMaxCount, static_cast<double>(range.max)});
      } else if (count <= kMaxCount) {
        range.min = std::max(range.min, static_cast<int>(count));
      } else {
        return Error(keyword, absl::StrCat("must be at most ", kMaxCount));
      }
    }
    return absl::OkStatus();
  }

  absl::Status ReadString() {
    for (const std::string_view keyword : {"pattern", "format"}) {
      const bool is_format = keyword == "format";
      const Json* value = Find(keyword, kStringType);
      if (value == nullptr) continue;
      ABSL_ASSIGN_OR_RETURN(std::string text, JsonAs<std::string>(*value, PathOf(keyword)));
      const bool is_known = std::ranges::any_of(shape_.text_rules, [&](const auto& rule) {
        return rule.is_format == is_format && rule.value == text;
      });
      if (!is_known) shape_.text_rules.push_back({PathOf(keyword), std::move(text), is_format});
    }
    return ReadCounts("Length", kStringType, shape_.length);
  }

  // Drafts before 2020 list the first items under `items`.
  absl::Status ReadItems() {
    const Json* items = Find("items", kArrayType);
    const bool is_old = items != nullptr && items->is_array();
    if (is_old && Find("prefixItems") != nullptr) return Error("items", "must be a schema");
    const std::string_view first_keyword = is_old ? "items" : "prefixItems";
    const std::string_view other_keyword = is_old ? "additionalItems" : "items";
    const Json* first = Find(first_keyword, kArrayType);
    if (first != nullptr && !first->is_array()) return Error(first_keyword, "must be an array");

    std::vector<AllOf>& schemas = shape_.first_items;
    const size_t num_first = first == nullptr ? 0 : first->size();
    schemas.resize(std::max(schemas.size(), num_first), shape_.other_items);
    for (size_t i = 0; i < num_first; ++i) {
      schemas[i].push_back(Descend(schema_, (*first)[i], absl::StrCat(first_keyword, "[", i, "]")));
    }
    if (const Json* other = Find(other_keyword)) {
      shape_.other_items.push_back(Descend(schema_, *other, other_keyword));
      for (size_t i = num_first; i < schemas.size(); ++i) {
        schemas[i].push_back(shape_.other_items.back());
      }
    }
    return ReadCounts("Items", kArrayType, shape_.num_items);
  }

  AllOf& AddProperty(const std::string& name) {
    const auto [entry, is_new] = shape_.properties.try_emplace(name, shape_.other_properties);
    if (is_new) shape_.names.push_back(name);
    return entry->second;
  }

  absl::Status ReadProperties() {
    std::set<std::string> own;
    if (const Json* properties = Find("properties", kObjectType)) {
      if (!properties->is_object()) return Error("properties", "must be an object");
      shape_.lists_properties = true;
      for (const auto& [name, property] : properties->items()) {
        AddProperty(name).push_back(Descend(schema_, property, "properties." + name));
        own.insert(name);
      }
    }
    if (const Json* other = Find("additionalProperties", kObjectType)) {
      shape_.other_properties.push_back(Descend(schema_, *other, "additionalProperties"));
      for (auto& [name, schemas] : shape_.properties) {
        if (!own.contains(name)) schemas.push_back(shape_.other_properties.back());
      }
    }
    return absl::OkStatus();
  }

  absl::Status ReadRequired() {
    const Json* required = Find("required", kObjectType);
    if (required == nullptr) return absl::OkStatus();
    if (!required->is_array()) return Error("required", "must be an array");
    for (const Json& item : *required) {
      ABSL_ASSIGN_OR_RETURN(std::string name, JsonAs<std::string>(item, PathOf("required")));
      AddProperty(name);
      shape_.required.insert(std::move(name));
    }
    return absl::OkStatus();
  }

  const Subschema& schema_;
  Shape& shape_;
};

}  // namespace

absl::Status ApplyKeywords(const Subschema& schema, Shape& shape) {
  return KeywordReader(schema, shape).Run();
}

int64_t WeightOfKeywords(const Json& schema) {
  // These hold schemas that are weighed when their turn comes, or are never read.
  constexpr std::string_view kPassedOver[] = {"$defs",       "allOf",    "anyOf", "definitions",
                                              "description", "examples", "oneOf"};
  int64_t weight = std::ssize(schema);
  for (const auto& [keyword, value] : schema.get_ref<const Json::object_t&>()) {
    if (std::ranges::count(kPassedOver, keyword) > 0) continue;
    weight += WeightOf(value, keyword == "enum" || keyword == "const" ? kMaxJsonDepth : 1);
  }
  return weight;
}

}  // namespace baton
