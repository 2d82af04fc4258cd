// Which adapter is in which of the device's slots. A slot that no sequence uses keeps its adapter
// until another needs it, least recently used first.
//
// Pure: no clock, thread or I/O. Not thread-safe.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

namespace baton {

struct Adapter;

inline constexpr int kNoSlot = -1;

// To be copied to the device before a step.
struct SlotFill {
  int slot = 0;
  std::shared_ptr<const Adapter> adapter;
};

class AdapterSlots {
 public:
  explicit AdapterSlots(int num_slots) : slots_(num_slots) {}

  bool Holds(const Adapter& adapter) const;
  bool CanAcquire(const Adapter& adapter) const { return Choose(adapter) != kNoSlot; }
  int Acquire(const std::shared_ptr<const Adapter>& adapter);
  void Release(int slot);

  std::vector<SlotFill> TakeFills() { return std::exchange(fills_, {}); }
  // Since the start.
  int64_t num_fills() const { return num_fills_; }
  // `users` has the slot of each sequence that holds one.
  void CheckInvariants(std::span<const int> users) const;

 private:
  struct Slot {
    // Weak, so that unloading an adapter frees its host memory.
    std::weak_ptr<const Adapter> adapter;
    int num_users = 0;
    int64_t last_used = 0;
  };

  int Choose(const Adapter& adapter) const;

  std::vector<Slot> slots_;
  std::vector<SlotFill> fills_;
  int64_t num_fills_ = 0;
  int64_t num_releases_ = 0;
};

}  // namespace baton
