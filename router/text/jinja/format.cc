#include "router/text/jinja/format.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "router/text/jinja/printer.h"

namespace baton::jinja {
namespace {

// How to write one value. Both syntaxes are parsed into this.
struct Field {
  char fill = ' ';
  // '<', '>', '^', or '=' for filling between the sign and the digits.
  char align = '>';
  std::string_view positive_sign;
  int width = 0;
  std::optional<int> precision;
  char type = 's';
};

absl::Status BadFormat(std::string_view problem) {
  return absl::InvalidArgumentError(absl::StrCat("a format string ", problem));
}

// Takes at most four digits, which bounds what a field can allocate. More fail as a bad type.
int ConsumeNumber(std::string_view& rest) {
  int number = 0;
  for (int i = 0; i < 4 && !rest.empty() && absl::ascii_isdigit(rest[0]); ++i) {
    number = 10 * number + (rest[0] - '0');
    rest.remove_prefix(1);
  }
  return number;
}

void ConsumeWidthAndPrecision(std::string_view& rest, Field& field) {
  field.width = ConsumeNumber(rest);
  if (absl::ConsumePrefix(&rest, ".")) field.precision = ConsumeNumber(rest);
}

// The digits of a number, without its sign.
absl::StatusOr<std::string> FormatMagnitude(const Value& value, const Field& field) {
  if (!value.is_number()) return Unsupported("format as a number", value);
  const double real = std::abs(value.number());
  const int precision = field.precision.value_or(6);
  if (field.type == 'f') return absl::StrFormat("%.*f", precision, real);
  if (field.type == 'e') return absl::StrFormat("%.*e", precision, real);
  if (field.type == 'g') return absl::StrFormat("%.*g", precision, real);
  if (!value.is_integer()) {
    if (field.type != 'd' || !std::isfinite(real))
      return Unsupported("format as an integer", value);
    return absl::StrFormat("%.0f", std::trunc(real));
  }
  const auto bits = static_cast<uint64_t>(value.integer());
  const uint64_t whole = value.integer() < 0 ? -bits : bits;
  if (field.type == 'x') return absl::StrFormat("%x", whole);
  if (field.type == 'X') return absl::StrFormat("%X", whole);
  return field.type == 'o' ? absl::StrFormat("%o", whole) : absl::StrCat(whole);
}

absl::Status WriteField(const Value& value, const Field& field, TextBuilder& out) {
  TextBuilder builder(out.budget());
  std::string_view sign;
  const bool numeric = absl::StrContains("dxXoefg", field.type);
  if (numeric) {
    ABSL_ASSIGN_OR_RETURN(const std::string digits, FormatMagnitude(value, field));
    builder.Append(digits);
    sign = std::signbit(value.number()) ? "-" : field.positive_sign;
  } else if (field.type == 's') {
    Print(value, builder);
  } else if (field.type == 'r') {
    PrintRepr(value, builder);
  } else {
    return BadFormat("has a conversion that is not supported");
  }
  const Text body = builder.Finish();
  const size_t size = !numeric && field.precision.has_value()
                          ? OffsetOfCharacter(body.view(), *field.precision)
                          : body.size();
  const int64_t padding = std::max<int64_t>(
      0, field.width - CountCharacters(body.view().substr(0, size)) - std::ssize(sign));
  const int64_t before = field.align == '<' ? 0 : padding / (field.align == '^' ? 2 : 1);
  const std::string fill(before, field.fill);
  out.Append(field.align == '=' ? absl::StrCat(sign, fill) : absl::StrCat(fill, sign));
  out.Append(body, 0, size);
  out.Append(std::string(padding - before, field.fill));
  return out.budget().status();
}

// Parses what follows "%" or "%(name)".
absl::StatusOr<Field> ConsumePercentField(std::string_view& rest) {
  Field field;
  const std::string_view flags = rest.substr(0, rest.find_first_not_of("-+ 0"));
  rest.remove_prefix(flags.size());
  ConsumeWidthAndPrecision(rest, field);
  if (rest.empty()) return BadFormat("ends within a field");
  field.type = rest[0] == 'i' ? 'd' : rest[0];
  rest.remove_prefix(1);
  if (absl::StrContains(flags, ' ')) field.positive_sign = " ";
  if (absl::StrContains(flags, '+')) field.positive_sign = "+";
  if (absl::StrContains(flags, '-')) {
    field.align = '<';
  } else if (absl::StrContains(flags, '0') && field.type != 's' && field.type != 'r') {
    field.align = '=';
    field.fill = '0';
  }
  return field;
}

// Parses what follows the name in a field of str.format.
absl::StatusOr<Field> ParseBraceField(std::string_view rest, const Value& value) {
  constexpr std::string_view kAlignments = "<>^=";
  Field field{.align = '<'};
  if (absl::ConsumePrefix(&rest, "!r")) {
    field.type = 'r';
  } else if (!absl::ConsumePrefix(&rest, "!s") && value.is_number()) {
    field.align = '>';
    if (value.kind() == Kind::kInt) field.type = 'd';
  }
  absl::ConsumePrefix(&rest, ":");
  if (rest.size() >= 2 && absl::StrContains(kAlignments, rest[1])) {
    field.fill = rest[0];
    rest.remove_prefix(1);
  }
  const bool aligned = !rest.empty() && absl::StrContains(kAlignments, rest[0]);
  if (aligned) {
    field.align = rest[0];
    rest.remove_prefix(1);
  }
  if (absl::ConsumePrefix(&rest, "+")) field.positive_sign = "+";
  if (absl::ConsumePrefix(&rest, "0")) {
    field.fill = '0';
    if (!aligned && value.is_number()) field.align = '=';
  }
  ConsumeWidthAndPrecision(rest, field);
  if (rest.size() == 1) field.type = rest[0];
  const bool cuts_number = value.is_number() && field.type == 's' && field.precision.has_value();
  if (rest.size() > 1 || cuts_number) return BadFormat("has a field that is not supported");
  return field;
}

// `next_index` counts the fields that have no name.
const Value* FindArgument(const Arguments& arguments, std::string_view name, size_t& next_index) {
  for (const auto& [keyword, value] : arguments.keywords) {
    if (keyword.view() == name) return &value;
  }
  size_t index = name.empty() ? next_index++ : 0;
  if (!name.empty() && !absl::SimpleAtoi(name, &index)) return nullptr;
  return index < arguments.positional.size() ? &arguments.positional[index] : nullptr;
}

// Copies `rest`, a tail of `format`, up to the first of `markers`. Returns whether there was one.
bool CopyUntil(std::string_view markers, const Text& format, std::string_view& rest,
               TextBuilder& out) {
  const size_t begin = format.size() - rest.size();
  rest.remove_prefix(std::min(rest.size(), rest.find_first_of(markers)));
  out.Append(format, begin, format.size() - rest.size());
  return !rest.empty() && out.budget().ok();
}

}  // namespace

Result FormatPercent(const Text& format, const Value& values, Budget& budget) {
  const Items positional = values.kind() == Kind::kTuple ? values.items() : Items{values};
  size_t num_used = 0;
  TextBuilder out(budget);
  for (std::string_view rest = format.view(); CopyUntil("%", format, rest, out);) {
    rest.remove_prefix(1);
    if (absl::ConsumePrefix(&rest, "%")) {
      out.Append("%");
      continue;
    }
    const Value* value = nullptr;
    if (rest.starts_with('(')) {
      const size_t close = rest.find(')');
      if (close == std::string_view::npos) return BadFormat("ends within a field");
      if (values.is_dict()) value = values.dict().Find(rest.substr(1, close - 1));
      rest.remove_prefix(close + 1);
    } else if (num_used < positional.size()) {
      value = &positional[num_used++];
    }
    if (value == nullptr) return BadFormat("has a field with no argument");
    ABSL_ASSIGN_OR_RETURN(const Field field, ConsumePercentField(rest));
    ABSL_RETURN_IF_ERROR(WriteField(*value, field, out));
  }
  if (num_used < positional.size() && !values.is_dict()) return BadFormat("has too few fields");
  return Value::String(out.Finish());
}

Result FormatBraces(const Text& format, const Arguments& arguments, Budget& budget) {
  size_t next_index = 0;
  TextBuilder out(budget);
  for (std::string_view rest = format.view(); CopyUntil("{}", format, rest, out);) {
    if (rest.starts_with("{{") || rest.starts_with("}}")) {
      out.Append(rest.substr(0, 1));
      rest.remove_prefix(2);
      continue;
    }
    const size_t close = rest.find('}');
    if (close == 0 || close == std::string_view::npos) return BadFormat("has an unmatched brace");
    const std::string_view inside = rest.substr(1, close - 1);
    rest.remove_prefix(close + 1);
    const std::string_view name = inside.substr(0, inside.find_first_of("!:"));
    const Value* value = FindArgument(arguments, name, next_index);
    if (value == nullptr) return BadFormat("has a field with no argument");
    ABSL_ASSIGN_OR_RETURN(const Field field, ParseBraceField(inside.substr(name.size()), *value));
    ABSL_RETURN_IF_ERROR(WriteField(*value, field, out));
  }
  return Value::String(out.Finish());
}

}  // namespace baton::jinja
