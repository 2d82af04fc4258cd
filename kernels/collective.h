// The ops through which the ranks of a tensor-parallel group combine their results: NCCL on CUDA,
// shared memory on the CPU. Made by Backend::CreateCollective, which must outlive it. Graphs that
// hold its ops must be destroyed before it.
//
// Join and the ops belong to the back end's thread. The ops only enqueue on its stream and can be
// captured, and every rank must run the same ones in the same order. id, Abort and status are safe
// from any thread.
#pragma once

#include <chrono>
#include <string>

#include "absl/status/status.h"
#include "kernels/tensor.h"

namespace baton {

inline constexpr int kMaxRanks = 64;

struct CollectiveOptions {
  int rank = 0;
  int size = 1;  // At most kMaxRanks.
  // Empty on rank 0. On the others, the id() of rank 0's collective.
  std::string id;
  // How long an op on the CPU waits for the other ranks before it fails. An op on a GPU waits until
  // Abort, so its caller needs a watchdog.
  std::chrono::milliseconds op_timeout = std::chrono::minutes(2);
};

// Puts the ranks' matrices side by side: rank r's `in` becomes the columns of `out` from
// r * stride on. So `in` has `stride` columns, or on the last rank those that are left.
struct AllGatherArgs {
  Matrix out;  // Float.
  Matrix in;   // Float, in memory with room for [in.rows, stride].
  int stride = 0;
  float* scratch = nullptr;  // Room for [size, in.rows, stride].
};

class Collective {
 public:
  virtual ~Collective() = default;

  // Opaque bytes, not text, that name the group.
  virtual std::string id() const = 0;

  // Waits until every rank has called it, and sets up all that the ops need, memory included.
  // Called once, before any op. Abort ends the wait.
  virtual absl::Status Join(std::chrono::milliseconds timeout) = 0;

  // Replaces `matrix`, of the activations' type, with its sum over the ranks. Every rank gets the
  // same bits. If the back end is batch-invariant, they do not depend on the other rows either.
  virtual void AllReduce(const Matrix& matrix) = 0;
  virtual void AllGather(const AllGatherArgs& args) = 0;

  // Makes the collective fail, and returns at once. A GPU may stay stuck all the same, so ending
  // the process is the last resort.
  virtual void Abort() = 0;

  // The first failure, which is final. From then on ops stop waiting and give garbage, so a step's
  // results count only if this is OK after the step. Cheap enough to call at every step.
  virtual absl::Status status() const = 0;
};

}  // namespace baton
