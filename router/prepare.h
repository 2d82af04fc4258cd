// The slow part of a request, which runs on the text pool: validation, chat template and tokenizer.
// Safe from any thread. Every error is INVALID_ARGUMENT and names the field at fault.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "baton/v1/inference.pb.h"
#include "router/dispatch/dispatcher.h"
#include "router/sampling_params.h"
#include "router/served_model.h"

namespace baton {

inline constexpr int kMaxCacheSaltBytes = 1024;
inline constexpr int kMaxUserBytes = 256;
// The limit on n times the prompt's length. Each choice carries the prompt to the worker, and all
// go in one message.
inline constexpr int64_t kMaxSubmittedTokens = int64_t{1} << 24;
// Bounds a Detokenize reply, since one token can be hundreds of bytes. A longer context raises it.
inline constexpr int kMaxDetokenizedTokens = 1 << 20;

struct PreparedRequest {
  // Completion.id.
  std::string id;
  Job job;
  OutputOptions output;
};

class Preparer {
 public:
  // `model` must outlive this. For `escape_special_tokens`, see RouterOptions.
  Preparer(const ServedModel& model, bool escape_special_tokens)
      : model_(model), escape_special_tokens_(escape_special_tokens) {}

  absl::StatusOr<PreparedRequest> Prepare(const v1::GenerateRequest& request) const;
  absl::StatusOr<PreparedRequest> Prepare(const v1::ChatRequest& request) const;

  // These two need no worker, so they are answered outright.
  absl::StatusOr<v1::TokenizeResponse> Answer(const v1::TokenizeRequest& request) const;
  absl::StatusOr<v1::DetokenizeResponse> Answer(const v1::DetokenizeRequest& request) const;

 private:
  EncodeOptions ChatEncodeOptions(const RenderedChat& chat) const;

  const ServedModel& model_;
  bool escape_special_tokens_;
};

}  // namespace baton
