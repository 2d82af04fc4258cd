// Which block each slot of the host tier holds, and which slot is overwritten next. The bytes are
// the executor's. Not thread-safe.
#pragma once

#include <cstdint>
#include <list>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "proto/block_hash.h"

namespace baton {

using HostSlot = int32_t;

class HostSlots {
 public:
  explicit HostSlots(int num_slots) : hashes_(num_slots) {
    for (HostSlot slot = 0; slot < num_slots; ++slot) {
      places_.push_back(order_.insert(order_.end(), slot));
    }
  }

  int num_slots() const { return static_cast<int>(hashes_.size()); }
  int num_used() const { return static_cast<int>(by_hash_.size()); }
  const std::optional<BlockHash>& HashOf(HostSlot slot) const { return hashes_[slot]; }
  // The slot that was stored or touched longest ago. There must be one.
  HostSlot oldest() const { return order_.front(); }

  std::optional<HostSlot> Find(const BlockHash& hash) const {
    const auto found = by_hash_.find(hash);
    if (found == by_hash_.end()) return std::nullopt;
    return found->second;
  }

  void Touch(HostSlot slot) { order_.splice(order_.end(), order_, places_[slot]); }

  // Replaces what the slot holds by a hash that no slot has.
  void Store(HostSlot slot, const BlockHash& hash) {
    if (const std::optional<BlockHash>& old = hashes_[slot]) by_hash_.erase(*old);
    hashes_[slot] = hash;
    by_hash_[hash] = slot;
    Touch(slot);
  }

 private:
  std::vector<std::optional<BlockHash>> hashes_;
  absl::flat_hash_map<BlockHash, HostSlot> by_hash_;
  std::list<HostSlot> order_;
  std::vector<std::list<HostSlot>::iterator> places_;  // By slot.
};

}  // namespace baton
