// The parameters of the samplers that most rows do without. sampler_chain.h defines each stage.
#pragma once

#include <array>
#include <cstdint>

namespace baton {

// Users name the stages by these numbers.
enum class Stage : uint8_t {
  kTopPTopK,
  kTopA,
  kMinP,
  kTailFree,
  kTypical,
  kTemperature,
  kPenalties,
  kDry,
  kNoRepeatNgram,
  kTopNSigma,
  kEta,
  kEpsilon,
  kQuadratic,
  kXtc,
};

inline constexpr int kNumStages = 14;
inline constexpr int kNoTokenSet = -1;

// A set of tokens has bit t % 32 of word t / 32 set for each token t.
constexpr int TokenSetWords(int vocab_size) { return (vocab_size + 31) / 32; }

// What one row has besides its SampleParams. The defaults turn everything off.
struct ChainParams {
  int32_t row = 0;  // Of the logits.
  std::array<Stage, kNumStages> stages = {
      Stage::kDry,       Stage::kPenalties, Stage::kNoRepeatNgram, Stage::kTemperature,
      Stage::kTopNSigma, Stage::kTopPTopK,  Stage::kTopA,          Stage::kMinP,
      Stage::kTailFree,  Stage::kEta,       Stage::kEpsilon,       Stage::kTypical,
      Stage::kQuadratic, Stage::kXtc};
  // The first words, in ChainArgs::token_sets, of the tokens that may be chosen and of DRY's
  // breakers.
  int32_t allowed_start = kNoTokenSet;
  int32_t breakers_start = kNoTokenSet;

  float dry_multiplier = 0;
  float dry_base = 1;
  int32_t dry_allowed_length = 0;
  int32_t dry_range = 0;
  int32_t no_repeat_ngram_size = 0;
  float dynatemp_min = 0;
  float dynatemp_max = 0;
  float dynatemp_exponent = 1;
  float nsigma = 0;
  float top_a = 0;
  float tfs = 1;
  float eta_cutoff = 0;
  float epsilon_cutoff = 0;
  float typical_p = 1;
  float smoothing_factor = 0;
  float smoothing_curve = 1;
  float xtc_threshold = 0;
  float xtc_probability = 0;
  float skew = 0;

  bool mirostat = false;
  // The draw before this one has not reached the host, so mu is the one in ChainArgs::states.
  bool mu_is_in_state = false;
  int32_t state_index = 0;
  float mirostat_mu = 0;
  float mirostat_tau = 0;
  float mirostat_eta = 0;
};

// The rows of scratch that a chain works in.
inline constexpr int kChainScratchRows = 3;

struct ChainArgs {
  int count = 0;
  const ChainParams* params = nullptr;  // [count], each for another row.
  const uint32_t* token_sets = nullptr;
  float* states = nullptr;  // Mirostat's, which outlast the step.
  // How many chains SampleArgs::scratch has room for; at least one.
  int num_at_once = 0;
};

}  // namespace baton
