// One admitted request, from its tokenized prompts to its last token: its jobs, its choices, its
// usage and its timings. Only the router's thread touches it.
#pragma once

#include <chrono>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "baton/v1/inference.pb.h"
#include "baton/v1/worker.pb.h"
#include "router/choice_group.h"
#include "router/dispatch/dispatcher.h"
#include "router/generation.h"
#include "router/observer.h"
#include "router/output_buffer.h"
#include "router/prepare.h"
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

// One of a request's sequences.
struct SequenceIndex {
  int prompt = 0;
  int candidate = 0;
};

// A request has a job for each prompt, or in a beam search for each beam of each round.
struct DueJob {
  Job job;
  // Of its choice 0. The others are the candidates that follow.
  SequenceIndex first;
};

class ActiveRequest {
 public:
  ActiveRequest(Arrival arrival, std::shared_ptr<const ServedModel> model,
                std::vector<PreparedPrompt> prompts, ReplyOptions options);

  // The choices point at `options_`.
  ActiveRequest(const ActiveRequest&) = delete;
  ActiveRequest& operator=(const ActiveRequest&) = delete;

  bool has_due_job() const { return !due_.empty(); }
  DueJob TakeDueJob();

  // The error that the output carries, or that it lacks what was asked for.
  absl::Status CheckOutput(SequenceIndex index, const v1::SequenceOutput& output) const;
  // Takes a sequence's next output, and returns whether that has ended it. Its job has spent
  // `queue_seconds` in the router's queue. Further jobs may become due.
  bool Advance(SequenceIndex index, const v1::SequenceOutput& output, double queue_seconds,
               TimePoint now, StepStats& step);

  // All that was added since the last call, with the usage if the request has finished. A whole
  // reply is simply a delta that nobody took earlier.
  v1::Completion TakeDelta();

  const Arrival& arrival() const { return arrival_; }
  const ServedModel& model() const { return *model_; }
  bool has_delta() const { return has_delta_; }
  bool finished() const { return num_unfinished_ == 0; }
  // Set by the first output. It counts the tokens of the prompts that have had one.
  const std::optional<FirstTokenStats>& first_token() const { return first_token_; }
  bool all_prompts_started() const { return num_unstarted_ == 0; }

  // Of a request that has finished: kStop or kLength.
  Outcome outcome() const;
  RequestStats Stats(Outcome outcome, absl::StatusCode code, TimePoint now) const;

 private:
  struct Prompt {
    ChoiceGroup choices;
    // By candidate.
    std::vector<std::optional<TimePoint>> last_output_times;
    bool started = false;
  };

  void CollectJobs(int prompt);
  int NumOutputTokens() const;

  Arrival arrival_;
  std::shared_ptr<const ServedModel> model_;
  ReplyOptions options_;
  std::vector<Prompt> prompts_;
  std::deque<DueJob> due_;
  // These two count prompts.
  int num_unstarted_;
  int num_unfinished_;
  bool has_delta_ = false;

  int prompt_tokens_ = 0;
  std::optional<FirstTokenStats> first_token_;
  // Summed over the sequences, each from its first output on.
  double decode_seconds_ = 0;
  int decode_tokens_ = 0;
};

inline double ToSeconds(std::chrono::steady_clock::duration time) {
  return std::chrono::duration<double>(time).count();
}

}  // namespace baton
