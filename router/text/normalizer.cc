#include "router/text/normalizer.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <string_view>
#include <utility>
#include <variant>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "router/text/unicode.h"

namespace baton {
namespace {

// Applies replacements to a segment from left to right, and keeps its other fields true.
class Rewriter {
 public:
  explicit Rewriter(const Segment& source) : source_(source) {
    result_.starts_input = source.starts_input;
  }

  std::string_view source() const { return source_.text; }

  void Replace(size_t begin, size_t end, std::string_view content) {
    CopyUpTo(begin);
    if (result_.text.empty() && content.empty() && begin < end) result_.starts_input = false;
    result_.text += content;
    if (!source_.plain_mask.empty()) {
      const auto replaced = std::string_view(source_.plain_mask).substr(begin, end - begin);
      const bool plain = replaced.find_first_not_of('\0') != std::string_view::npos;
      result_.plain_mask.append(content.size(), static_cast<char>(plain));
    }
    copied_ = end;
  }

  Segment Finish() && {
    CopyUpTo(source_.text.size());
    return std::move(result_);
  }

 private:
  void CopyUpTo(size_t end) {
    result_.text.append(source_.text, copied_, end - copied_);
    if (!source_.plain_mask.empty()) {
      result_.plain_mask.append(source_.plain_mask, copied_, end - copied_);
    }
    copied_ = end;
  }

  const Segment& source_;
  Segment result_;
  size_t copied_ = 0;
};

// `tokenizers` normalizes by Unicode 9, and models are trained on what it gives. These ranges hold
// the characters added since that would decompose, compose or reorder; they are left alone.
constexpr auto kAfterUnicode9 = std::to_array<std::pair<char32_t, char32_t>>({
    {0x07FD, 0x07FD},   {0x0897, 0x089F},   {0x08CA, 0x08D3},   {0x09FE, 0x09FE},
    {0x0C3C, 0x0C3C},   {0x0D3B, 0x0D3C},   {0x0EBA, 0x0EBA},   {0x1715, 0x1715},
    {0x1ABF, 0x1AFF},   {0x1DF6, 0x1DFA},   {0x32FF, 0x32FF},   {0xA7F1, 0xA7F4},
    {0xA82C, 0xA82C},   {0xAB69, 0xAB69},   {0x105C0, 0x105FF}, {0x10780, 0x107BF},
    {0x10D00, 0x10FFF}, {0x11070, 0x11070}, {0x1133B, 0x1133B}, {0x11380, 0x113FF},
    {0x1145E, 0x1145E}, {0x11800, 0x11AFF}, {0x11D00, 0x11FFF}, {0x16100, 0x1613F},
    {0x16D40, 0x16D7F}, {0x16FF0, 0x16FF1}, {0x1CCD6, 0x1CCF9}, {0x1E030, 0x1E7FF},
    {0x1F16C, 0x1F16C}, {0x1FBF0, 0x1FBF9},
});

bool IsAfterUnicode9(char32_t code_point) {
  const auto range = std::ranges::partition_point(
      kAfterUnicode9, [&](const auto& candidate) { return candidate.second < code_point; });
  return range != kAfterUnicode9.end() && range->first <= code_point;
}

int CombiningClass(int32_t code_point) {
  return utf8proc_get_property(code_point)->combining_class;
}

// Normalizes short runs of a text, reusing its buffers.
class RunNormalizer {
 public:
  explicit RunNormalizer(const normalize::UnicodeForm& form) : form_(form) {}

  // The result lasts until the next call.
  std::string_view operator()(std::string_view run) {
    Decompose(run);
    OrderMarks();
    if (form_.compose) {
      code_points_.resize(utf8proc_normalize_utf32(
          code_points_.data(), std::ssize(code_points_),
          static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE)));
    }
    text_.clear();
    for (const int32_t code_point : code_points_) AppendCodePoint(code_point, text_);
    return text_;
  }

 private:
  // U+FDFA has the longest decomposition.
  static constexpr utf8proc_ssize_t kMaxDecomposition = 18;

  void Decompose(std::string_view run) {
    const auto options = static_cast<utf8proc_option_t>(
        form_.compatibility ? UTF8PROC_DECOMPOSE | UTF8PROC_COMPAT : UTF8PROC_DECOMPOSE);
    code_points_.clear();
    std::array<int32_t, kMaxDecomposition> parts{};
    for (size_t offset = 0; offset < run.size();) {
      const auto code_point = static_cast<int32_t>(NextCodePoint(run, offset));
      const utf8proc_ssize_t count =
          utf8proc_decompose_char(code_point, parts.data(), kMaxDecomposition, options, nullptr);
      CHECK(count >= 0 && count <= kMaxDecomposition);
      for (const int32_t part : std::span(parts).first(count)) code_points_.push_back(part);
    }
  }

