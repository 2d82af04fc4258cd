#include "router/text/jinja/template.h"

#include <cstdint>
#include <string>

#include "absl/status/status_macros.h"
#include "router/text/jinja/evaluator.h"
#include "router/text/jinja/parser.h"

namespace baton::jinja {

absl::StatusOr<Template> Template::Compile(std::string_view source) {
  ABSL_ASSIGN_OR_RETURN(Body body, Parse(source));
  return Template(std::make_shared<Body>(std::move(body)));
}

absl::StatusOr<Text> Template::Render(const Dict& variables, absl::Time now,
                                      const Limits& limits) const {
  return Evaluate(*body_, variables, limits, now);
}

Value FromJson(const Json& json, Origin origin, Budget& budget) {
  if (json.is_null() || !budget.Spend(1)) return Value::None();
  if (json.is_boolean()) return Value::Bool(json.get<bool>());
  if (json.is_string()) return Value::String(Text(json.get<std::string>(), origin));
  if (json.is_number_float()) return Value::Float(json.get<double>());
  if (json.is_number_unsigned() && !std::in_range<int64_t>(json.get<uint64_t>())) {
    return Value::LargeInt(json.get<uint64_t>());
  }
  if (json.is_number()) return Value::Int(json.get<int64_t>());
  if (json.is_array()) {
    Items items;
    for (const Json& item : json) items.push_back(FromJson(item, origin, budget));
    return Value::Sequence(Kind::kList, std::move(items), budget);
  }
  Dict dict;
  for (const auto& [key, value] : json.get_ref<const Json::object_t&>()) {
    dict.Set(Value::String(Text(key, origin)), FromJson(value, origin, budget), budget);
  }
  return Value::Mapping(std::move(dict), budget);
}

}  // namespace baton::jinja
