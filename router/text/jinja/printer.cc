#include "router/text/jinja/printer.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace baton::jinja {
namespace {

// The fewest digits that read back as `number`, with an exponent outside [1e-4, 1e16).
std::string FormatFloat(double number) {
  if (std::isnan(number)) return "nan";
  const double magnitude = std::abs(number);
  const bool fixed = magnitude == 0 || (magnitude >= 1e-4 && magnitude < 1e16);
  std::array<char, 32> buffer{};
  const std::to_chars_result end =
      std::to_chars(buffer.data(), buffer.data() + buffer.size(), number,
                    fixed ? std::chars_format::fixed : std::chars_format::scientific);
  std::string text(buffer.data(), end.ptr);
  if (fixed && text.find('.') == std::string::npos) text += ".0";
  return text;
}

std::string FormatNumber(const Value& value) {
  if (value.is_integer()) return absl::StrCat(value.integer());
  return value.has_text() ? std::string(value.view()) : FormatFloat(value.number());
}

// Copies `text`, but for the characters to which `escape` gives another spelling.
void PrintEscaped(const Text& text, absl::FunctionRef<std::string(char32_t)> escape,
                  TextBuilder& out) {
  size_t copied = 0;
  for (size_t offset = 0; offset < text.size() && out.budget().ok();) {
    const auto [code, size] = CharacterAt(text.view(), offset);
    if (const std::string spelling = escape(code); !spelling.empty()) {
      if (copied < offset) out.Append(text, copied, offset);
      out.Append(spelling, text.OriginAt(offset));
      copied = offset + size;
    }
    offset += size;
  }
  out.Append(text, copied, text.size());
}

// The escapes that Python and JSON have in common.
std::string EscapeCommon(uint32_t code, char quote) {
  if (code == '\n') return "\\n";
  if (code == '\r') return "\\r";
  if (code == '\t') return "\\t";
  if (code == '\\' || code == static_cast<uint8_t>(quote)) return {'\\', static_cast<char>(code)};
  return "";
}

std::string EscapeForPython(uint32_t code, char quote) {
  std::string common = EscapeCommon(code, quote);
  if (!common.empty() || IsPrintable(code)) return common;
  if (code <= 0xFF) return absl::StrFormat("\\x%02x", code);
  return code <= 0xFFFF ? absl::StrFormat("\\u%04x", code) : absl::StrFormat("\\U%08x", code);
}

std::string EscapeForJson(uint32_t code, bool ensure_ascii) {
  if (code == '\b') return "\\b";
  if (code == '\f') return "\\f";
  std::string common = EscapeCommon(code, '"');
  if (!common.empty() || (code >= ' ' && (code < 0x7F || !ensure_ascii))) return common;
  if (code <= 0xFFFF) return absl::StrFormat("\\u%04x", code);
  code -= 0x10000;
  return absl::StrFormat("\\u%04x\\u%04x", 0xD800 + (code >> 10), 0xDC00 + (code & 0x3FF));
}

std::string EscapeForHtml(char32_t code) {
  switch (code) {
    case '&':
      return "&amp;";
    case '<':
      return "&lt;";
    case '>':
      return "&gt;";
    case '"':
      return "&#34;";
    case '\'':
      return "&#39;";
    default:
      return "";
  }
}

void PrintStringRepr(const Text& text, TextBuilder& out) {
  const auto holds = [&](char quote) { return text.view().find(quote) != std::string_view::npos; };
  const std::string_view quote = holds('\'') && !holds('"') ? "\"" : "'";
  out.Append(quote);
  PrintEscaped(text, [&](char32_t code) { return EscapeForPython(code, quote[0]); }, out);
  out.Append(quote);
}

void PrintSequenceRepr(const Value& sequence, TextBuilder& out) {
  const bool is_tuple = sequence.kind() == Kind::kTuple;
  out.Append(is_tuple ? "(" : "[");
  std::string_view separator;
  for (const Value& item : sequence.items()) {
    out.Append(separator);
    PrintRepr(item, out);
    separator = ", ";
  }
  if (is_tuple && sequence.items().size() == 1) out.Append(",");
  out.Append(is_tuple ? ")" : "]");
}

void PrintDictRepr(const Dict& dict, TextBuilder& out) {
  out.Append("{");
  std::string_view separator;
  for (const auto& [key, value] : dict.entries()) {
    out.Append(separator);
    PrintRepr(key, out);
    out.Append(": ");
    PrintRepr(value, out);
    separator = ", ";
  }
  out.Append("}");
}

class JsonPrinter {
 public:
  JsonPrinter(const JsonStyle& style, TextBuilder& out) : style_(style), out_(out) {}

