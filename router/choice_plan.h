// Checks the fields of SamplingParams that the router carries out itself: how many sequences run
// for a prompt, which of them become choices, and how much of the prompt is used. Safe from any
// thread.
#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "baton/v1/inference.pb.h"
#include "router/generation.h"
#include "router/sampling_params.h"
#include "router/served_model.h"

namespace baton {

struct BeamOptions {
  float length_penalty = 1;
  bool early_stopping = false;
};

struct ChoicePlan {
  // For each prompt: the choices that are returned, and the sequences or beams they are taken from.
  int num_choices = 1;
  int num_candidates = 1;
  std::optional<BeamOptions> beam_search;
  // As the caller asked. Workers may be asked for more, to rank the candidates.
  std::optional<int> logprobs;
  std::optional<int> prompt_logprobs;
  // max_tokens is 0. A worker must still sample one token, which is dropped.
  bool prompt_only = false;
  // A longer prompt loses its start.
  std::optional<int> max_prompt_tokens;
};

struct PlannedSampling {
  // Its sampler reports what the plan needs.
  ResolvedSampling sampling;
  ChoicePlan plan;
};

// INVALID_ARGUMENT names the field at fault.
absl::StatusOr<PlannedSampling> PlanChoices(const v1::SamplingParams& requested, bool echo,
                                            Delivery delivery, const ServedModel& model);

}  // namespace baton
