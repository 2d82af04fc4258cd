#include "kernels/cpu/host.h"

#include <sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <map>
#include <memory>
#include <numeric>
#include <optional>
#include <set>
#include <sstream>
#include <string>
#include <string_view>
#include <system_error>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace baton::cpu {
namespace {

namespace fs = std::filesystem;

constexpr size_t kHugePageBytes = size_t{2} << 20;

// The number at `index` among those that open a file. "max" and -1, which mean no limit, are absent
// like a missing file.
std::optional<int64_t> ReadNumber(const fs::path& path, int index = 0) {
  std::ifstream file(path);
  int64_t number = -1;
  for (int i = 0; i <= index; ++i) file >> number;
  if (!file || number < 0) return std::nullopt;
  return number;
}

// The number on the line that starts with the word `key`, or 0.
int64_t ReadField(const fs::path& path, std::string_view key) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    std::istringstream words(line);
    std::string name;
    int64_t number = 0;
    if (words >> name >> number && name == key) return number;
  }
  return 0;
}

// The folders of this process's cgroup and its ancestors, under a version 1 `controller` or, if
// that is empty, under version 2. In a container only the topmost may exist.
std::vector<fs::path> CgroupFolders(const fs::path& root, std::string_view controller) {
  std::vector<fs::path> folders;
  std::ifstream file(root / "proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    // A line is id:controller,controller:path.
    const std::vector<std::string_view> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    const std::vector<std::string_view> controllers = absl::StrSplit(fields[1], ',');
    if (std::ranges::find(controllers, controller) == controllers.end()) continue;
    folders.push_back(root / "sys/fs/cgroup" / controller);
    for (const fs::path& name : fs::path(fields[2]).relative_path()) {
      folders.push_back(folders.back() / name);
    }
  }
  return folders;
}

fs::path CpuFolder(const fs::path& root, int cpu) {
  return root / absl::StrCat("sys/devices/system/cpu/cpu", cpu);
}

int CountCores(std::span<const int> cpus, const fs::path& root) {
  std::set<int64_t> first_siblings;
  for (const int cpu : cpus) {
    first_siblings.insert(
        ReadNumber(CpuFolder(root, cpu) / "topology/thread_siblings_list").value_or(cpu));
  }
  return static_cast<int>(first_siblings.size());
}

// A CPU's folder has a link that is named after its node.
std::string NodeOf(int cpu, const fs::path& root) {
  std::error_code ignored;
  for (const fs::path& entry : fs::directory_iterator(CpuFolder(root, cpu), ignored)) {
    if (entry.filename().string().starts_with("node")) return entry.filename();
  }
  return "";
}

// What the two versions call the same things.
struct MemoryController {
  std::string_view name;
  std::string_view limit_file;
  std::string_view usage_file;
  std::string_view active_cache_key;
  std::string_view inactive_cache_key;
};
constexpr MemoryController kMemoryControllers[] = {
    {"", "memory.max", "memory.current", "active_file", "inactive_file"},
    {"memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_active_file",
     "total_inactive_file"},
};

}  // namespace

std::vector<int> AllowedCpus() {
  std::vector<int> cpus;
  cpu_set_t mask;
  if (sched_getaffinity(0, sizeof(mask), &mask) != 0) {
    // The host has more CPUs than a mask holds.
    cpus.resize(std::thread::hardware_concurrency());
    std::iota(cpus.begin(), cpus.end(), 0);
    return cpus;
  }
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &mask)) cpus.push_back(cpu);
  }
  return cpus;
}

int CountUsableCores(std::span<const int> cpus, const fs::path& root) {
  int64_t cores = CountCores(cpus, root);
  const auto apply_quota = [&](std::optional<int64_t> quota, std::optional<int64_t> period) {
    if (quota && period > 0) cores = std::min(cores, *quota / *period);
  };
  for (const fs::path& folder : CgroupFolders(root, "")) {
    apply_quota(ReadNumber(folder / "cpu.max"), ReadNumber(folder / "cpu.max", 1));
  }
  for (const fs::path& folder : CgroupFolders(root, "cpu")) {
    apply_quota(ReadNumber(folder / "cpu.cfs_quota_us"), ReadNumber(folder / "cpu.cfs_period_us"));
  }
  return std::max<int>(cores, 1);
}

