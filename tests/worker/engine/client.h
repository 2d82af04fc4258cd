// A router's side of an engine session, for tests: posts messages, and gathers what comes back.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/log/check.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "baton/v1/worker.pb.h"
#include "proto/block_hash.h"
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

// With DRY, which reads the sequence, and perhaps mirostat, which has state.
inline v1::SamplerChain MakeChain(bool mirostat) {
  v1::SamplerChain chain;
  for (int stage = 13; stage >= 0; --stage) chain.add_stages(stage);
  chain.mutable_numbers()->insert({{"dry_multiplier", 0.1},
                                   {"dry_base", 1.1},
                                   {"dry_allowed_length", 0},
                                   {"mirostat_tau", 0.5},
                                   {"mirostat_eta", 0.5}});
  if (mirostat) chain.set_mirostat_mu(9);
  return chain;
}

inline v1::Fetch MakeFetch(uint64_t id, const v1::Submit& submit, const Engine& peer) {
  v1::Fetch fetch;
  fetch.set_fetch_id(id);
  *fetch.mutable_token_ids() = submit.token_ids();
  fetch.set_peer_worker_id(peer.hello().worker_id());
  fetch.set_peer_address(peer.hello().transfer_address());
  *fetch.mutable_peer_identity() = peer.hello().kv_identity();
  return fetch;
}

class Client {
 public:
  struct Heard {
    // All the outputs of each sequence, joined.
    std::map<uint64_t, v1::SequenceOutput> outputs;
    v1::Load load;
    std::vector<v1::FetchResult> fetch_results;
    std::set<std::string> cache;  // Of block hashes.
    std::string transport;
    bool draining = false;
  };

  explicit Client(Engine& engine)
      : session_(engine.OpenSession([this](const v1::Report& report) { OnReport(report); })) {}

  void Post(const std::vector<v1::Submit>& submits, const std::vector<uint64_t>& cancels = {}) {
    v1::RouterMessage message;
    message.mutable_submits()->Add(submits.begin(), submits.end());
    message.mutable_cancels()->Add(cancels.begin(), cancels.end());
    Send(message);
  }

  void Send(const v1::RouterMessage& message) { session_->Post(message); }

  v1::FetchResult Fetch(const v1::Fetch& fetch) {
    const size_t index = Await([](const Heard&) { return true; }).fetch_results.size();
    v1::RouterMessage message;
    *message.add_fetches() = fetch;
    Send(message);
    return Await([index](const Heard& heard) { return heard.fetch_results.size() > index; })
        .fetch_results[index];
  }

  Heard Await(absl::FunctionRef<bool(const Heard&)> predicate) {
    const auto holds = [&] { return predicate(heard_); };
    const absl::MutexLock lock(mutex_);
    CHECK(mutex_.AwaitWithTimeout(absl::Condition(&holds), absl::Minutes(1)));
    return heard_;
  }

  v1::SequenceOutput AwaitTokens(uint64_t id, int count) {
    return Await([=](const Heard& heard) {
             return heard.outputs.contains(id) && heard.outputs.at(id).token_ids_size() >= count;
           })
        .outputs[id];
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
    heard_.draining = report.draining();
    if (!report.transport().empty()) heard_.transport = report.transport();
    for (const v1::FetchResult& result : report.fetch_results()) {
      heard_.fetch_results.push_back(result);
    }
    for (const v1::CacheEvent& event : report.cache_events()) {
      for (size_t offset = 0; offset < event.hashes().size(); offset += sizeof(BlockHash)) {
        const std::string hash = event.hashes().substr(offset, sizeof(BlockHash));
        CHECK(event.stored() ? heard_.cache.insert(hash).second : heard_.cache.erase(hash) == 1);
      }
    }
  }

  absl::Mutex mutex_;
  Heard heard_;
  const std::unique_ptr<EngineSession> session_;  // Last, so that reports end first.
};

}  // namespace baton
