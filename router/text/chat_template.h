// Turns a conversation into the prompt that a model was trained on, with the model's own Jinja
// template, byte for byte as transformers does. Immutable: any number of threads may render.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "baton/v1/inference.pb.h"
#include "baton/v1/worker.pb.h"
#include "router/text/reasoning_splitter.h"
#include "router/text/tool_format.h"

namespace baton {

// A template variable that is also an instruction, as in transformers: if true, the prompt ends
// inside the last message, for the model to go on with it.
inline constexpr std::string_view kContinueFinalMessage = "continue_final_message";

// What a template shows of how the model will write its reply.
struct ReplySyntax {
  Reasoning reasoning = Reasoning::kNone;
  // Null if it writes calls in no known way.
  const ToolFormat* tool_format = nullptr;
  // Whether it takes back a message that has several calls.
  bool parallel_calls = false;
};

struct RenderedChat {
  // Holds every special token that the model needs: encode it without adding any.
  std::string text;
  // The parts of `text` that came from the request and not from the template, in order. As the
  // tokenizer's plain ranges, they keep a quoted end-of-turn marker from becoming a control token.
  std::vector<std::pair<size_t, size_t>> typed_ranges;
  ReplySyntax syntax;
};

class ChatTemplate {
 public:
  // `special_tokens` become template variables: {"bos_token", "<s>"}. Fails if the template does
  // not compile. A model that has no template succeeds here and fails in Render.
  static absl::StatusOr<ChatTemplate> Create(
      const v1::TextAssets& assets, const std::map<std::string, std::string>& special_tokens);

  // Every failure is INVALID_ARGUMENT. `now` is what the template's strftime_now prints.
  absl::StatusOr<RenderedChat> Render(const v1::Conversation& conversation,
                                      absl::Time now = absl::Now()) const;

 private:
  struct Compiled;

  explicit ChatTemplate(std::shared_ptr<const Compiled> compiled);

  std::shared_ptr<const Compiled> compiled_;
};

}  // namespace baton
