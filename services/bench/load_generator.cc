#include "services/bench/load_generator.h"

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "baton/v1/inference.grpc.pb.h"
#include "grpcpp/grpcpp.h"
#include "services/bench/load_recorder.h"
#include "services/bench/workload.h"
#include "services/grpc/channel.h"

namespace baton {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr std::chrono::seconds kListModelsTimeout(10);
// Keeps a deadline representable however far away the next arrival is.
constexpr double kLongestWaitSeconds = 60;

double SecondsSince(Clock::time_point start) { return Seconds(Clock::now() - start).count(); }

struct Client {
  Dialer dialer;
  std::unique_ptr<v1::Inference::Stub> stub;
};

absl::StatusOr<v1::Model> FindModel(const Client& client, const LoadOptions& options) {
  grpc::ClientContext context;
  client.dialer.Authorize(context);
  context.set_deadline(std::chrono::system_clock::now() + kListModelsTimeout);
  v1::ListModelsResponse reply;
  if (const grpc::Status status = client.stub->ListModels(&context, {}, &reply); !status.ok()) {
    return client.dialer.ExplainFailure(options.target, status);
  }
  std::vector<std::string> names;
  for (const v1::Model& model : reply.models()) {
    names.push_back(model.name());
    if (!options.model.empty() && model.name() != options.model) continue;
    if (model.vocab_size() > 0) return model;
    return absl::FailedPreconditionError(absl::StrCat(model.name(), " has no vocabulary"));
  }
  if (names.empty()) {
    return absl::UnavailableError(absl::StrCat(options.target, " serves no model yet"));
  }
  return absl::NotFoundError(absl::StrCat(options.target, " does not serve --model ", options.model,
                                          ", only ", absl::StrJoin(names, ", ")));
}

v1::GenerateRequest MakeRequest(const LoadOptions& options, const v1::Model& model,
                                const PlannedRequest& plan) {
  v1::GenerateRequest request;
  request.set_model(model.name());
  const std::vector<int32_t> prompt = MakePrompt(plan, model.vocab_size());
  request.mutable_tokens()->mutable_ids()->Add(prompt.begin(), prompt.end());
  v1::SamplingParams& sampling = *request.mutable_sampling();
  sampling.set_max_tokens(plan.output_len);
  sampling.set_ignore_eos(true);
  sampling.set_seed(plan.seed);
  sampling.set_temperature(options.temperature);
  sampling.set_top_p(options.top_p);
  // Left unset, these would follow the model's defaults, and the flags would not tell the whole
  // work.
  sampling.set_top_k(0);
  sampling.set_min_p(0);
  sampling.set_repetition_penalty(1);
  return request;
}

// One GenerateStream call. It has one operation pending at a time, and is that operation's tag.
class Call {
 public:
  Call(const Client& client, grpc::CompletionQueue& queue, const v1::GenerateRequest& request)
      : sent_(Clock::now()) {
    client.dialer.Authorize(context_);
    reader_ = client.stub->AsyncGenerateStream(&context_, request, &queue, this);
    record_.input_tokens = request.tokens().ids_size();
  }

  // Takes the result of the pending operation, and starts the next. False once the call is over.
  bool Advance(bool ok) {
    if (state_ == State::kFinishing) {
      record_.end_seconds = SecondsSince(sent_);
      return false;
    }
    if (!ok) {
      state_ = State::kFinishing;
      reader_->Finish(&status_, this);
      return true;
    }
    if (state_ == State::kReading) RecordDelta();
    state_ = State::kReading;
    reader_->Read(&delta_, this);
    return true;
  }

  absl::Status status() const { return FromGrpcStatus(status_); }
  const StreamRecord& record() const { return record_; }

 private:
  enum class State { kStarting, kReading, kFinishing };

  void RecordDelta() {
    int32_t tokens = 0;
    for (const v1::Choice& choice : delta_.choices()) tokens += choice.token_ids_size();
    if (tokens > 0) record_.outputs.push_back({SecondsSince(sent_), tokens});
    if (delta_.has_usage()) record_.cached_tokens = delta_.usage().cached_tokens();
  }

  Clock::time_point sent_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientAsyncReader<v1::Completion>> reader_;
  State state_ = State::kStarting;
  v1::Completion delta_;
  grpc::Status status_;
  StreamRecord record_;
};

// Runs every request to its end, all on the calling thread.
LoadReport Drive(const Client& client, const LoadOptions& options, const v1::Model& model,
                 std::span<const PlannedRequest> waiting) {
  grpc::CompletionQueue queue;
  absl::flat_hash_map<void*, std::unique_ptr<Call>> calls;
  LoadRecorder recorder;
  const Clock::time_point start = Clock::now();
  const auto seconds_to_next_send = [&] {
    const bool full = options.max_concurrency > 0 && std::ssize(calls) >= options.max_concurrency;
    if (waiting.empty() || full) return kLongestWaitSeconds;
    const double wait = waiting.front().arrival_seconds - SecondsSince(start);
    return std::clamp(wait, 0.0, kLongestWaitSeconds);
  };

  // Sends and reads take turns, so that a burst of sends does not add to the measured latencies.
  void* tag = nullptr;
  bool ok = false;
  while (!waiting.empty() || !calls.empty()) {
    if (seconds_to_next_send() == 0) {
      auto call =
          std::make_unique<Call>(client, queue, MakeRequest(options, model, waiting.front()));
      tag = call.get();
      calls.emplace(tag, std::move(call));
      waiting = waiting.subspan(1);
    }
    const auto deadline =
        std::chrono::system_clock::now() +
        std::chrono::ceil<std::chrono::system_clock::duration>(Seconds(seconds_to_next_send()));
    if (queue.AsyncNext(&tag, &ok, deadline) != grpc::CompletionQueue::GOT_EVENT) continue;
    Call& call = *static_cast<Call*>(tag);
    if (call.Advance(ok)) continue;
    recorder.Add(call.status(), call.record());
    calls.erase(tag);
  }
  const double duration_seconds = SecondsSince(start);
  // Nothing is pending, but gRPC wants a queue to have reported its shutdown.
  queue.Shutdown();
  queue.Next(&tag, &ok);

  LoadReport report = std::move(recorder).Report(duration_seconds);
  report.model = model.name();
  return report;
}

}  // namespace

absl::StatusOr<LoadReport> RunLoad(const LoadOptions& options) {
  ABSL_ASSIGN_OR_RETURN(const Workload workload, PlanWorkload(options));
  ABSL_ASSIGN_OR_RETURN(const Dialer dialer, Dialer::Create(options.security));
  const Client client{dialer, v1::Inference::NewStub(dialer.Open(options.target))};
  ABSL_ASSIGN_OR_RETURN(const v1::Model model, FindModel(client, options));
  // The server would cut the outputs short, and the run would not be the one asked for.
  const int64_t length = int64_t{options.input_len} + options.output_len;
  if (options.trace.empty() && length > model.max_model_len()) {
    return absl::InvalidArgumentError(absl::StrCat("--input-len plus --output-len is ", length,
                                                   " tokens, but ", model.name(), " takes ",
                                                   model.max_model_len()));
  }

  const LoadReport warmup = Drive(client, options, model, workload.warmups);
  if (warmup.failed > 0) {
    return absl::FailedPreconditionError(absl::StrCat("a warm-up failed: ", warmup.first_error));
  }
  return Drive(client, options, model, workload.measured);
}

}  // namespace baton
