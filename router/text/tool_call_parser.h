// Takes tool calls out of a streamed answer, in time linear in its length. A call is held back
// until it is whole and valid; if it turns out not to be, all of it is text after all. So the
// result does not depend on how the answer was cut up. One thread at a time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "router/text/tool_format.h"

namespace baton {

struct ToolOptions {
  const ToolFormat* format = nullptr;
  // A call to any other function stays text.
  absl::flat_hash_set<std::string> names;
  // If false, all that follows the first call is dropped.
  bool parallel = true;
};

struct ParsedAnswer {
  struct Call {
    std::string name;
    // A JSON object, as the model spelled it.
    std::string arguments;

    bool operator==(const Call&) const = default;
  };

  // Without the calls, and the whitespace that came before each or after the last.
  std::string text;
  std::vector<Call> calls;
};

// Follows the nesting of a JSON object, without checking much else.
class JsonNesting {
 public:
  // False for a byte that JSON cannot have here.
  bool Take(char byte);

  int depth() const { return depth_; }
  bool in_string() const { return in_string_; }

 private:
  int depth_ = 0;
  bool in_string_ = false;
  bool escaped_ = false;
};

class ToolCallParser {
 public:
  // `options` must outlive this.
  explicit ToolCallParser(const ToolOptions& options) : options_(&options) {}

  // Both append to `out`. If `text` is whole characters, so is what they append.
  void Push(std::string_view text, ParsedAnswer& out);
  void Finish(ParsedAnswer& out);

  // Whether it has the one call that it may have.
  bool done() const { return state_ == State::kDone; }

 private:
  enum class State : uint8_t { kText, kBeforeList, kBeforeObject, kObject, kAfterObject, kDone };

  void Take(char byte, ParsedAnswer& out);
  void TakeText(char byte, ParsedAnswer& out);
  void TakeObject(char byte, ParsedAnswer& out);
  void TakeAfterObject(char byte, ParsedAnswer& out);
  void BeginObject(ParsedAnswer& out);
  // What is held is no call.
  void Release(ParsedAnswer& out);

  const ToolOptions* options_;
  State state_ = State::kText;
  // All since the last text or call.
  std::string held_;
  // How many bytes of the opener, or after an object of the closer, end `held_`.
  size_t num_matched_ = 0;
  // Where in `held_` the object starts.
  size_t object_offset_ = 0;
  JsonNesting nesting_;
  bool has_text_ = false;
  bool follows_call_ = false;
};

}  // namespace baton
