// What the router tells a metrics system. All calls come from one router thread, and must not
// block.
//
// `model` is always the name of a model that a worker has served, never a caller's text. It is
// empty for a request that was rejected because it named no such model. Times are in seconds.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "router/dispatch/handoff_stats.h"

namespace baton {

enum class Outcome {
  // Every choice reached an end-of-sequence token or one of the caller's stops.
  kStop,
  // Every choice finished, and at least one by its length.
  kLength,
  // The caller cancelled, went away or stopped reading.
  kAbort,
  // The request was admitted, and then a worker failed it or none was left to run it.
  kError,
  // The request was invalid or unauthorized, or found a full queue or no worker.
  kRejected,
};

struct FirstTokenStats {
  // From the request's arrival.
  double time_to_first_token = 0;
  // Spent waiting in the router's queue and in the worker's.
  double queue_time = 0;
  int prompt_tokens = 0;
  // The part of prompt_tokens that came from the prefix cache.
  int cached_tokens = 0;
};

struct RequestStats {
  Outcome outcome = Outcome::kRejected;
  // From the request's arrival.
  double end_to_end_time = 0;
  // 0 if the request ended before it was tokenized.
  int prompt_tokens = 0;
  // Summed over the choices.
  int generated_tokens = 0;
  // The mean over the tokens that followed each choice's first output, if there were any.
  std::optional<double> time_per_output_token;
  std::optional<FirstTokenStats> first_token;
  // What the caller was told. The message is left out, since it may quote the request.
  absl::StatusCode code = absl::StatusCode::kOk;
  // As the transport gave it. It may be a caller's text, so it is for logs and never for a label.
  std::string request_id;
  // Completion.id. Empty if the request ended before it was tokenized.
  std::string completion_id;
};

struct ModelGauges {
  // Requests that have produced a token.
  int num_running = 0;
  // Admitted requests that have not, whether they wait in the router or in a worker.
  int num_waiting = 0;
  // Draining ones included.
  int num_workers = 0;
  // The share of the workers' KV blocks that is in use, 0 to 1.
  double kv_cache_usage = 0;

  bool operator==(const ModelGauges&) const = default;
};

class Observer {
 public:
  virtual ~Observer() = default;

  // At most once per request, so prompt and cached tokens are counted here. For several prompts it
  // waits until each has had a token, or the request ends.
  virtual void OnFirstToken(std::string_view model, const FirstTokenStats& stats) = 0;
  // Once per worker step that produced tokens. `output_gaps` has, for each choice that advanced and
  // had done so before, the time since then; one output may hold several tokens.
  virtual void OnStep(std::string_view model, int generated_tokens,
                      std::span<const double> output_gaps) = 0;
  // Exactly once per Generate, Chat or CountRejection.
  virtual void OnRequestEnd(std::string_view model, const RequestStats& stats) = 0;
  // When a model gets its first worker, and whenever a value changes.
  virtual void OnGauges(std::string_view model, const ModelGauges& gauges) = 0;
  // Each time a request loses a worker and is to continue on another. Each of its prompts or
  // beams counts by itself.
  virtual void OnFailover(std::string_view model) = 0;
  // When a hand-off has ended. Each choice of a request moves by itself.
  virtual void OnHandoff(std::string_view model, const HandoffStats& stats) = 0;
};

}  // namespace baton
