// Puts together the one grammar that a request's output is held to, from its structured output, its
// tools and the model's way of thinking aloud. Safe from any thread.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "baton/v1/inference.pb.h"
#include "baton/v1/worker.pb.h"
#include "router/chat_reply.h"
#include "router/served_model.h"

namespace baton {

// For Sampler.grammar; empty if the output is free. INVALID_ARGUMENT names the field at fault.
absl::StatusOr<std::string> WriteOutputGrammar(const v1::SamplingParams& sampling,
                                               const ChatReplyOptions& chat,
                                               const ServedModel& model);

// What a worker needs to compile those.
v1::Vocabulary MakeVocabulary(const ServedModel& model);

}  // namespace baton
