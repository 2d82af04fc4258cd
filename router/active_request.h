// One admitted request, from its tokenized prompt to its last token: the text of its choices, its
// usage and its timings. Only the router's thread touches it.
#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "baton/v1/inference.pb.h"
#include "baton/v1/worker.pb.h"
#include "router/choice_output.h"
#include "router/dispatch/dispatcher.h"
#include "router/generation.h"
#include "router/observer.h"
#include "router/output_buffer.h"
#include "router/sampling_params.h"
#include "router/served_model.h"

namespace baton {

// What is known of a request as it arrives.
struct Arrival {
  RequestId id = 0;
  TimePoint time;
  Delivery delivery = Delivery::kWhole;
  std::shared_ptr<OutputBuffer> buffer;
  // The transport's name for it.
  std::string request_id;
};

// What one report added, over all requests.
struct StepStats {
  int generated_tokens = 0;
  // In seconds.
  std::vector<double> output_gaps;
};

class ActiveRequest {
 public:
  ActiveRequest(Arrival arrival, std::shared_ptr<const ServedModel> model, const Job& job,
                OutputOptions options);

  // The choices point at `options_`.
  ActiveRequest(const ActiveRequest&) = delete;
  ActiveRequest& operator=(const ActiveRequest&) = delete;

  void AddQueueTime(std::chrono::steady_clock::duration time);

  // Takes a choice's next output, and returns whether that choice has finished.
  bool Advance(int index, const v1::SequenceOutput& output, TimePoint now, StepStats& step);

  // All that was added since the last call, with the usage if the request has finished. A whole
  // reply is simply a delta that nobody took earlier.
  v1::Completion TakeDelta();

  const Arrival& arrival() const { return arrival_; }
  const ServedModel& model() const { return *model_; }
  bool has_delta() const { return !delta_.choices().empty(); }
  bool finished() const { return num_unfinished_ == 0; }
  // Set by the first output.
  const std::optional<FirstTokenStats>& first_token() const { return first_token_; }

  // Of a request that has finished: kStop or kLength.
  Outcome outcome() const;
  RequestStats Stats(Outcome outcome, absl::StatusCode code, TimePoint now) const;

 private:
  struct Choice {
    ChoiceOutput output;
    std::optional<TimePoint> last_output_time;
  };

  Arrival arrival_;
  std::shared_ptr<const ServedModel> model_;
  OutputOptions options_;
  std::vector<Choice> choices_;
  int num_unfinished_;
  v1::Completion delta_;

  int prompt_tokens_;
  int generated_tokens_ = 0;
  double router_queue_seconds_ = 0;
  std::optional<FirstTokenStats> first_token_;
  // Summed over the choices, each from its first output on.
  double decode_seconds_ = 0;
  int decode_tokens_ = 0;
};

inline double ToSeconds(std::chrono::steady_clock::duration time) {
  return std::chrono::duration<double>(time).count();
}

}  // namespace baton
