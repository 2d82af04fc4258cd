// The cores and memory that Linux lets this process use. Safe from any thread.
//
// `root` is the folder that holds proc/ and sys/. Limits of both cgroup versions count, whether
// they are set on the process's own group or on one above it.
#pragma once

#include <cstddef>
#include <filesystem>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/backend.h"

namespace baton::cpu {

// The logical CPUs in the calling thread's affinity mask.
std::vector<int> AllowedCpus();

// The physical cores among `cpus`, at most the cgroup's CPU quota and at least 1. Two threads on
// one core share its multipliers, and threads beyond the quota get the whole process throttled.
int CountUsableCores(std::span<const int> cpus, const std::filesystem::path& root = "/");

// For each of a pool's threads, the CPUs of the NUMA node that it should keep to. The nodes take
// runs of threads in proportion to their cores. Empty if one node has a core for every thread.
std::vector<std::vector<int>> SpreadOverNodes(int num_threads, std::span<const int> cpus,
                                              const std::filesystem::path& root = "/");

// Keeps the calling thread to `cpus`, if Linux lets it.
void PinThread(std::span<const int> cpus);

// File cache counts as free, since the kernel gives it up on demand.
MemoryInfo ReadHostMemory(const std::filesystem::path& root = "/");

// Asks Linux for the processor's 8-bit AMX tiles, once, and says whether threads may use them.
// BATON_CPU_AMX=0 declines them.
bool EnableAmx();

// Zeroed pages, huge ones where the kernel has them, which cost nothing until they are touched.
absl::StatusOr<Buffer> MapMemory(size_t bytes);

}  // namespace baton::cpu
