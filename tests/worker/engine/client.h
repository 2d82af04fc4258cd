// A router's side of an engine session, for tests: posts messages, and gathers what comes back.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/log/check.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "baton/v1/worker.pb.h"
#include "worker/engine/engine.h"

namespace baton {

// A greedy sequence with logprobs. Prompts with equal `prompt_seed` begin alike.
inline v1::Submit MakeSubmit(uint64_t id, int prompt_seed, int prompt_length, int max_tokens) {
  v1::Submit submit;
  submit.set_sequence_id(id);
  for (int i = 0; i < prompt_length; ++i) submit.add_token_ids((prompt_seed * 37 + i * i) % 199);
  submit.set_num_prompt_tokens(prompt_length);
  submit.set_max_tokens(max_tokens);
  submit.mutable_sampler()->set_top_p(1);
  submit.mutable_sampler()->set_repetition_penalty(1);
  submit.mutable_sampler()->set_logprobs(2);
  return submit;
}

class Client {
 public:
  struct Heard {
    // All the outputs of each sequence, joined.
    std::map<uint64_t, v1::SequenceOutput> outputs;
    v1::Load load;
  };

  explicit Client(Engine& engine)
      : session_(engine.OpenSession([this](const v1::Report& report) { OnReport(report); })) {}

  void Post(const std::vector<v1::Submit>& submits, const std::vector<uint64_t>& cancels = {}) {
    v1::RouterMessage message;
    message.mutable_submits()->Add(submits.begin(), submits.end());
    message.mutable_cancels()->Add(cancels.begin(), cancels.end());
    session_->Post(message);
  }

  Heard Await(absl::FunctionRef<bool(const Heard&)> predicate) {
    const auto holds = [&] { return predicate(heard_); };
    const absl::MutexLock lock(mutex_);
    CHECK(mutex_.AwaitWithTimeout(absl::Condition(&holds), absl::Minutes(1)));
    return heard_;
  }

  v1::SequenceOutput AwaitEnd(uint64_t id) {
    return Await([id](const Heard& heard) {
             const auto found = heard.outputs.find(id);
             return found != heard.outputs.end() &&
                    (found->second.has_error() ||
                     found->second.finish_reason() != v1::FINISH_REASON_UNSPECIFIED);
           })
        .outputs[id];
  }

  v1::SequenceOutput Run(const v1::Submit& submit) {
    Post({submit});
    return AwaitEnd(submit.sequence_id());
  }

  Heard AwaitIdle() {
    return Await([](const Heard& heard) { return heard.load.ByteSizeLong() == 0; });
  }

 private:
  void OnReport(const v1::Report& report) {
    const absl::MutexLock lock(mutex_);
    for (const v1::SequenceOutput& output : report.outputs()) {
      heard_.outputs[output.sequence_id()].MergeFrom(output);
    }
    heard_.load = report.load();
  }

  absl::Mutex mutex_;
  Heard heard_;
  const std::unique_ptr<EngineSession> session_;  // Last, so that reports end first.
};

}  // namespace baton
