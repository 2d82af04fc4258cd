// The sampler chain, for the rows that need more than their SampleParams: the table of its stages,
// what a row says of them, and the loop that runs them. For host and device code.
//
// A stage is a struct of plain data whose defaults turn it off. It has:
//   kName                 What users call it.
//   Run(row)              Its work; see row.h.
//   ForEachNumber(visit)  If it has settings: calls visit(name, member) for each, with the name of
//                         the request's field.
#pragma once

#include <array>
#include <cstdint>
#include <numeric>

#include "kernels/ops.h"
#include "kernels/samplers/draw.h"
#include "kernels/samplers/dry.h"
#include "kernels/samplers/epsilon_cutoff.h"
#include "kernels/samplers/eta_cutoff.h"
#include "kernels/samplers/min_p.h"
#include "kernels/samplers/no_repeat_ngram.h"
#include "kernels/samplers/penalties.h"
#include "kernels/samplers/quadratic.h"
#include "kernels/samplers/row.h"
#include "kernels/samplers/tail_free.h"
#include "kernels/samplers/temperature.h"
#include "kernels/samplers/top_a.h"
#include "kernels/samplers/top_nsigma.h"
#include "kernels/samplers/top_p_top_k.h"
#include "kernels/samplers/typical.h"
#include "kernels/samplers/xtc.h"

namespace baton {
namespace samplers {

template <typename... Stage>
struct StageTable : Stage... {
  static constexpr std::array kNames = {Stage::kName...};
  using Order = std::array<uint8_t, sizeof...(Stage)>;

  static constexpr Order ByNumber() {
    Order order = {};
    std::iota(order.begin(), order.end(), 0);
    return order;
  }

  void ForEachNumber(auto visit) {
    const auto visit_stage = [&](auto& stage) {
      if constexpr (requires { stage.ForEachNumber(visit); }) stage.ForEachNumber(visit);
    };
    (visit_stage(static_cast<Stage&>(*this)), ...);
  }

  template <typename Team>
  BATON_HOST_DEVICE void RunStage(int number, Row<Team>& row) const {
    int index = 0;
    ((index++ == number ? Stage::Run(row) : void()), ...);
  }
};

// By the numbers that users call them, so a new one goes last.
using Stages = StageTable<TopPTopK, TopA, MinP, TailFree, Typical, Temperature, Penalties, Dry,
                          NoRepeatNgram, TopNSigma, EtaCutoff, EpsilonCutoff, Quadratic, Xtc>;

}  // namespace samplers

// What one row has besides its SampleParams. The defaults turn everything off.
struct ChainParams : samplers::Stages, samplers::Draw {
  void ForEachNumber(auto visit) {
    samplers::Stages::ForEachNumber(visit);
    Draw::ForEachNumber(visit);
  }

  int32_t row = 0;  // Of the logits.
  Order order = ByNumber();
  int32_t allowed_start = kNoTokenSet;  // The tokens that may be chosen, in ChainArgs::token_sets.
  float mirostat_mu = 0;
  // The draw before this one has not reached the host, so mu is the one in ChainArgs::states.
  bool mu_is_in_state = false;
  int32_t state_index = 0;
};

// Fills in the row's result, but for its logprobs, and leaves the token table alone. The threads of
// `team` call it together. `scratch` has kChainScratchRows rows.
template <typename Team>
BATON_HOST_DEVICE void RunChain(Team team, const SampleArgs& args, const ChainParams& chain,
                                float* scratch) {
  samplers::Row row(team, args, chain.row, scratch);
  float mu = chain.mu_is_in_state ? args.chains.states[chain.state_index] : chain.mirostat_mu;
  int token = 0;
  if (row.Load(chain.allowed_start)) {
    for (const int number : chain.order) chain.RunStage(number, row);
    token = chain.Choose(row, mu);
  }
  if (team.rank() != 0) return;
  args.results[chain.row].token = token;
  args.results[chain.row].mirostat_mu = mu;
  if (chain.mirostat) args.chains.states[chain.state_index] = mu;
}

}  // namespace baton
