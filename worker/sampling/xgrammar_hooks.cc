#include "worker/sampling/xgrammar_hooks.h"

#include <cstddef>
#include <cstdint>
#include <ctime>
#include <exception>
#include <new>
#include <stdexcept>
#include <string>

#include "absl/log/log.h"

namespace baton {
namespace {

constexpr int kAllocationsPerClockRead = 1024;
constexpr size_t kMaxAllocationBytes = size_t{256} << 20;
// XGrammar recurses along chains of rules. A thread has 8 MiB, or 2 if the limit is "unlimited".
constexpr uintptr_t kMaxStackBytes = 1 << 20;
constexpr size_t kMaxMessageBytes = 512;

struct Limits {
  std::chrono::nanoseconds deadline;  // On the thread's CPU clock.
  uintptr_t stack_floor = 0;
  int num_allocations = 0;
};

thread_local Limits* limits = nullptr;

std::chrono::nanoseconds ThreadTime() {
  timespec time = {};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

uintptr_t StackPosition() { return reinterpret_cast<uintptr_t>(__builtin_frame_address(0)); }

bool IsPastLimits(size_t bytes) {
  return bytes > kMaxAllocationBytes || StackPosition() < limits->stack_floor ||
         (++limits->num_allocations % kAllocationsPerClockRead == 0 &&
          ThreadTime() > limits->deadline);
}

}  // namespace

absl::Status RunXgrammar(std::chrono::nanoseconds& allowance, absl::FunctionRef<void()> work) {
  Limits own = {ThreadTime() + allowance, StackPosition() - kMaxStackBytes};
  absl::Status status;
  try {
    limits = &own;
    work();
  } catch (const std::bad_alloc&) {
    status = absl::InvalidArgumentError("it is too large, or its rules are nested too deeply");
  } catch (const std::exception& error) {
    limits = nullptr;
    status = absl::InvalidArgumentError(std::string_view(error.what()).substr(0, kMaxMessageBytes));
  }
  limits = nullptr;
  allowance = own.deadline - ThreadTime();
  return allowance.count() < 0 ? absl::DeadlineExceededError("out of time") : status;
}

}  // namespace baton

// Templates that XGrammar shares with other code may bring any thread here; those have no limits.
extern "C" void* BatonAllocateForXgrammar(size_t bytes) {
  if (baton::limits != nullptr && baton::IsPastLimits(bytes) && std::uncaught_exceptions() == 0) {
    throw std::bad_alloc();
  }
  return ::operator new(bytes);
}

// XGRAMMAR_LOG_CUSTOMIZE leaves these two to its user.
namespace xgrammar {

[[noreturn]] void LogFatalImpl(const std::string& /*file*/, int /*line*/,
                               const std::string& message) {
  throw std::runtime_error(message);
}

void LogMessageImpl(const std::string& /*file*/, int /*line*/, int /*level*/,
                    const std::string& message) {
  VLOG(1) << "XGrammar: " << message;
}

}  // namespace xgrammar
