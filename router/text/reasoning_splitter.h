// Parts a streamed reply into what the model thought, between think tags at its start, and its
// answer. The result does not depend on how the reply was cut up. One thread at a time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace baton {

inline constexpr std::string_view kThinkOpener = "<think>";
inline constexpr std::string_view kThinkCloser = "</think>";

enum class Reasoning : uint8_t {
  // The tags mean nothing to this model.
  kNone,
  // The reply may start with the opening tag.
  kPossible,
  // The prompt has opened the tag.
  kOpened,
};

// Without the tags and the line breaks next to them, which templates write back themselves.
struct SplitReply {
  std::string reasoning;
  std::string answer;
};

class ReasoningSplitter {
 public:
  explicit ReasoningSplitter(Reasoning reasoning)
      : opened_(reasoning == Reasoning::kOpened),
        state_(reasoning == Reasoning::kNone ? State::kAnswer : State::kStart) {}

  // Both append to `out`. If `text` is whole characters, so is what they append.
  void Push(std::string_view text, SplitReply& out);
  void Finish(SplitReply& out);

 private:
  enum class State : uint8_t { kStart, kAfterOpener, kReasoning, kAfterCloser, kAnswer };

  void TakeStart(char byte, SplitReply& out);
  void TakeReasoning(char byte, SplitReply& out);
  // The reply does not start with the opening tag.
  void LeaveStart(SplitReply& out);

  bool opened_;
  State state_;
  // Whitespace, and then `num_matched_` bytes of the tag that is expected.
  std::string held_;
  size_t num_matched_ = 0;
};

}  // namespace baton
