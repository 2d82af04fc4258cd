// Bounds the time and memory of one rendering, since templates come with downloaded models and
// their inputs come from clients. A Budget belongs to the thread that renders.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace baton::jinja {

// A step is one syntax node evaluated, one element made or visited, or this many bytes of text
// written or searched. An element is as large, so the steps bound memory as well as time.
inline constexpr size_t kBytesPerStep = 32;
// What a string, list or dict costs before it holds anything.
inline constexpr size_t kStepsPerAllocation = 4;

struct Limits {
  int64_t max_steps = 20'000'000;
  // Of the output, and of any string on the way to it.
  size_t max_text_bytes = size_t{64} << 20;
  // The same as in Jinja's sandbox.
  int64_t max_range = 100'000;
  // Statements and expressions in progress, through all macro calls. Each takes about a kilobyte of
  // stack, and a thread may have as little as two megabytes.
  int max_recursion = 600;
  // Lists and dicts within each other.
  int max_value_depth = 256;
};

// The first failure sticks. Work that sees it may stop with any result, because the evaluator
// checks the budget after every expression and discards that result.
class Budget {
 public:
  explicit Budget(const Limits& limits = {}) : limits_(limits), steps_left_(limits.max_steps) {}

  // Both return ok().
  bool Spend(size_t steps) {
    if (steps > steps_left_) {
      FailForSteps();
    } else {
      steps_left_ -= steps;
    }
    return ok();
  }
  bool SpendBytes(size_t bytes) { return Spend(1 + bytes / kBytesPerStep); }

  void Fail(std::string_view message) {
    if (ok()) status_ = absl::InvalidArgumentError(message);
  }

  bool ok() const { return status_.ok(); }
  const absl::Status& status() const { return status_; }
  const Limits& limits() const { return limits_; }

 private:
  [[gnu::noinline]] void FailForSteps() {
    Fail(absl::StrCat("rendering takes more than ", limits_.max_steps, " steps"));
  }

  Limits limits_;
  size_t steps_left_;
  absl::Status status_;
};

}  // namespace baton::jinja
