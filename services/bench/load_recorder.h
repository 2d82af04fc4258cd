// Turns what the streams of a load run saw into its report. It reads no clock. For one thread.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "services/bench/load_generator.h"

namespace baton {

// Times are in seconds since the request was sent.
struct StreamRecord {
  // A message that carried tokens.
  struct Output {
    double seconds = 0;
    int32_t tokens = 0;
  };

  int32_t input_tokens = 0;
  int32_t cached_tokens = 0;
  std::vector<Output> outputs;
  double end_seconds = 0;
};

class LoadRecorder {
 public:
  // A stream that ends well but without a token counts as failed.
  void Add(const absl::Status& status, const StreamRecord& stream);

  LoadReport Report(double duration_seconds) &&;

 private:
  LoadReport report_;
  int64_t decode_tokens_ = 0;
  double decode_seconds_ = 0;
  // In seconds.
  std::vector<double> first_token_times_;
  std::vector<double> output_token_times_;
  std::vector<double> gaps_;
  std::vector<double> end_times_;
};

}  // namespace baton
