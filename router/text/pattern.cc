#include "router/text/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>
#include <cstdint>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "router/text/unicode.h"

namespace baton {
namespace {

template <auto kFree>
struct Deleter {
  template <typename T>
  void operator()(T* handle) const {
    kFree(handle);
  }
};
using CodePtr = std::unique_ptr<pcre2_code, Deleter<pcre2_code_free>>;
using MatchDataPtr = std::unique_ptr<pcre2_match_data, Deleter<pcre2_match_data_free>>;

// As in Oniguruma, ^ and $ match at every line, and classes nest and intersect.
constexpr uint32_t kRegexOptions =
    PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NO_AUTO_CAPTURE | PCRE2_ALT_EXTENDED_CLASS;

std::string ErrorText(int error) {
  std::array<PCRE2_UCHAR, 256> text{};
  pcre2_get_error_message(error, text.data(), text.size());
  return reinterpret_cast<const char*>(text.data());
}

absl::StatusOr<CodePtr> CompileCode(const std::string& source, uint32_t options) {
  int error = 0;
  PCRE2_SIZE offset = 0;
  CodePtr code(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(source.data()), source.size(), options,
                             &error, &offset, nullptr));
  if (code == nullptr) return absl::InvalidArgumentError(ErrorText(error));
  return code;
}

// Rewrites a regular expression so that PCRE2 reads it as Oniguruma does.
class Translator {
 public:
  explicit Translator(std::string_view source) : rest_(source) {}

  absl::StatusOr<std::string> Run() && {
    while (!rest_.empty()) {
      if (rest_.front() == '\\' && rest_.size() > 1) {
        ABSL_RETURN_IF_ERROR(Escape());
      } else if (class_depth_ > 0 || rest_.front() == '[') {
        ABSL_RETURN_IF_ERROR(InClass());
      } else {
        ABSL_RETURN_IF_ERROR(OutsideClass());
      }
    }
    return std::move(output_);
  }

 private:
  static absl::Status Unsupported(std::string_view what) {
    return absl::InvalidArgumentError(absl::StrCat(what, " is not supported"));
  }

