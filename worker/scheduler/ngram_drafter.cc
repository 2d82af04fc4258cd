#include "worker/scheduler/ngram_drafter.h"

#include <algorithm>

namespace baton {

void NgramDrafter::Propose(std::span<Draft> drafts) {
  for (Draft& draft : drafts) draft.tokens = Lookup(draft.sequence->tokens, draft.max_tokens);
}

std::vector<int32_t> NgramDrafter::Lookup(std::span<const int32_t> tokens, int count) const {
  const int size = static_cast<int>(tokens.size());
  int best_length = min_match_ - 1;
  int best_end = 0;
  for (int end = size - 1; end > best_length && best_length < max_match_; --end) {
    if (tokens[end - 1] != tokens.back()) continue;
    const int limit = std::min(max_match_, end);
    int length = 1;
    while (length < limit && tokens[end - 1 - length] == tokens[size - 1 - length]) ++length;
    if (length <= best_length) continue;
    best_length = length;
    best_end = end;
  }
  if (best_end == 0) return {};

  // A match close to the end is a loop, which goes round again.
  const std::span<const int32_t> period = tokens.subspan(best_end);
  std::vector<int32_t> draft(count);
  for (size_t index = 0; index < draft.size(); ++index)
    draft[index] = period[index % period.size()];
  return draft;
}

}  // namespace baton
