// The items' loops are plain C++, which these let the compiler vectorize for each instruction set.
#ifndef __clang__
#pragma GCC optimize("tree-vectorize", "vect-cost-model=dynamic", "unswitch-loops", \
                     "no-trapping-math")
#endif

#include <algorithm>
#include <cstdint>
#include <memory>
#include <variant>

#include "kernels/cpu/float_product.h"
#include "kernels/cpu/op_context.h"
#include "kernels/cpu/targets.h"
#include "kernels/quantizer_items.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/quantizer.cc"
#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace baton::cpu::HWY_NAMESPACE {
namespace {

// Of all the ops, this one takes the time. The arguments are a copy, so that no store changes them.
HWY_FLATTEN void RoundGroups(const RoundArgs args, int64_t first, int64_t end) {
  for (int64_t item = first; item < end; ++item) RunItem(args, item);
}

}  // namespace
}  // namespace baton::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace baton::cpu {
namespace {

constexpr int kTasksPerThread = 8;

HWY_EXPORT(RoundGroups);

void RunRange(const RoundArgs& args, int64_t first, int64_t end) {
  HWY_DYNAMIC_DISPATCH(RoundGroups)(args, first, end);
}

template <typename Args>
HWY_FLATTEN void RunRange(const Args args, int64_t first, int64_t end) {
  for (int64_t item = first; item < end; ++item) RunItem(args, item);
}

class CpuQuantizerOps final : public QuantizerOps {
 public:
  explicit CpuQuantizerOps(const OpContext& context)
      : stream_(context.stream), pool_(context.pool) {}

  void Multiply(const MultiplyArgs& args) override {
    stream_.Enqueue([this, args] { MultiplyFloats(args, pool_); });
  }

  void Run(const ItemOp& op) override {
    stream_.Enqueue([this, op] { std::visit([this](const auto& args) { RunAll(args); }, op); });
  }

 private:
  template <typename Args>
  void RunAll(const Args& args) {
    const int64_t count = NumItems(args);
    const int num_tasks = std::min<int64_t>(count, int64_t{kTasksPerThread} * pool_.num_threads());
    pool_.ParallelFor(num_tasks, [&](int task, int /*thread*/) {
      RunRange(args, count * task / num_tasks, count * (task + 1) / num_tasks);
    });
  }

  Stream& stream_;
  ThreadPool& pool_;
};

}  // namespace

std::shared_ptr<QuantizerOps> CreateQuantizerOps(const OpContext& context) {
  return std::make_shared<CpuQuantizerOps>(context);
}

}  // namespace baton::cpu
#endif
