#include "services/bench/workload.h"

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <cstddef>
#include <fstream>
#include <random>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "proto/json.h"

namespace baton {
namespace {

constexpr int32_t kDefaultNumPrompts = 100;

// Each use of the run's seed draws from a stream of its own.
enum class Stream : uint64_t { kMeasured, kWarmup, kTraceBlock, kArrival };

// 63 random bits. The standard fixes what its engines give, so a seed means the same everywhere.
int64_t Draw(int64_t seed, Stream stream, int64_t index) {
  std::mt19937_64 engine(seed);
  engine.seed(engine() + static_cast<uint64_t>(stream));
  engine.seed(engine() + static_cast<uint64_t>(index));
  return static_cast<int64_t>(engine() >> 1);
}

absl::Status CheckOptions(const LoadOptions& options) {
  const std::tuple<bool, std::string_view, std::string_view> rules[] = {
      {options.input_len >= 1, "--input-len", "at least 1"},
      {options.output_len >= 1, "--output-len", "at least 1"},
      {options.num_prompts.value_or(1) >= 1, "--num-prompts", "at least 1"},
      {options.max_concurrency >= 0, "--max-concurrency", "at least 0"},
      {options.num_warmups >= 0, "--num-warmups", "at least 0"},
      {options.request_rate > 0, "--request-rate", "above 0"},
      {std::isfinite(options.temperature) && options.temperature >= 0, "--temperature",
       "finite and at least 0"},
      {options.top_p >= 0 && options.top_p <= 1, "--top-p", "0 to 1"},
  };
  for (const auto& [holds, flag, range] : rules) {
    if (!holds) return absl::InvalidArgumentError(absl::StrCat(flag, " must be ", range));
  }
  return absl::OkStatus();
}

template <typename T>
absl::StatusOr<T> MemberAtLeast(const Json& object, std::string_view key, T lowest) {
  ABSL_ASSIGN_OR_RETURN(const auto value, OptionalMember<T>(object, key));
  if (!value.has_value()) return absl::InvalidArgumentError(absl::StrCat(key, " is missing"));
  if (*value >= lowest) return *value;
  return absl::InvalidArgumentError(absl::StrCat(key, " must be at least ", lowest));
}

absl::StatusOr<PlannedRequest> ParseTraceLine(std::string_view line, int64_t seed) {
  ABSL_ASSIGN_OR_RETURN(const Json entry, ParseJson(line, "the line"));
  if (!entry.is_object()) return absl::InvalidArgumentError("the line must be one JSON object");
  PlannedRequest request;
  ABSL_ASSIGN_OR_RETURN(const double milliseconds, MemberAtLeast(entry, "timestamp", 0.0));
  request.arrival_seconds = milliseconds / 1000;
  ABSL_ASSIGN_OR_RETURN(request.input_len, MemberAtLeast(entry, "input_length", 1));
  ABSL_ASSIGN_OR_RETURN(request.output_len, MemberAtLeast(entry, "output_length", 1));

  // Any other count means another block size, whose prefixes would be shared wrongly.
  const size_t blocks = (request.input_len - 1) / kTraceBlockTokens + 1;
  const Json* hash_ids = FindMember(entry, "hash_ids");
  if (hash_ids == nullptr || !hash_ids->is_array() || hash_ids->size() != blocks) {
    return absl::InvalidArgumentError(absl::StrCat("hash_ids must be an array of ", blocks,
                                                   " ids, one per ", kTraceBlockTokens, " tokens"));
  }
  for (const Json& value : *hash_ids) {
    ABSL_ASSIGN_OR_RETURN(const int64_t hash_id, JsonAs<int64_t>(value, "hash_ids"));
    request.block_seeds.push_back(Draw(seed, Stream::kTraceBlock, hash_id));
  }
  return request;
}

// The first requests of the trace by time, with the very first at time 0.
absl::StatusOr<std::vector<PlannedRequest>> ReadTrace(const LoadOptions& options) {
  std::ifstream file(options.trace, std::ios::binary);
  std::vector<PlannedRequest> requests;
  std::string line;
  for (int64_t number = 1; std::getline(file, line); ++number) {
    if (absl::StripAsciiWhitespace(line).empty()) continue;
    ABSL_ASSIGN_OR_RETURN(requests.emplace_back(), ParseTraceLine(line, options.seed),
                          _.SetPrepend() << options.trace << ":" << number << ": ");
  }
  if (!file.eof()) return absl::ErrnoToStatus(errno, absl::StrCat("cannot read ", options.trace));
  if (std::ssize(requests) < options.num_prompts.value_or(1)) {
    return absl::InvalidArgumentError(absl::StrCat(options.trace, " holds ", requests.size(),
                                                   " requests; the run needs ",
                                                   options.num_prompts.value_or(1)));
  }
  std::ranges::stable_sort(requests, {}, &PlannedRequest::arrival_seconds);
  if (options.num_prompts.has_value()) requests.resize(*options.num_prompts);
  const double start = requests.front().arrival_seconds;
  for (PlannedRequest& request : requests) request.arrival_seconds -= start;
  return requests;
}

void AssignSeeds(int64_t seed, Stream stream, std::vector<PlannedRequest>& requests) {
  int64_t index = 0;
  for (PlannedRequest& request : requests) request.seed = Draw(seed, stream, index++);
}

void AssignPoissonArrivals(const LoadOptions& options, std::vector<PlannedRequest>& requests) {
  double seconds = 0;
  int64_t index = 0;
  for (PlannedRequest& request : requests) {
    request.arrival_seconds = seconds;
    const double uniform = (Draw(options.seed, Stream::kArrival, index++) >> 10) * 0x1p-53;
    seconds -= std::log1p(-uniform) / options.request_rate;
  }
}

}  // namespace

absl::StatusOr<Workload> PlanWorkload(const LoadOptions& options) {
  ABSL_RETURN_IF_ERROR(CheckOptions(options));
  const PlannedRequest random{.input_len = options.input_len, .output_len = options.output_len};
  Workload workload;
  workload.warmups.assign(options.num_warmups, random);
  if (options.trace.empty()) {
    workload.measured.assign(options.num_prompts.value_or(kDefaultNumPrompts), random);
  } else {
    ABSL_ASSIGN_OR_RETURN(workload.measured, ReadTrace(options));
  }
  AssignSeeds(options.seed, Stream::kWarmup, workload.warmups);
  AssignSeeds(options.seed, Stream::kMeasured, workload.measured);
  if (std::isfinite(options.request_rate)) AssignPoissonArrivals(options, workload.measured);
  return workload;
}

std::vector<int32_t> MakePrompt(const PlannedRequest& request, int32_t vocab_size) {
  std::vector<int32_t> prompt(request.input_len);
  std::mt19937_64 engine(request.seed);
  for (size_t i = 0; i < prompt.size(); ++i) {
    if (!request.block_seeds.empty() && i % kTraceBlockTokens == 0) {
      engine.seed(request.block_seeds[i / kTraceBlockTokens]);
    }
    prompt[i] = static_cast<int32_t>(engine() % vocab_size);
  }
  return prompt;
}

}  // namespace baton
