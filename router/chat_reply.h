// Sorts the text of a chat's choice into reasoning, answer and tool calls. A ChatReplyParser serves
// one choice, from one thread at a time.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "baton/v1/inference.pb.h"
#include "proto/json.h"
#include "router/served_model.h"
#include "router/text/reasoning_splitter.h"
#include "router/text/tool_call_parser.h"

namespace baton {

// What a grammar holds a tool's calls to.
struct ToolSchema {
  std::string name;
  // Any object, unless the tool is strict or a call is required.
  Json parameters;
  std::string path;  // Of the parameters, for errors.
  bool strict = false;
};

// By default, all is text.
struct ChatReplyOptions {
  Reasoning reasoning = Reasoning::kNone;
  std::optional<ToolOptions> tools;
  // The special tokens among the markers of these two, which must not be skipped.
  std::vector<int32_t> marker_token_ids;
  // Of the tools that may be called.
  std::vector<ToolSchema> tool_schemas;
  bool must_call = false;
};

// The special tokens among the markers of reasoning and of every format of calls.
std::vector<int32_t> FindMarkerTokens(const Tokenizer& tokenizer);

// INVALID_ARGUMENT if the request expects calls that could not be read.
absl::StatusOr<ChatReplyOptions> ResolveChatReply(const v1::ChatRequest& request,
                                                  const ReplySyntax& syntax,
                                                  const ServedModel& model);

class ChatReplyParser {
 public:
  // `options` must outlive this.
  explicit ChatReplyParser(const ChatReplyOptions& options);

  // Both append to `choice`.
  void Push(std::string_view text, v1::Choice& choice);
  void Finish(v1::Choice& choice);

  bool has_calls() const { return num_calls_ > 0; }
  // Whether the choice has the one call that it may have.
  bool done() const { return tools_.has_value() && tools_->done(); }

 private:
  void Write(const SplitReply& reply, bool is_last, v1::Choice& choice);

  ReasoningSplitter reasoning_;
  std::optional<ToolCallParser> tools_;
  int num_calls_ = 0;
};

}  // namespace baton
