#include "worker/engine/step_sampling.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <functional>
#include <span>
#include <vector>

#include "proto/sampler_chain.h"

namespace baton {
namespace {

// As a ChainParams::allowed_start, until it is known where the masks begin.
constexpr int kMaskToCome = kNoTokenSet - 1;

// All elements are aligned to four bytes, so arrays follow each other without gaps.
template <typename T>
void Append(const std::vector<T>& values, std::byte* buffer, size_t& offset) {
  static_assert(alignof(T) == sizeof(uint32_t));
  const std::span<const std::byte> bytes = std::as_bytes(std::span(values));
  if (!bytes.empty()) std::memcpy(buffer + offset, bytes.data(), bytes.size());
  offset += bytes.size();
}

// Appends the biases to `buffer`.
void PackParams(const StepPlan& plan, int row_length, SampleParams* params, std::byte* buffer,
                size_t& offset) {
  int num_biases = 0;
  for (const StepEntry& entry : plan.entries) {
    const Sequence& sequence = *entry.sequence;
    const int token_start = sequence.row * row_length;
    int position = entry.start + entry.num_tokens - entry.num_samples() + 1;
    for (int count = 0; count < entry.num_scored; ++count) {
      *params++ = {.token_start = token_start,
                   .position = position++,
                   .num_logprobs = sequence.num_prompt_logprobs,
                   .source = TokenSource::kTable};
    }
    if (!entry.samples) continue;
    // A draw replaces the drafted token at its position, which later rows read for their penalties.
    // Whichever they see is the same token, or else their own draws are dropped.
    for (int count = 0; count <= entry.num_drafted; ++count) {
      SampleParams& row = *params++ = sequence.sampling;
      row.token_start = token_start;
      row.position = position++;
      row.num_prompt_tokens = sequence.num_prompt_tokens;
      row.bias_start = num_biases;
      row.num_biases = static_cast<int>(sequence.biases.size());
    }
    Append(sequence.biases, buffer, offset);
    num_biases += static_cast<int>(sequence.biases.size());
  }
}

// Marks the rows that have a chain, and appends their token sets to `buffer`.
std::vector<ChainParams> PackChains(const StepPlan& plan, SampleParams* params, std::byte* buffer,
                                    size_t& offset) {
  const auto add_set = [&, first = offset](const TokenSet& set) {
    if (set.empty()) return kNoTokenSet;
    const auto start = static_cast<int>((offset - first) / sizeof(uint32_t));
    Append(set, buffer, offset);
    return start;
  };
  std::vector<ChainParams> chains;
  int end = 0;
  for (const StepEntry& entry : plan.entries) {
    const Sequence& sequence = *entry.sequence;
    const int first = end + entry.num_scored;
    end += entry.num_samples();
    if (sequence.chain == nullptr) continue;
    const SequenceChain& own = *sequence.chain;
    for (int row = first; row < end; ++row) {
      const bool is_early = params[row].position < own.min_length;
      if (!is_early && !own.outlasts_min_length) continue;
      params[row].source = TokenSource::kTable;
      ChainParams& chain = chains.emplace_back(own.params);
      chain.row = row;
      chain.allowed_start =
          own.is_masked ? kMaskToCome : add_set(is_early ? own.allowed_early : own.allowed);
      chain.breakers_start = add_set(own.breakers);
      chain.state_index = sequence.row;
      chain.mu_is_in_state = chain.mirostat && sequence.num_unseen_tokens > 1;
    }
  }
  return chains;
}

// Returns false, and does nothing, if that would leave no token.
bool Intersect(std::span<uint32_t> mask, const TokenSet& set) {
  if (std::ranges::equal(mask, set, [](uint32_t a, uint32_t b) { return (a & b) == 0; })) {
    return false;
  }
  std::ranges::transform(mask, set, mask.begin(), std::bit_and());
  return true;
}

}  // namespace

size_t MaxSamplingBytes(int max_num_rows, int vocab_size) {
  const size_t set_bytes = TokenSetWords(vocab_size) * sizeof(uint32_t);
  return max_num_rows * (kMaxLogitBiases * sizeof(LogitBias) + 2 * set_bytes + sizeof(ChainParams));
}

SamplingLayout PackSampling(const StepPlan& plan, int row_length, int vocab_size,
                            SampleParams* params, std::byte* buffer, size_t offset) {
  SamplingLayout layout = {.biases = offset};
  PackParams(plan, row_length, params, buffer, offset);
  layout.token_sets = offset;
  std::vector<ChainParams> chains = PackChains(plan, params, buffer, offset);
  layout.chains = offset;
  layout.num_chains = static_cast<int>(chains.size());
  const auto masks_start = static_cast<int>((layout.end() - layout.token_sets) / sizeof(uint32_t));
  for (ChainParams& chain : chains) {
    if (chain.allowed_start != kMaskToCome) continue;
    chain.allowed_start = masks_start + layout.num_masks++ * TokenSetWords(vocab_size);
  }
  Append(chains, buffer, offset);
  return layout;
}

void PackMasks(const StepPlan& plan, int vocab_size, MaskWriter write, std::span<uint32_t> masks) {
  const size_t num_words = TokenSetWords(vocab_size);
  for (const StepEntry& entry : plan.entries) {
    const SequenceChain* chain = entry.sequence->chain.get();
    if (!entry.samples || chain == nullptr || !chain->is_masked) continue;
    write(entry, masks.first((1 + entry.num_drafted) * num_words));
    const int last = entry.start + entry.num_tokens;
    for (int position = last - entry.num_drafted; position <= last; ++position) {
      const std::span<uint32_t> mask = masks.first(num_words);
      masks = masks.subspan(num_words);
      // A grammar that is complete ends its sequence, whatever min_tokens says.
      if (position < chain->min_length && Intersect(mask, chain->allowed_early)) continue;
      // The grammar then refuses the draw, which ends the sequence with an error.
      if (!chain->allowed.empty() && !Intersect(mask, chain->allowed)) {
        std::ranges::copy(chain->allowed, mask.begin());
      }
    }
  }
}

}  // namespace baton
