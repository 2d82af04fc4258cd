// The repetition, frequency and presence penalties of the SampleParams.
#pragma once

#include <string_view>

#include "kernels/samplers/row.h"

namespace baton::samplers {

struct Penalties {
  static constexpr std::string_view kName = "penalties";

  template <typename Team>
  BATON_HOST_DEVICE static void Run(Row<Team>& row) {
    const SampleParams& params = row.params();
    const float penalty = params.repetition_penalty;
    if (penalty == 1 && params.frequency_penalty == 0 && params.presence_penalty == 0) return;
    // One for being anywhere in the sequence, and one more for each time in the output.
    const auto tally = [&](int index, int* count) {
      row.team().Raise(count, 1);
      if (index >= params.num_prompt_tokens) row.team().Add(count, 1);
    };
    row.ForEachTallied(tally, [&](float& logit, int count) {
      logit = logit > 0 ? logit / penalty : logit * penalty;
      if (count > 1) logit -= params.frequency_penalty * (count - 1) + params.presence_penalty;
      logit = Finite(logit);
    });
  }
};

}  // namespace baton::samplers
