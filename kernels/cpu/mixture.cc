// MixtureOps on the CPU.
//
// Routes are sorted by expert and their inputs gathered. Each of the two products is then one batch
// of tasks for the pool, however many experts it has: a task is a Linear, on one thread, of one
// expert's routes and a slice of its outputs.
#include <algorithm>
#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "kernels/cpu/host.h"
#include "kernels/cpu/linear.h"
#include "kernels/cpu/op_context.h"
#include "kernels/cpu/quantized_panels.h"
#include "kernels/cpu/routing.h"
#include "kernels/cpu/rowwise.h"
#include "kernels/mixture_ops.h"
#include "kernels/workspace.h"

namespace baton::cpu {
namespace {

// Tokens grouped at a time, which bounds the workspace.
constexpr int kSlabTokens = 2048;
// Enough that the last task to finish keeps the other threads waiting only briefly.
constexpr int kTasksPerThread = 12;

// The routes to one expert.
struct Bunch {
  int expert = 0;  // Among those held.
  Range rows;      // Of the gathered inputs.
};

// What one of the pool's threads needs to run a Linear by itself.
struct Worker {
  ThreadPool alone{1};
  QuantizedLayout layout;
  Workspace workspace;
  // The product and the expert of its last task, whose input the workspace holds.
  std::pair<int64_t, int> last_task;
};

class CpuMixtureOps final : public MixtureOps {
 public:
  explicit CpuMixtureOps(const OpContext& context)
      : context_(context), workers_(context.pool.num_threads()) {}

  absl::Status Reserve(const RoutingRule& rule, const ExpertWeights& experts) override {
    ABSL_RETURN_IF_ERROR(CheckRoutingRule(rule));
    context_.stream.Synchronize();
    const size_t num_tokens = context_.shapes.max_num_tokens;
    ABSL_RETURN_IF_ERROR(
        logits_.Grow(num_tokens * (rule.num_experts + 1) * sizeof(float), MapMemory));
    if (experts.count == 0) return absl::OkStatus();

    const int hidden = experts.up.cols;
    if (hidden % kPanelRows != 0 || experts.width() % kPanelRows != 0) {
      return absl::InvalidArgumentError(
          absl::StrCat("the CPU back end needs experts whose inputs and width are multiples of ",
                       kPanelRows, ", not ", hidden, " and ", experts.width()));
    }
    size_t linear_bytes = 0;
    QuantizedLayout layout;
    for (int expert = 0; expert < experts.count; ++expert) {
      const Weight up =
          SliceOutputs(experts.up, true, {expert * experts.width(), kPanelRows}, layout);
      linear_bytes = std::max(linear_bytes, LinearWorkspaceBytes(up));
      const Weight down = SliceOutputs(experts.down, false, {expert * hidden, kPanelRows}, layout);
      linear_bytes = std::max(linear_bytes, LinearWorkspaceBytes(down));
    }
    for (Worker& worker : workers_) {
      ABSL_RETURN_IF_ERROR(worker.workspace.Grow(linear_bytes, MapMemory));
    }
    const size_t num_routes = std::min<size_t>(num_tokens, kSlabTokens) * rule.top_k;
    ABSL_RETURN_IF_ERROR(gathered_.Grow(num_routes * hidden * sizeof(float), MapMemory));
    return activated_.Grow(num_routes * experts.width() * sizeof(float), MapMemory);
  }

  void Route(const RouteArgs& args) override {
    const Matrix logits = {logits_.data(), DType::kF32, args.in.rows, args.router.rows};
    context_.backend.Linear({.out = logits, .in = args.in, .weight = args.router});
    context_.stream.Enqueue([this, args, logits] { ChooseExperts(args, logits, context_.pool); });
  }

  void Experts(const ExpertsArgs& args) override {
    context_.stream.Enqueue([this, args] {
      for (int token = 0; token < args.in.rows; token += kSlabTokens) {
        RunSlab(args, {token, std::min(kSlabTokens, args.in.rows - token)});
      }
    });
  }

 private:
  void RunSlab(const ExpertsArgs& args, Range tokens) {
    const int top_k = args.routes.top_k;
    const int num_rows = Group(
        {args.routes.experts + tokens.first * top_k, static_cast<size_t>(tokens.count * top_k)},
        {args.experts.first, args.experts.count});
    const Matrix gathered = {gathered_.data(), DType::kF32, num_rows, args.in.cols};
    const Matrix activated = {activated_.data(), DType::kF32, num_rows, args.experts.width()};
    Multiply({.out = activated,
              .in = Gather(args, tokens, gathered),
              .weight = args.experts.up,
              .activation = args.activation,
              .gated = true});
    Multiply({.out = gathered, .in = activated, .weight = args.experts.down});
    // The results lie in every core's cache, from which one thread alone would read them slowly.
    const int num_slices = CeilDiv(context_.pool.num_threads(), tokens.count);
    const int slice_cols = RoundUp(CeilDiv(args.out.cols, num_slices), kPanelRows);
    const int per_token = CeilDiv(args.out.cols, slice_cols);
    context_.pool.ParallelFor(tokens.count * per_token, [&](int task, int /*thread*/) {
      const int token = task / per_token;
      const int first = task % per_token * slice_cols;
      Combine(args, tokens.first + token, std::span(rows_).subspan(token * top_k, top_k), gathered,
              {first, std::min(slice_cols, args.out.cols - first)});
    });
  }

