#include "worker/scheduler/adapter_slots.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <memory>

#include "worker/model/adapter.h"

namespace baton {
namespace {

using ::testing::ElementsAre;
using ::testing::FieldsAre;

TEST(AdapterSlotsTest, ReusesTheLeastRecentlyUsedSlotThatNobodyHolds) {
  const auto a = std::make_shared<const Adapter>();
  const auto b = std::make_shared<const Adapter>();
  const auto c = std::make_shared<const Adapter>();
  AdapterSlots slots(2);
  for (const auto& adapter : {a, b, a}) slots.Acquire(adapter);
  EXPECT_THAT(slots.TakeFills(), ElementsAre(FieldsAre(0, a), FieldsAre(1, b)));
  slots.Release(0);
  EXPECT_FALSE(slots.CanAcquire(*c));

  slots.Release(1);
  slots.Release(0);
  EXPECT_EQ(slots.Acquire(c), 1);
  EXPECT_FALSE(slots.Holds(*b));
  EXPECT_EQ(slots.Acquire(a), 0);
  EXPECT_THAT(slots.TakeFills(), ElementsAre(FieldsAre(1, c)));
}

}  // namespace
}  // namespace baton
