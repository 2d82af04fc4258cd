#include "router/dispatch/prefix_index.h"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstring>
#include <ranges>
#include <string_view>
#include <utility>

#include "absl/base/optimization.h"
#include "absl/base/prefetch.h"
#include "absl/log/check.h"
#include "absl/strings/str_cat.h"

namespace baton {
namespace {

// The index is far larger than the processor's caches. Blocks are looked up this many at a time, so
// that their cache misses overlap.
constexpr size_t kLookupBatch = 32;

}  // namespace

HashScheme HashScheme::Of(const v1::Hello& hello) {
  return {.model = hello.kv_identity().model(),
          .dtype = hello.kv_identity().dtype(),
          .block_size = hello.block_size()};
}

HashedPrompt::HashedPrompt(std::span<const int32_t> token_ids, std::string cache_salt,
                           std::string adapter_digest)
    : token_ids_(token_ids.begin(), token_ids.end()),
      cache_salt_(std::move(cache_salt)),
      adapter_digest_(std::move(adapter_digest)) {}

std::span<const BlockHash> HashedPrompt::Hashes(const HashScheme& scheme) {
  if (scheme.block_size <= 0) return {};
  const size_t block_size = scheme.block_size;
  std::vector<BlockHash>& hashes = hashes_[scheme];
  while (hashes.size() < token_ids_.size() / block_size) {
    const BlockHash parent =
        hashes.empty() ? RootHash(scheme.model, scheme.dtype, cache_salt_, adapter_digest_)
                       : hashes.back();
    hashes.push_back(
        ChainHash(parent, std::span(token_ids_).subspan(hashes.size() * block_size, block_size)));
  }
  return hashes;
}

void HashedPrompt::Append(std::span<const int32_t> token_ids) {
  token_ids_.insert(token_ids_.end(), token_ids.begin(), token_ids.end());
}

void PrefixIndex::SlotSet::Insert(int slot) {
  const int index = slot / kWordBits;
  auto* word = std::ranges::lower_bound(words_, index, {}, &Word::index);
  if (word == words_.end() || word->index != index) word = words_.insert(word, {.index = index});
  word->bits |= 1U << (slot % kWordBits);
}

void PrefixIndex::SlotSet::Erase(int slot) {
  auto* word = std::ranges::find(words_, slot / kWordBits, &Word::index);
  CHECK(word != words_.end());
  word->bits &= ~(1U << (slot % kWordBits));
  if (word->bits == 0) words_.erase(word);
}

void PrefixIndex::SlotSet::Prefetch() const {
  constexpr size_t kWordsPerLine = ABSL_CACHELINE_SIZE / sizeof(Word);
  for (size_t i = 0; i < words_.size(); i += kWordsPerLine) absl::PrefetchToLocalCache(&words_[i]);
}

void PrefixIndex::SlotSet::Intersect(const SlotSet& other, int length, std::span<int> lengths) {
  const std::span<const Word> others = other.words_;
  // Nearly always so: workers part ways at few of a prompt's blocks.
  if (others.size() == words_.size() &&
      std::memcmp(others.data(), words_.data(), others.size_bytes()) == 0) {
    return;
  }
  auto match = others.begin();
  size_t num_kept = 0;
  for (const Word word : words_) {
    while (match != others.end() && match->index < word.index) ++match;
    const bool found = match != others.end() && match->index == word.index;
    const uint32_t kept = found ? word.bits & match->bits : 0;
    for (uint32_t lost = word.bits & ~kept; lost != 0; lost &= lost - 1) {
      lengths[(word.index * kWordBits) + std::countr_zero(lost)] = length;
    }
    if (kept != 0) words_[num_kept++] = {.index = word.index, .bits = kept};
  }
  words_.resize(num_kept);
}

void PrefixIndex::AddWorker(WorkerId id, HashScheme scheme) {
  if (free_slots_.empty()) {
    free_slots_.push_back(static_cast<int>(workers_.size()));
    workers_.emplace_back();
  }
  const int slot = free_slots_.back();
  free_slots_.pop_back();
  CHECK(slots_.emplace(id, slot).second);
  ++schemes_[scheme];
  workers_[slot].scheme = std::move(scheme);
}

void PrefixIndex::RemoveWorker(WorkerId id) {
  const int slot = SlotOf(id);
  const Worker worker = std::exchange(workers_[slot], {});
  for (const BlockHash& hash : worker.blocks) Drop(hash, slot);

  std::vector<uint64_t> keys;
  for (const auto& [first_hash, by_key] : expectations_) {
    for (const auto& [key, expectation] : by_key) {
      if (expectation.slot == slot) keys.push_back(key);
    }
  }
  for (const uint64_t key : keys) Settle(key);

  if (--schemes_.at(worker.scheme) == 0) schemes_.erase(worker.scheme);
  slots_.erase(id);
  free_slots_.push_back(slot);
}

absl::Status PrefixIndex::Apply(WorkerId id, const v1::CacheEvent& event) {
  const std::string_view bytes = event.hashes();
  BlockHash hash;
  if (bytes.size() % hash.bytes.size() != 0) {
    return absl::InvalidArgumentError(absl::StrCat("CacheEvent.hashes has ", bytes.size(),
                                                   " bytes, which is not a multiple of ",
                                                   hash.bytes.size()));
  }
  const int slot = SlotOf(id);
  absl::flat_hash_set<BlockHash>& blocks = workers_[slot].blocks;
  for (size_t offset = 0; offset < bytes.size(); offset += hash.bytes.size()) {
    std::memcpy(hash.bytes.data(), &bytes[offset], hash.bytes.size());
    if (event.stored()) {
      if (blocks.insert(hash).second) holders_[hash].Insert(slot);
    } else if (blocks.erase(hash) != 0) {
      Drop(hash, slot);
    }
  }
  return absl::OkStatus();
}

void PrefixIndex::Expect(uint64_t key, WorkerId id, HashedPrompt& prompt) {
  Settle(key);
  const int slot = SlotOf(id);
  const std::span<const BlockHash> hashes = prompt.Hashes(workers_[slot].scheme);
  // By halves. If the worker has holes in the prefix, this may find a later gap than the first, and
  // then only expects less than it could.
  auto first = hashes.begin();
  for (auto last = hashes.end(); first != last;) {
    const auto middle = first + ((last - first) / 2);
    if (workers_[slot].blocks.contains(*middle)) {
      first = middle + 1;
    } else {
      last = middle;
    }
  }
  if (first == hashes.end()) return;
  first_hashes_.emplace(key, *first);
  expectations_[*first].emplace(key, Expectation{.slot = slot, .hashes = {first, hashes.end()}});
}

void PrefixIndex::Settle(uint64_t key) {
  const auto first_hash = first_hashes_.extract(key);
  if (first_hash.empty()) return;
  const auto found = expectations_.find(first_hash.mapped());
  found->second.erase(key);
  if (found->second.empty()) expectations_.erase(found);
}

std::vector<CachedPrefix> PrefixIndex::Match(HashedPrompt& prompt,
                                             std::span<const WorkerId> workers) const {
  // Workers of different schemes have no hash in common, so each pass touches only its own.
  std::vector<int> stored(workers_.size());
  for (const auto& [scheme, num_workers] : schemes_) {
    MatchStored(prompt.Hashes(scheme), scheme.block_size, stored);
  }
  std::vector<int> expected = stored;
  for (const auto& [scheme, num_workers] : schemes_) {
    MatchExpected(prompt.Hashes(scheme), scheme.block_size, expected);
  }

  std::vector<CachedPrefix> prefixes;
  prefixes.reserve(workers.size());
  for (const WorkerId id : workers) {
    const int slot = SlotOf(id);
    prefixes.push_back({.stored_tokens = stored[slot], .expected_tokens = expected[slot]});
  }
  return prefixes;
}

int64_t PrefixIndex::num_blocks(WorkerId id) const {
  return std::ssize(workers_[SlotOf(id)].blocks);
}

int PrefixIndex::SlotOf(WorkerId id) const {
  const auto found = slots_.find(id);
  CHECK(found != slots_.end()) << id;
  return found->second;
}

void PrefixIndex::Drop(const BlockHash& hash, int slot) {
  const auto found = holders_.find(hash);
  found->second.Erase(slot);
  if (found->second.empty()) holders_.erase(found);
}

// Every block is looked up, with no search by halves, because a worker may have evicted a block and
// kept those after it.
void PrefixIndex::MatchStored(std::span<const BlockHash> hashes, int block_size,
                              std::span<int> lengths) const {
  // The workers that have every block so far.
  SlotSet matching;
  int length = 0;
  while (!hashes.empty()) {
    const std::span<const BlockHash> batch = hashes.first(std::min(kLookupBatch, hashes.size()));
    for (const BlockHash& hash : batch) holders_.prefetch(hash);
    absl::InlinedVector<const SlotSet*, kLookupBatch> sets;
    for (const BlockHash& hash : batch) {
      const auto found = holders_.find(hash);
      if (found == holders_.end()) break;
      found->second.Prefetch();
      sets.push_back(&found->second);
    }
    for (const SlotSet* holders : sets) {
      if (length == 0) matching = *holders;
      matching.Intersect(*holders, length, lengths);
      length += block_size;
    }
    if (matching.empty() || sets.size() < batch.size()) break;
    hashes = hashes.subspan(batch.size());
  }
  matching.Intersect({}, length, lengths);
}

void PrefixIndex::MatchExpected(std::span<const BlockHash> hashes, int block_size,
                                std::span<int> lengths) const {
  for (size_t start = 0; start < hashes.size(); ++start) {
    const auto found = expectations_.find(hashes[start]);
    if (found == expectations_.end()) continue;
    for (const auto& [key, expectation] : found->second) {
      // A hash covers all the blocks before it, so two prompts agree up to a point and never after.
      const std::vector<BlockHash>& placed = expectation.hashes;
      const auto blocks = std::views::iota(start, std::min(hashes.size(), start + placed.size()));
      const auto end = std::ranges::partition_point(
          blocks, [&](size_t i) { return hashes[i] == placed[i - start]; });
      const int num_blocks = static_cast<int>(start) + static_cast<int>(end - blocks.begin());
      lengths[expectation.slot] = std::max(lengths[expectation.slot], num_blocks * block_size);
    }
  }
}

}  // namespace baton