  // Fills rows_ and bunches_, and returns the number of rows.
  int Group(std::span<const int32_t> experts, Range held) {
    const auto is_held = [held](int expert) { return expert >= held.first && expert < held.end(); };
    int cursors[kMaxExperts] = {};
    for (const int expert : experts) cursors[expert] += is_held(expert);
    bunches_.clear();
    int num_rows = 0;
    for (int expert = held.first; expert < held.end(); ++expert) {
      const int count = std::exchange(cursors[expert], num_rows);
      if (count > 0) bunches_.push_back({expert - held.first, {num_rows, count}});
      num_rows += count;
    }
    rows_.clear();
    for (const int expert : experts) rows_.push_back(is_held(expert) ? cursors[expert]++ : -1);
    return num_rows;
  }

  // Returns the routes' inputs: `gathered`, or a lone token where it lies.
  Matrix Gather(const ExpertsArgs& args, Range tokens, const Matrix& gathered) {
    if (args.in.rows == 1) return args.in;
    const int top_k = args.routes.top_k;
    context_.pool.ParallelFor(tokens.count, [&](int token, int /*thread*/) {
      for (const int row : std::span(rows_).subspan(token * top_k, top_k)) {
        if (row < 0) continue;
        std::copy_n(RowOf(args.in, tokens.first + token), args.in.cols, RowOf(gathered, row));
      }
    });
    return gathered;
  }

  // As `whole` says, but each bunch's rows meet only their expert's part of the weight. An input of
  // one row is every bunch's.
  void Multiply(const LinearArgs& whole) {
    if (bunches_.empty()) return;
    const int outputs = whole.out.cols;
    const int wanted = CeilDiv<int>(kTasksPerThread * workers_.size(), bunches_.size());
    const int slice_outputs = RoundUp(CeilDiv(outputs, wanted), kPanelRows);
    const int num_slices = CeilDiv(outputs, slice_outputs);
    ++num_products_;
    context_.pool.ParallelFor(num_slices * bunches_.size(), [&](int task, int thread) {
      const auto [expert, rows] = bunches_[task / num_slices];
      const int first = task % num_slices * slice_outputs;
      const Range slice = {expert * outputs + first, std::min(slice_outputs, outputs - first)};
      Worker& worker = workers_[thread];
      LinearArgs args = whole;
      if (whole.in.rows > 1) {
        args.in = {RowOf(whole.in, rows.first), DType::kF32, rows.count, whole.in.cols};
      }
      args.out = {RowOf(whole.out, rows.first) + first, DType::kF32, rows.count, outputs};
      args.weight = SliceOutputs(whole.weight, whole.gated, slice, worker.layout);
      const std::pair this_task = {num_products_, expert};
      const bool repeats_input = std::exchange(worker.last_task, this_task) == this_task;
      Linear(args, static_cast<float*>(worker.workspace.data()), worker.alone, repeats_input);
    });
  }

  static void Combine(const ExpertsArgs& args, int token, std::span<const int> rows,
                      const Matrix& results, Range cols) {
    const std::span<float> out(RowOf(args.out, token) + cols.first, cols.count);
    if (!args.add_to_out) {
      std::ranges::fill(out, 0.0F);
    } else if (args.shared_weights != nullptr) {
      for (float& value : out) value *= args.shared_weights[token];
    }
    for (size_t k = 0; k < rows.size(); ++k) {
      if (rows[k] < 0) continue;
      const float weight = args.routes.weights[token * rows.size() + k];
      const float* result = RowOf(results, rows[k]) + cols.first;
      for (size_t col = 0; col < out.size(); ++col) out[col] += weight * result[col];
    }
  }

  const OpContext context_;
  std::deque<Worker> workers_;
  Workspace logits_;
  Workspace gathered_;  // The routes' inputs, and then their results.
  Workspace activated_;
  std::vector<int> rows_;  // For each route of a slab, its row of those; or -1.
  std::vector<Bunch> bunches_;
  int64_t num_products_ = 0;
};

}  // namespace

std::shared_ptr<MixtureOps> CreateMixtureOps(const OpContext& context) {
  return std::make_shared<CpuMixtureOps>(context);
}

}  // namespace baton::cpu
