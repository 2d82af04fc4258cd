#include "router/text/reasoning_splitter.h"

#include <utility>

#include "absl/strings/ascii.h"

namespace baton {

void ReasoningSplitter::Push(std::string_view text, SplitReply& out) {
  for (const char byte : text) {
    if (state_ == State::kAfterOpener && byte != '\n') state_ = State::kReasoning;
    if (state_ == State::kAfterCloser && byte != '\n') state_ = State::kAnswer;
    if (state_ == State::kStart) {
      TakeStart(byte, out);
    } else if (state_ == State::kReasoning) {
      TakeReasoning(byte, out);
    } else if (state_ == State::kAnswer) {
      out.answer += byte;
    }
  }
}

void ReasoningSplitter::Finish(SplitReply& out) {
  if (state_ == State::kStart) LeaveStart(out);
  out.reasoning += std::exchange(held_, {});
}

void ReasoningSplitter::TakeStart(char byte, SplitReply& out) {
  held_ += byte;
  if (num_matched_ == 0 && absl::ascii_isspace(byte)) return;
  if (byte != kThinkOpener[num_matched_]) return LeaveStart(out);
  if (++num_matched_ < kThinkOpener.size()) return;
  held_.clear();
  num_matched_ = 0;
  state_ = State::kAfterOpener;
}

void ReasoningSplitter::LeaveStart(SplitReply& out) {
  num_matched_ = 0;
  state_ = opened_ ? State::kAfterOpener : State::kAnswer;
  Push(std::exchange(held_, {}), out);
}

void ReasoningSplitter::TakeReasoning(char byte, SplitReply& out) {
  if (num_matched_ > 0 && byte != kThinkCloser[num_matched_]) {
    out.reasoning += std::exchange(held_, {});
    num_matched_ = 0;
  }
  held_ += byte;
  if (byte != kThinkCloser[num_matched_]) {
    if (byte != '\n') out.reasoning += std::exchange(held_, {});
  } else if (++num_matched_ == kThinkCloser.size()) {
    held_.clear();
    state_ = State::kAfterCloser;
  }
}

}  // namespace baton