  absl::Status Write(const Value& value) {
    if (value.is_dict()) return WriteObject(value.dict());
    if (value.kind() == Kind::kList || value.kind() == Kind::kTuple) {
      return WriteArray(value.items());
    }
    if (value.is_string()) {
      WriteString(value.text());
    } else {
      ABSL_ASSIGN_OR_RETURN(const std::string scalar, FormatScalar(value));
      out_.Append(scalar);
    }
    return out_.budget().status();
  }

 private:
  static absl::StatusOr<std::string> FormatScalar(const Value& value) {
    if (value.is_none()) return "null";
    if (value.kind() == Kind::kBool) return value.IsTrue() ? "true" : "false";
    if (!value.is_number()) return Unsupported("make JSON of", value);
    if (std::isnan(value.number())) return "NaN";
    if (std::isinf(value.number())) return value.number() > 0 ? "Infinity" : "-Infinity";
    return FormatNumber(value);
  }

  void WriteString(const Text& text) {
    out_.Append("\"");
    PrintEscaped(
        text, [&](char32_t code) { return EscapeForJson(code, style_.ensure_ascii); }, out_);
    out_.Append("\"");
  }

  absl::Status WriteArray(const Items& items) {
    Open("[");
    for (size_t i = 0; i < items.size(); ++i) {
      StartElement(i);
      ABSL_RETURN_IF_ERROR(Write(items[i]));
    }
    return Close("]", items.size());
  }

  absl::Status WriteObject(const Dict& dict) {
    std::vector<const Dict::Entry*> entries;
    entries.reserve(dict.size());
    for (const Dict::Entry& entry : dict.entries()) {
      if (style_.sort_keys && !entry.first.is_string()) {
        return Unsupported("sort the keys of JSON with", entry.first);
      }
      entries.push_back(&entry);
    }
    if (style_.sort_keys) {
      std::ranges::sort(entries, {}, [](const Dict::Entry* entry) { return entry->first.view(); });
    }
    Open("{");
    for (size_t i = 0; i < entries.size(); ++i) {
      const auto& [key, value] = *entries[i];
      StartElement(i);
      if (key.is_string()) {
        WriteString(key.text());
      } else {
        ABSL_ASSIGN_OR_RETURN(const std::string scalar, FormatScalar(key));
        WriteString(Text(scalar));
      }
      out_.Append(style_.key_separator);
      ABSL_RETURN_IF_ERROR(Write(value));
    }
    return Close("}", entries.size());
  }

  void Open(std::string_view bracket) {
    out_.Append(bracket);
    ++level_;
  }

  absl::Status Close(std::string_view bracket, size_t num_elements) {
    --level_;
    if (num_elements > 0) StartLine();
    out_.Append(bracket);
    return out_.budget().status();
  }

  void StartElement(size_t index) {
    if (index > 0) out_.Append(style_.item_separator);
    StartLine();
  }

  void StartLine() {
    if (!style_.indent.has_value()) return;
    out_.Append("\n");
    out_.AppendRepeated(*style_.indent, level_);
  }

  const JsonStyle& style_;
  TextBuilder& out_;
  int level_ = 0;
};

}  // namespace

void Print(const Value& value, TextBuilder& out) {
  if (value.is_string()) {
    out.Append(value.text());
  } else if (!value.is_undefined()) {
    PrintRepr(value, out);
  }
}

void PrintRepr(const Value& value, TextBuilder& out) {
  if (!out.budget().ok()) return;
  if (value.is_undefined()) {
    out.Append("Undefined");
  } else if (value.is_none()) {
    out.Append("None");
  } else if (value.kind() == Kind::kBool) {
    out.Append(value.IsTrue() ? "True" : "False");
  } else if (value.is_number()) {
    out.Append(FormatNumber(value));
  } else if (value.is_string()) {
    PrintStringRepr(value.text(), out);
  } else if (value.kind() == Kind::kList || value.kind() == Kind::kTuple) {
    PrintSequenceRepr(value, out);
  } else if (value.is_dict()) {
    PrintDictRepr(value.dict(), out);
  } else {
    // Python shows the insides of these, mostly with an address, which no prompt depends on.
    out.Append(absl::StrCat("<", value.TypeName(), ">"));
  }
}

Value ToString(const Value& value, Budget& budget) {
  if (value.is_string()) return value;
  TextBuilder out(budget);
  Print(value, out);
  return Value::String(out.Finish());
}

Value EscapeHtml(const Value& value, Budget& budget) {
  if (value.kind() == Kind::kMarkup) return value;
  TextBuilder out(budget);
  PrintEscaped(ToString(value, budget).text(), EscapeForHtml, out);
  return Value::String(out.Finish(), Kind::kMarkup);
}

absl::Status PrintJson(const Value& value, const JsonStyle& style, TextBuilder& out) {
  return JsonPrinter(style, out).Write(value);
}

}  // namespace baton::jinja
