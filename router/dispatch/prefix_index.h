// Which worker holds which KV blocks, and so how much of a prompt each would not have to compute.
//
// Pure: no clock, thread or I/O. One thread owns a PrefixIndex. A HashedPrompt may be filled on one
// thread and then handed to that one.
#pragma once

#include <compare>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "baton/v1/worker.pb.h"
#include "proto/block_hash.h"

namespace baton {

using WorkerId = uint64_t;

// All that a worker's block hashes depend on, besides the request.
struct HashScheme {
  std::string model;
  std::string dtype;
  // In tokens. If it is not positive, no prompt has any blocks.
  int block_size = 0;

  static HashScheme Of(const v1::Hello& hello);
  friend auto operator<=>(const HashScheme&, const HashScheme&) = default;
};

// A prompt that remembers its block hashes.
class HashedPrompt {
 public:
  HashedPrompt() = default;
  HashedPrompt(std::span<const int32_t> token_ids, std::string cache_salt,
               std::string adapter_digest = {});

  // One hash per whole block, valid until the next call. Only what has not been hashed under this
  // scheme costs time, so a first call on another thread spares the dispatcher's.
  std::span<const BlockHash> Hashes(const HashScheme& scheme);
  // Adds output tokens, for a sequence that is to continue elsewhere.
  void Append(std::span<const int32_t> token_ids);

  int num_tokens() const { return static_cast<int>(token_ids_.size()); }

 private:
  std::vector<int32_t> token_ids_;
  std::string cache_salt_;
  std::string adapter_digest_;
  std::map<HashScheme, std::vector<BlockHash>> hashes_;
};

// How many leading tokens of one prompt each worker has. Always whole blocks.
struct CachedPrefix {
  // By the worker's own reports: what a peer could fetch from it now.
  int stored_tokens = 0;
  // At least as many: what it will have once the prompts already placed on it are computed.
  int expected_tokens = 0;
};

// For the workers of one model.
class PrefixIndex {
 public:
  // The id must be new. Every other method needs a worker that has been added.
  void AddWorker(WorkerId id, HashScheme scheme);
  // Forgets its blocks and what was expected of it.
  void RemoveWorker(WorkerId id);

  // Storing a block twice, or evicting an unknown one, does nothing. INVALID_ARGUMENT, and no
  // change, if the event does not hold a whole number of hashes.
  absl::Status Apply(WorkerId id, const v1::CacheEvent& event);

  // Notes that the prompt was placed on the worker, so that others with its prefix can follow
  // before the worker reports the blocks. `key` is the caller's, such as a request id; an earlier
  // expectation under it is replaced.
  void Expect(uint64_t key, WorkerId id, HashedPrompt& prompt);
  // Ends that, if it has not ended: call it at the request's first output, or when the request
  // leaves the worker without one.
  void Settle(uint64_t key);

  // Element i is for workers[i]. Takes one look-up per block of the longest match, however many
  // workers share it.
  std::vector<CachedPrefix> Match(HashedPrompt& prompt, std::span<const WorkerId> workers) const;

  // Blocks that the worker has reported and not evicted.
  int64_t num_blocks(WorkerId id) const;
  // Those in use, and by how many workers.
  const std::map<HashScheme, int>& schemes() const { return schemes_; }

 private:
  // A set of workers, as a sparse bitmap over their slots: small for a block that one worker has,
  // and quick to intersect for one that all have.
  class SlotSet {
   public:
    void Insert(int slot);
    void Erase(int slot);
    void Prefetch() const;
    bool empty() const { return words_.empty(); }
    // Keeps only the slots that `other` has too, and sets lengths[slot] = length for the rest.
    void Intersect(const SlotSet& other, int length, std::span<int> lengths);

   private:
    static constexpr int kWordBits = 32;
    struct Word {
      int index = 0;
      uint32_t bits = 0;
    };
    // In order of index, and none without a bit.
    absl::InlinedVector<Word, 2> words_;
  };

  struct Worker {
    HashScheme scheme;
    absl::flat_hash_set<BlockHash> blocks;
  };

  // The blocks of a placed prompt, from the first that its worker lacked.
  struct Expectation {
    int slot = 0;
    std::vector<BlockHash> hashes;
  };

  int SlotOf(WorkerId id) const;
  void Drop(const BlockHash& hash, int slot);
  // These write lengths in tokens, by slot. The second only ever raises them.
  void MatchStored(std::span<const BlockHash> hashes, int block_size, std::span<int> lengths) const;
  void MatchExpected(std::span<const BlockHash> hashes, int block_size,
                     std::span<int> lengths) const;

  absl::flat_hash_map<WorkerId, int> slots_;
  // By slot: a small number that is reused after its worker has gone.
  std::vector<Worker> workers_;
  std::vector<int> free_slots_;
  std::map<HashScheme, int> schemes_;
  absl::flat_hash_map<BlockHash, SlotSet> holders_;
  // By first hash, then by key. A prompt that gains from an expectation contains its first hash, so
  // one entry serves however many blocks there are.
  absl::flat_hash_map<BlockHash, absl::flat_hash_map<uint64_t, Expectation>> expectations_;
  // The first hash of each key's expectation.
  absl::flat_hash_map<uint64_t, BlockHash> first_hashes_;
};

}  // namespace baton
