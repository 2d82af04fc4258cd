// Checks a request's SamplingParams and resolves its defaults. Safe from any thread.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "baton/v1/inference.pb.h"
#include "baton/v1/worker.pb.h"
#include "router/text/stop_matcher.h"

namespace baton {

class ServedModel;

inline constexpr int kMaxChoices = 128;
inline constexpr int kMaxLogprobs = 20;
inline constexpr int kMaxStopStrings = 64;
inline constexpr int kMaxStopStringBytes = 1024;
inline constexpr int kMaxStopTokens = 1024;

// How a choice's tokens become its text.
struct OutputOptions {
  std::shared_ptr<const StopStrings> stop_strings;
  // The caller's own, without the model's end-of-sequence tokens.
  std::vector<int32_t> stop_token_ids;
  bool include_stop = false;
  bool skip_special_tokens = true;
};

struct ResolvedSampling {
  v1::Sampler sampler;
  int num_choices = 1;
  // Not yet cut to the context.
  int max_tokens = 0;
  bool ignore_eos = false;
  OutputOptions output;
};

// INVALID_ARGUMENT names the field at fault. Unset fields come from the model's card, and an unset
// seed is drawn at random.
absl::StatusOr<ResolvedSampling> ResolveSampling(const v1::SamplingParams& requested,
                                                 const ServedModel& model);

// INVALID_ARGUMENT, naming `field`, if it has more than `limit` entries.
absl::Status CheckCount(std::string_view field, size_t count, size_t limit);

// INVALID_ARGUMENT, naming `field`, if an id is outside the vocabulary.
absl::Status CheckTokenIds(std::string_view field, std::span<const int32_t> ids, int vocab_size);

}  // namespace baton
