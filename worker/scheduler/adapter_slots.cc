#include "worker/scheduler/adapter_slots.h"

#include <algorithm>

#include "absl/log/check.h"

namespace baton {

bool AdapterSlots::Holds(const Adapter& adapter) const {
  const int slot = Choose(adapter);
  return slot != kNoSlot && slots_[slot].adapter.lock().get() == &adapter;
}

int AdapterSlots::Choose(const Adapter& adapter) const {
  const auto age = [this](int slot) {
    return slots_[slot].adapter.expired() ? -1 : slots_[slot].last_used;
  };
  int chosen = kNoSlot;
  for (int slot = 0; slot < std::ssize(slots_); ++slot) {
    if (slots_[slot].adapter.lock().get() == &adapter) return slot;
    if (slots_[slot].num_users == 0 && (chosen == kNoSlot || age(slot) < age(chosen)))
      chosen = slot;
  }
  return chosen;
}

int AdapterSlots::Acquire(const std::shared_ptr<const Adapter>& adapter) {
  const int index = Choose(*adapter);
  Slot& slot = slots_.at(index);
  ++slot.num_users;
  if (slot.adapter.lock() != adapter) {
    slot.adapter = adapter;
    fills_.push_back({index, adapter});
    ++num_fills_;
  }
  return index;
}

void AdapterSlots::Release(int slot) {
  --slots_[slot].num_users;
  slots_[slot].last_used = ++num_releases_;
}

void AdapterSlots::CheckInvariants(std::span<const int> users) const {
  for (int slot = 0; slot < std::ssize(slots_); ++slot) {
    CHECK_EQ(slots_[slot].num_users, std::ranges::count(users, slot));
  }
}

}  // namespace baton