  std::string_view Take(size_t size) {
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  // Up to and including the next '}', or else everything.
  std::string_view TakeBraces() {
    const size_t close = rest_.find('}');
    return Take(close == std::string_view::npos ? close : close + 1);
  }

  absl::Status Escape() {
    const std::string_view escape = Take(2);
    const char letter = escape[1];
    const bool negated = absl::ascii_isupper(letter);
    if (letter == 's' || letter == 'S') {
      // PCRE2's own \s also takes U+180E.
      output_ += negated ? R"(\P{White_Space})" : R"(\p{White_Space})";
    } else if (letter == 'w' || letter == 'W') {
      // Outside a class, Oniguruma adds the superscripts and fractions of Latin-1.
      absl::StrAppend(&output_, negated ? "[^" : "[", R"(\p{Alphabetic}\p{M}\p{Nd}\p{Pc})",
                      class_depth_ == 0 ? R"(\xB2\xB3\xB9\xBC-\xBE])" : "]");
    } else if ((letter == 'p' || letter == 'P') && rest_.starts_with('{')) {
      // To PCRE2, a bare script name also means the characters that the script merely uses.
      const std::string_view braces = TakeBraces();
      const std::string script = absl::StrCat(escape, "{sc=", braces.substr(1));
      output_ += CompileCode(script, kRegexOptions).ok() ? script : absl::StrCat(escape, braces);
    } else if (letter == 'x' && rest_.starts_with('{')) {
      absl::StrAppend(&output_, escape, TakeBraces());
    } else if (letter == 'u') {
      absl::StrAppend(&output_, "\\x{", Take(4), "}");
    } else if (letter == 'v') {
      output_ += "\\x0B";
    } else if (!absl::ascii_isalnum(letter) ||
               std::string_view("AzZdDafenrtx").find(letter) != std::string_view::npos) {
      output_ += escape;
    } else {
      return Unsupported(escape);
    }
    return absl::OkStatus();
  }

  absl::Status InClass() {
    if (class_depth_ > 0 && rest_.starts_with("[:")) return Unsupported("a POSIX class");
    const char next = Take(1).front();
    if (next == '[') ++class_depth_;
    if (next == ']') --class_depth_;
    // Doubled, these are set operators to PCRE2 alone. A dash that forms a range stays bare.
    const bool follows_bare_dash = output_.ends_with('-') && !output_.ends_with("\\-");
    const bool opens_class = output_.ends_with('[') && !output_.ends_with("\\[");
    if (next == '|' || next == '~' || (next == '-' && (follows_bare_dash || opens_class))) {
      output_ += '\\';
    }
    output_ += next;
    return absl::OkStatus();
  }

  absl::Status OutsideClass() {
    // Possessive to PCRE2, but a repeated repeat to Oniguruma.
    if (rest_.starts_with("}+")) return Unsupported("'+' after a counted repeat");
    if (rest_.starts_with("(?") && rest_.size() > 2 && absl::ascii_isalpha(rest_[2]) &&
        !rest_.starts_with("(?i:") && !rest_.starts_with("(?i)")) {
      return Unsupported("a flag other than (?i)");
    }
    output_ += Take(1);
    return absl::OkStatus();
  }

  std::string_view rest_;
  std::string output_;
  int class_depth_ = 0;
};

absl::StatusOr<CodePtr> CompileSpec(const PatternSpec& spec) {
  if (!spec.is_regex) return CompileCode(spec.text, PCRE2_UTF | PCRE2_LITERAL);
  ABSL_ASSIGN_OR_RETURN(const std::string source, Translator(spec.text).Run());
  return CompileCode(source, kRegexOptions);
}

}  // namespace

struct Pattern::Code {
  // PCRE2's result for the first match at or after `offset`.
  int Match(std::string_view text, size_t offset, pcre2_match_data* data) const {
    const auto* subject = reinterpret_cast<PCRE2_SPTR>(text.data());
    if (has_jit) {
      const int result =
          pcre2_jit_match(code.get(), subject, text.size(), offset, 0, data, nullptr);
      if (result != PCRE2_ERROR_JIT_STACKLIMIT) return result;
    }
    // The interpreter keeps its backtracking state on the heap.
    return pcre2_match(code.get(), subject, text.size(), offset, PCRE2_NO_JIT | PCRE2_NO_UTF_CHECK,
                       data, nullptr);
  }

  CodePtr code;
  // False on a host that forbids executable memory.
  bool has_jit = false;
};

absl::StatusOr<Pattern> Pattern::Compile(const PatternSpec& spec) {
  absl::StatusOr<CodePtr> code = CompileSpec(spec);
  if (!code.ok()) {
    return absl::InvalidArgumentError(
        absl::StrCat("pattern \"", spec.text, "\": ", code.status().message()));
  }
  const bool has_jit = pcre2_jit_compile(code->get(), PCRE2_JIT_COMPLETE) == 0;
  Pattern pattern;
  pattern.code_ = std::make_shared<const Code>(Code{*std::move(code), has_jit});
  return pattern;
}

absl::Status Pattern::FindAll(std::string_view text, std::vector<TextSpan>& matches) const {
  matches.clear();
  if (text.empty()) return absl::OkStatus();
  thread_local const MatchDataPtr data(pcre2_match_data_create(1, nullptr));
  const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(data.get());
  size_t offset = 0;
  while (true) {
    const int result = code_->Match(text, offset, data.get());
    if (result == PCRE2_ERROR_NOMATCH) break;
    if (result < 0) {
      return absl::InvalidArgumentError(
          absl::StrCat("the tokenizer's pattern gave up on this text: ", ErrorText(result)));
    }
    // An empty match where the last match ended does not count, or the search would never move.
    if (matches.empty() || bounds[1] != matches.back().end) {
      matches.push_back({bounds[0], bounds[1]});
      offset = bounds[1];
    } else if (offset < text.size()) {
      NextCodePoint(text, offset);
    } else {
      break;
    }
  }
  return absl::OkStatus();
}

}  // namespace baton
