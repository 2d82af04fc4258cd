// Writes values as text exactly as Python does: str, repr and json.dumps. Safe from any thread.
#pragma once

#include <optional>

#include "absl/status/status.h"
#include "router/text/jinja/budget.h"
#include "router/text/jinja/text.h"
#include "router/text/jinja/value.h"

namespace baton::jinja {

// str(value). An undefined value prints as nothing.
void Print(const Value& value, TextBuilder& out);
void PrintRepr(const Value& value, TextBuilder& out);

// str(value) as a value. A string is returned as it is.
Value ToString(const Value& value, Budget& budget);

// str(value) as markup, with HTML's special characters escaped unless it is markup already.
Value EscapeHtml(const Value& value, Budget& budget);

struct JsonStyle {
  bool ensure_ascii = false;
  bool sort_keys = false;
  // If set, every element is on a line of its own, after one of these per level.
  std::optional<Text> indent;
  Text item_separator{", "};
  Text key_separator{": "};
};

absl::Status PrintJson(const Value& value, const JsonStyle& style, TextBuilder& out);

}  // namespace baton::jinja
