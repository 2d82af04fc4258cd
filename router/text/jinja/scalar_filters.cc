// The filters that take their input as one string, number or value.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "router/text/jinja/builtins.h"
#include "router/text/jinja/format.h"
#include "router/text/jinja/operators.h"
#include "router/text/jinja/printer.h"

namespace baton::jinja {
namespace {

// Calls a method of str on the text of the input.
Result CallOnText(const Call& call, std::string_view method, Items arguments) {
  return Invoke(*FindStringMethod(method), ToString(call.self, call.budget), {std::move(arguments)},
                call.context);
}

Result Trim(const Call& call) { return CallOnText(call, "strip", {call.Or(0, Value::None())}); }
Result Center(const Call& call) { return CallOnText(call, "center", {call.Or(0, Value::Int(80))}); }

Result Replace(const Call& call) {
  return CallOnText(
      call, "replace",
      {ToString(call[0], call.budget), ToString(call[1], call.budget), call.Or(2, Value::None())});
}

template <Case kCase>
Result Recase(const Call& call) {
  return Value::String(ChangeCase(ToString(call.self, call.budget).text(), kCase, call.budget));
}

Result Stringify(const Call& call) { return ToString(call.self, call.budget); }
Result Escape(const Call& call) { return EscapeHtml(call.self, call.budget); }

Result MarkSafe(const Call& call) {
  TextBuilder out(call.budget);
  Print(call.self, out);
  return Value::String(out.Finish(), Kind::kMarkup);
}

Result Default(const Call& call) {
  const bool missing = call.self.is_undefined() || (call.Flag(1) && !call.self.IsTrue());
  return missing ? call.Or(0, Value::String("")) : call.self;
}

Result Attribute(const Call& call) {
  return call.self.is_dict() ? BindMethod(call.self, call[0]) : GetAttribute(call.self, call[0]);
}

Result Format(const Call& call) {
  Value values = Value::Sequence(Kind::kTuple, call.arguments.positional, call.budget);
  if (!call.arguments.keywords.empty()) {
    ABSL_ASSIGN_OR_RETURN(values, Invoke(*FindGlobal("dict"), {}, call.arguments, call.context));
  }
  return FormatPercent(ToString(call.self, call.budget).text(), values, call.budget);
}

// One level of indentation, given as a string or as a number of spaces.
absl::StatusOr<Text> Indentation(const Value& width, Budget& budget) {
  if (width.is_string()) return Substring(width.text(), 0, width.text().size(), budget);
  if (!width.is_integer()) return Unsupported("indent by", width);
  TextBuilder spaces(budget);
  spaces.AppendRepeated(Text(" "), width.integer());
  return spaces.Finish();
}

Result Indent(const Call& call) {
  if (!call.self.is_string()) return Unsupported("indent", call.self);
  ABSL_ASSIGN_OR_RETURN(const Text indent, Indentation(call.Or(0, Value::Int(4)), call.budget));
  // The extra newline keeps a last line that is empty.
  TextBuilder terminated(call.budget);
  terminated.Append(call.self.text());
  terminated.Append("\n");
  const Text text = terminated.Finish();
  TextBuilder out(call.budget);
  for (const auto& [begin, end] : FindLines(text.view(), /*keep_ends=*/false, call.budget)) {
    if (begin > 0) out.Append("\n");
    if (begin == 0 ? call.Flag(1) : begin < end || call.Flag(2)) out.Append(indent);
    out.Append(text, begin, end);
  }
  return Value::String(out.Finish());
}

Result Truncate(const Call& call) {
  if (!call.self.is_string()) return Unsupported("truncate", call.self);
  const Text& text = call.self.text();
  const Value ending = call.Or(2, Value::String("..."));
  const int64_t length = call.IntOr(0, 255);
  const int64_t leeway = call.IntOr(3, 5);
  const int64_t ending_length = CountCharacters(ending.view());
  if (length < ending_length || leeway < 0) {
    return absl::InvalidArgumentError("truncate() was given too small a length or leeway");
  }
  ABSL_ASSIGN_OR_RETURN(const int64_t actual, Length(call.self, call.budget));
  if (actual - length <= leeway) return call.self;
  size_t end = OffsetOfCharacter(text.view(), length - ending_length);
  if (!call.Flag(1)) end = std::min(end, text.view().substr(0, end).rfind(' '));
  TextBuilder out(call.budget);
  out.Append(text, 0, end);
  out.Append(ending.text());
  return Value::String(out.Finish());
}

Result WordCount(const Call& call) {
  const Value text = ToString(call.self, call.budget);
  int64_t count = 0;
  bool in_word = false;
  for (size_t offset = 0; offset < text.text().size() && call.budget.Spend(1);) {
    const auto [code, size] = CharacterAt(text.view(), offset);
    const bool was_in_word = std::exchange(in_word, IsAlpha(code) || IsDigit(code) || code == '_');
    if (in_word && !was_in_word) ++count;
    offset += size;
  }
  return Value::Int(count);
}

// The filter that transformers puts in place of Jinja's, which would escape HTML and sort keys.
Result ToJson(const Call& call) {
  JsonStyle style{.ensure_ascii = call.Flag(0), .sort_keys = call.Flag(3)};
  if (call.Has(1) && !call[1].is_none()) {
    ABSL_ASSIGN_OR_RETURN(style.indent, Indentation(call[1], call.budget));
    style.item_separator = Text(",");
  }
  if (call.Has(2) && !call[2].is_none()) {
    ABSL_ASSIGN_OR_RETURN(const Value separators, Iterate(call[2], call.budget));
    const Items& pair = separators.items();
    if (pair.size() != 2 || !pair[0].is_string() || !pair[1].is_string()) {
      return absl::InvalidArgumentError("the separators of tojson() must be two strings");
    }
    style.item_separator = pair[0].text();
    style.key_separator = pair[1].text();
  }
  TextBuilder out(call.budget);
  ABSL_RETURN_IF_ERROR(PrintJson(call.self, style, out));
  return Value::String(out.Finish());
}

std::optional<double> AsFloat(const Value& value, Budget& budget) {
  if (value.is_number()) return value.number();
  if (!value.is_string() || !budget.SpendBytes(value.text().size())) return std::nullopt;
  double number = 0;
  return absl::SimpleAtod(value.view(), &number) ? std::optional(number) : std::nullopt;
}

Result ToFloat(const Call& call) {
  if (call.self.is_undefined()) return Unsupported("convert", call.self);
  const std::optional<double> number = AsFloat(call.self, call.budget);
  return number.has_value() ? Value::Float(*number) : call.Or(0, Value::Float(0));
}

Result ToInt(const Call& call) {
  if (call.self.is_undefined()) return Unsupported("convert", call.self);
  if (call.self.is_integer()) return Value::Int(call.self.integer());
  const int64_t base = call.IntOr(1, 10);
  if (base != 10 && base != 16) return absl::InvalidArgumentError("int() takes base 10 or 16");
  const std::optional<double> number = AsFloat(call.self, call.budget);
  if (int64_t whole = 0;
      call.self.is_string() && (base == 10 ? absl::SimpleAtoi(call.self.view(), &whole)
                                           : absl::SimpleHexAtoi(call.self.view(), &whole))) {
    return Value::Int(whole);
  }
  if (!number.has_value() || std::isnan(*number)) return call.Or(0, Value::Int(0));
  if (std::abs(*number) >= 0x1p63)
    return absl::InvalidArgumentError("an integer overflows 64 bits");
  return Value::Int(static_cast<int64_t>(*number));
}

Result Abs(const Call& call) {
  if (!call.self.is_number()) return Unsupported("take the magnitude of", call.self);
  const Value sign = Value::Int(std::signbit(call.self.number()) ? -1 : 1);
  return Apply(Operator::kMultiply, call.self, sign, call.budget);
}

Result Round(const Call& call) {
  // A double has no digits beyond this place.
  constexpr int64_t kMaxPlaces = 324;
  if (!call.self.is_number()) return Unsupported("round", call.self);
  const auto places = static_cast<int>(std::clamp(call.IntOr(0, 0), -kMaxPlaces, kMaxPlaces));
  const std::string_view method = call.Has(1) ? call[1].view() : "common";
  const double number = call.self.number();
  const double scale = std::pow(10.0, places);
  if (method == "ceil") return Value::Float(std::ceil(number * scale) / scale);
  if (method == "floor") return Value::Float(std::floor(number * scale) / scale);
  if (method != "common") return absl::InvalidArgumentError("round() has no such method");
  if (places < 0) {
    const double unit = std::pow(10.0, -places);
    const double rounded = std::nearbyint(number / unit) * unit;
    const bool whole = call.self.is_integer() && std::abs(rounded) < 0x1p63;
    return whole ? Value::Int(static_cast<int64_t>(rounded)) : Value::Float(rounded);
  }
  if (call.self.is_integer()) return Value::Int(call.self.integer());
  // Printing rounds the exact binary value, as Python does; scaling first would round twice.
  const Value printed = Value::String(absl::StrFormat("%.*f", places, number));
  return Value::Float(AsFloat(printed, call.budget).value_or(number));
}

constexpr Builtin kScalarFilters[] = {
    {"abs", "", Abs},
    {"attr", "name:str", Attribute},
    {"capitalize", "", Recase<Case::kCapitalized>},
    {"center", "width:int?", Center},
    {"d", "default_value? boolean?", Default},
    {"default", "default_value? boolean?", Default},
    {"e", "", Escape},
    {"escape", "", Escape},
    {"float", "default?", ToFloat},
    {"format", "*", Format},
    {"indent", "width? first? blank?", Indent},
    {"int", "default? base:int?", ToInt},
    {"lower", "", Recase<Case::kLower>},
    {"replace", "old new count:int?", Replace},
    {"round", "precision:int? method:str?", Round},
    {"safe", "", MarkSafe},
    {"string", "", Stringify},
    {"title", "", Recase<Case::kHeadline>},
    {"tojson", "ensure_ascii? indent? separators? sort_keys?", ToJson},
    {"trim", "chars:str?", Trim},
    {"truncate", "length:int? killwords? end:str? leeway:int?", Truncate},
    {"upper", "", Recase<Case::kUpper>},
    {"wordcount", "", WordCount},
};

}  // namespace

const Builtin* FindScalarFilter(std::string_view name) { return FindBuiltin(kScalarFilters, name); }

}  // namespace baton::jinja
