// The few functions of NCCL that Baton calls. The library is opened at first use, so that one GPU
// needs neither its header to build nor its 200 MB to start. Safe from any thread.
#pragma once

#include <cuda_runtime_api.h>

#include <climits>
#include <cstddef>

#include "absl/status/statusor.h"

namespace baton::cuda::nccl {

// These mirror nccl.h, whose binary interface is stable throughout NCCL 2.
enum class Result : int { kSuccess = 0, kInProgress = 7 };
enum class DataType : int { kFloat16 = 6, kFloat32 = 7, kBfloat16 = 9 };
enum class Reduction : int { kSum = 0 };

struct Communicator;

struct UniqueId {
  char bytes[128] = {};
};

// The start of ncclConfig_t. NCCL gives its defaults to the fields past `size`.
struct Config {
  size_t size = sizeof(Config);
  unsigned magic = 0xCAFEBEEF;
  unsigned version = 21400;  // The first that has `blocking`.
  int blocking = 0;
  int cga_cluster_size = INT_MIN;  // Unset.
};

struct Library {
  Result (*get_unique_id)(UniqueId* id);
  Result (*init_rank)(Communicator** comm, int size, UniqueId id, int rank, Config* config);
  Result (*get_async_error)(Communicator* comm, Result* state);
  Result (*all_reduce)(const void* in, void* out, size_t count, DataType type, Reduction reduction,
                       Communicator* comm, cudaStream_t stream);
  Result (*all_gather)(const void* in, void* out, size_t count, DataType type, Communicator* comm,
                       cudaStream_t stream);
  Result (*abort)(Communicator* comm);
  Result (*destroy)(Communicator* comm);
  const char* (*get_error_string)(Result result);
  const char* (*get_last_error)(Communicator* comm);
};

// The library stays loaded for the life of the process.
absl::StatusOr<const Library*> OpenLibrary();

}  // namespace baton::cuda::nccl