std::vector<std::vector<int>> SpreadOverNodes(int num_threads, std::span<const int> cpus,
                                              const fs::path& root) {
  if (num_threads == 1) return {};
  std::map<std::string, std::vector<int>> nodes;
  for (const int cpu : cpus) nodes[NodeOf(cpu, root)].push_back(cpu);
  if (nodes.size() < 2) return {};
  const int num_cores = CountCores(cpus, root);
  std::vector<std::vector<int>> places;
  int cores_so_far = 0;
  for (const auto& [name, own] : nodes) {
    const int cores = CountCores(own, root);
    if (cores >= num_threads) return {};
    cores_so_far += cores;
    places.resize(CeilDiv(num_threads * cores_so_far, num_cores), own);
  }
  return places;
}

void PinThread(std::span<const int> cpus) {
  cpu_set_t mask;
  CPU_ZERO(&mask);
  for (const int cpu : cpus) CPU_SET(cpu, &mask);
  sched_setaffinity(0, sizeof(mask), &mask);
}

MemoryInfo ReadHostMemory(const fs::path& root) {
  constexpr int64_t kKiB = 1024;
  int64_t total = ReadField(root / "proc/meminfo", "MemTotal:") * kKiB;
  int64_t available = ReadField(root / "proc/meminfo", "MemAvailable:") * kKiB;
  for (const MemoryController& controller : kMemoryControllers) {
    for (const fs::path& folder : CgroupFolders(root, controller.name)) {
      const std::optional<int64_t> limit = ReadNumber(folder / controller.limit_file);
      if (!limit) continue;
      const int64_t usage = ReadNumber(folder / controller.usage_file).value_or(0);
      const int64_t cache = ReadField(folder / "memory.stat", controller.active_cache_key) +
                            ReadField(folder / "memory.stat", controller.inactive_cache_key);
      total = std::min(total, *limit);
      available = std::min(available, *limit - std::clamp<int64_t>(usage - cache, 0, *limit));
    }
  }
  const int64_t resident = ReadField(root / "proc/self/status", "VmRSS:") * kKiB;
  return {.total_bytes = static_cast<size_t>(total),
          .free_bytes = static_cast<size_t>(available),
          .used_bytes = static_cast<size_t>(resident)};
}

bool EnableAmx() {
#ifdef __x86_64__
  static const bool enabled = [] {
    constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM, since Linux 5.16.
    constexpr int kTileData = 18;
    const char* setting = std::getenv("BATON_CPU_AMX");
    return (setting == nullptr || std::string_view(setting) != "0") &&
           __builtin_cpu_supports("amx-int8") &&
           syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  }();
  return enabled;
#else
  return false;
#endif
}

absl::StatusOr<Buffer> MapMemory(size_t bytes) {
  // A huge page must start at a multiple of its size, so map enough to slide up to one.
  const bool huge = bytes >= kHugePageBytes;
  const size_t mapped_bytes = bytes + (huge ? kHugePageBytes : 1);
  void* mapping = MAP_FAILED;
  if (mapped_bytes > bytes) {
    mapping =
        mmap(nullptr, mapped_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  }
  if (mapping == MAP_FAILED) {
    return absl::ResourceExhaustedError(
        absl::StrCat("cannot allocate ", bytes, " bytes of host memory"));
  }
  void* data = mapping;
  if (huge) {
    size_t space = mapped_bytes;
    std::align(kHugePageBytes, bytes, data, space);
    // Only advice: a kernel without huge pages refuses, and small pages serve.
    madvise(data, bytes, MADV_HUGEPAGE);
  }
  return Buffer(data, [mapping, mapped_bytes](void*) { munmap(mapping, mapped_bytes); });
}

}  // namespace baton::cpu
