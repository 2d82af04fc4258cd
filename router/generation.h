// A transport's handle on one running request. Next and Cancel are safe from any thread, also at
// the same time and from inside the callback.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "baton/v1/inference.pb.h"

namespace baton {

class OutputBuffer;

enum class Delivery {
  // One reply, when every choice has finished. Its choices are in index order.
  kWhole,
  // Deltas. Those that arise while the reader is busy are joined into one.
  kStream,
};

// A prompt as the model sees it.
struct TokenizedPrompt {
  std::vector<int32_t> token_ids;
  // The first token has no entry in prompt_logprobs to spell it.
  std::string first_token_bytes;
};

class Generation {
 public:
  using Callback = absl::AnyInvocable<void(absl::StatusOr<v1::Completion>) &&>;

  explicit Generation(std::shared_ptr<OutputBuffer> buffer);
  Generation(Generation&&) noexcept = default;
  Generation& operator=(Generation&&) = delete;
  // Cancels.
  ~Generation();

  // Asks for the next output; one call may be pending at a time. `callback` runs exactly once:
  // inside this call if output is waiting, otherwise later on a router thread or inside Cancel. It
  // must not block, and may destroy this handle.
  //
  // The last output is an error, or the completion that has `usage`; do not ask again after it.
  // Nothing precedes the first token, so a request that is invalid or cannot be admitted fails its
  // first Next, while HTTP can still choose a status code.
  void Next(Callback callback);

  // Stops the request's work. A pending or later Next gets CANCELLED. Does nothing once the last
  // output was delivered.
  void Cancel();

  // The request's prompts. Valid once Next has delivered a completion.
  std::span<const TokenizedPrompt> prompts() const;

 private:
  std::shared_ptr<OutputBuffer> buffer_;
};

}  // namespace baton