  // utf8proc's own ordering is quadratic in the length of a run of marks.
  void OrderMarks() {
    const auto end = code_points_.end();
    for (auto next = code_points_.begin(); next != end;) {
      const auto marks = std::find_if(next, end, CombiningClass);
      next = std::find_if_not(marks, end, CombiningClass);
      if (next - marks > 1) std::ranges::stable_sort(marks, next, {}, CombiningClass);
    }
  }

  normalize::UnicodeForm form_;
  std::vector<int32_t> code_points_;
  std::string text_;
};

// ASCII never changes or joins what precedes it, so only a run of other characters needs work,
// together with the ASCII character before it, which marks may join.
void ToUnicodeForm(const normalize::UnicodeForm& form, Rewriter& rewriter) {
  const std::string_view text = rewriter.source();
  RunNormalizer normalize_run(form);
  const auto rewrite = [&](size_t begin, size_t end) {
    if (end - begin < 2) return;
    const std::string_view run = text.substr(begin, end - begin);
    const std::string_view normal = normalize_run(run);
    if (normal == run) return;
    // The unchanged start stays out of the replacement, so that it keeps its own mask.
    const size_t same = std::ranges::mismatch(run, normal).in1 - run.begin();
    rewriter.Replace(begin + same, end, normal.substr(same));
  };

  size_t run_begin = 0;
  for (size_t next = 0; next < text.size();) {
    const size_t begin = next;
    const char32_t code_point = NextCodePoint(text, next);
    if (code_point >= 0x80 && !IsAfterUnicode9(code_point)) continue;
    rewrite(run_begin, begin);
    run_begin = code_point < 0x80 ? begin : next;
  }
  rewrite(run_begin, text.size());
}

void ToLowercase(Rewriter& rewriter) {
  const std::string_view text = rewriter.source();
  for (size_t next = 0; next < text.size();) {
    const size_t begin = next;
    const auto code_point = static_cast<int32_t>(NextCodePoint(text, next));
    const int32_t lower = utf8proc_tolower(code_point);
    if (lower == code_point) continue;
    std::string content;
    AppendCodePoint(lower, content);
    // The one character whose lower case is two: the dotted capital I keeps its dot.
    if (code_point == 0x130) AppendCodePoint(0x307, content);
    rewriter.Replace(begin, next, content);
  }
}

void StripSpaces(const normalize::Strip& strip, Rewriter& rewriter) {
  const std::string_view text = rewriter.source();
  const size_t leading = strip.left ? LeadingSpaceSize(text) : 0;
  const size_t trailing = strip.right ? TrailingSpaceSize(text.substr(leading)) : 0;
  rewriter.Replace(0, leading, "");
  rewriter.Replace(text.size() - trailing, text.size(), "");
}

}  // namespace

absl::StatusOr<Normalizer> Normalizer::Create(std::span<const normalize::Step> steps) {
  Normalizer normalizer;
  for (const normalize::Step& step : steps) {
    Stage& stage = normalizer.stages_.emplace_back(step);
    if (const auto* replace = std::get_if<normalize::Replace>(&step)) {
      ABSL_ASSIGN_OR_RETURN(stage.pattern, Pattern::Compile(replace->pattern));
    }
  }
  return normalizer;
}

absl::Status Normalizer::Apply(Segment& segment) const {
  for (const auto& [step, pattern] : stages_) {
    if (segment.text.empty()) break;
    Rewriter rewriter(segment);
    if (const auto* form = std::get_if<normalize::UnicodeForm>(&step)) {
      ToUnicodeForm(*form, rewriter);
    } else if (const auto* prepend = std::get_if<normalize::Prepend>(&step)) {
      rewriter.Replace(0, 0, prepend->prefix);
    } else if (const auto* strip = std::get_if<normalize::Strip>(&step)) {
      StripSpaces(*strip, rewriter);
    } else if (const auto* replace = std::get_if<normalize::Replace>(&step)) {
      std::vector<TextSpan> matches;
      ABSL_RETURN_IF_ERROR(pattern->FindAll(segment.text, matches));
      for (const TextSpan match : matches)
        rewriter.Replace(match.begin, match.end, replace->content);
    } else {
      ToLowercase(rewriter);
    }
    segment = std::move(rewriter).Finish();
  }
  return absl::OkStatus();
}

}  // namespace baton
