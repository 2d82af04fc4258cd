// Usage: fuzz --target=NAME [LIBFUZZER_FLAGS] CORPUS. `./dev fuzz` builds and runs it.
#include <cstdint>
#include <string>
#include <string_view>

#include "absl/log/check.h"
#include "absl/log/globals.h"
#include "absl/strings/strip.h"
#include "tests/fuzz/mutate.h"
#include "tests/fuzz/targets.h"

namespace {

baton::FuzzTarget target = nullptr;

}  // namespace

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  std::string_view name = *argc > 1 ? (*argv)[1] : "";
  QCHECK(absl::ConsumePrefix(&name, "--target=")) << "the first argument must be --target=NAME";
  target = baton::FindFuzzTarget(name);
  absl::SetMinLogLevel(absl::LogSeverityAtLeast::kError);
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  target({reinterpret_cast<const char*>(data), size});
  return 0;
}

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned int seed) {
  constexpr size_t kMaxGrowth = 64;
  std::mt19937 random(seed);
  std::string input(data, data + size);
  baton::Mutate(input, random, [](std::string& bytes) {
    const size_t used = bytes.size();
    bytes.resize(used + kMaxGrowth);
    bytes.resize(LLVMFuzzerMutate(reinterpret_cast<uint8_t*>(bytes.data()), used, bytes.size()));
  });
  return input.copy(reinterpret_cast<char*>(data), max_size);
}
