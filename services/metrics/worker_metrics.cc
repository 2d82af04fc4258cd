#include "services/metrics/worker_metrics.h"

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <string>
#include <string_view>
#include <vector>

#include "baton/v1/worker.pb.h"
#include "prometheus/text_serializer.h"
#include "proto/role_name.h"
#include "services/metrics/series_factory.h"
#include "worker/engine/engine.h"

namespace baton {
namespace {

void AddSpeculation(const SeriesFactory& make, const EngineStats& stats) {
  make.Counter("spec_decode_num_drafts_total", "Drafts that steps have checked.")
      .Increment(stats.drafts);
  make.Counter("spec_decode_num_draft_tokens_total", "Tokens in those drafts.")
      .Increment(stats.draft_tokens);
  std::vector<int64_t> accepted = stats.accepted_by_position;
  if (accepted.empty()) accepted.push_back(0);
  make.Counter("spec_decode_num_accepted_tokens_total", "Drafted tokens that were accepted.")
      .Increment(std::reduce(accepted.begin(), accepted.end()));
  for (size_t position = 0; position < accepted.size(); ++position) {
    make.Counter("spec_decode_num_accepted_tokens_per_pos_total",
                 "Accepted tokens, by their position in the draft.",
                 {{"position", std::to_string(position)}})
        .Increment(accepted[position]);
  }
}

}  // namespace

std::string WorkerMetricsText(std::string_view prefix, const v1::Hello& hello,
                              const EngineStats& stats) {
  // The engine keeps the totals, so a registry lasts for one scrape.
  prometheus::Registry registry;
  const SeriesFactory make(registry, prefix, hello.model().name());
  const int block_size = hello.block_size();

  make.Gauge("worker_info", "Always 1. Its labels describe the worker.",
             {{"role", RoleName(hello.role())}, {"device", hello.device()}})
      .Set(1);
  make.Gauge("worker_max_num_seqs", "Sequences that the running batch can hold.")
      .Set(hello.max_num_seqs());

  make.Gauge("kv_cache_usage_perc", "The share of KV blocks in use, 0 to 1.")
      .Set(static_cast<double>(stats.num_used_blocks) / stats.num_blocks);
  make.Gauge("kv_cache_capacity_tokens", "Tokens that the KV cache can hold.")
      .Set(int64_t{stats.num_blocks} * block_size);
  make.Gauge("device_memory_bytes", "Memory that the worker holds on its device.")
      .Set(stats.device_memory_bytes);
  make.Counter("num_preemptions_total", "Times that a sequence had to give up its KV blocks.")
      .Increment(stats.preemptions);
  make.Counter("prefix_cache_queries_total", "Prompt tokens looked up in the prefix cache.")
      .Increment(stats.prefix_cache_queries);
  make.Counter("prefix_cache_hits_total", "Prompt tokens found in the prefix cache.")
      .Increment(stats.prefix_cache_hits);

  make.Gauge("worker_num_seqs_running", "Sequences in the running batch.").Set(stats.num_running);
  make.Gauge("worker_num_seqs_waiting", "Sequences that wait for a place in the batch.")
      .Set(stats.num_waiting);
  make.Counter("worker_prompt_tokens_total", "Prompt tokens, counted once per sequence.")
      .Increment(stats.prompt_tokens);
  make.Counter("worker_generation_tokens_total", "Tokens that this worker has generated.")
      .Increment(stats.generation_tokens);
  make.Counter("worker_steps_total", "Forward passes.").Increment(stats.steps);
  make.Counter("worker_prefill_tokens_total", "Tokens computed other than by decoding, each time.")
      .Increment(stats.prefill_tokens);
  make.Gauge("worker_draining", "1 once the worker has begun to drain.").Set(stats.draining);

  make.Counter("kv_blocks_sent_total", "KV blocks pushed to other workers.")
      .Increment(stats.blocks_sent);
  make.Counter("kv_blocks_received_total", "KV blocks taken in from other workers.")
      .Increment(stats.blocks_received);
  make.Counter("worker_fetches_failed_total", "Fetches from other workers that ended in an error.")
      .Increment(stats.fetches_failed);
  make.Counter("worker_fetch_seconds_total", "Time that fetches from other workers have taken.")
      .Increment(stats.fetch_seconds);
  make.Gauge("worker_num_handoffs", "Leases and sends that hold KV blocks.")
      .Set(stats.num_handoffs);

  make.Gauge("host_cache_usage_perc", "The share of the host tier that holds blocks, 0 to 1.")
      .Set(static_cast<double>(stats.num_used_host_blocks) / std::max(stats.num_host_blocks, 1));
  make.Gauge("host_cache_capacity_tokens", "Tokens that the host tier can hold.")
      .Set(int64_t{stats.num_host_blocks} * block_size);
  make.Counter("kv_blocks_spilled_total", "KV blocks copied to the host tier.")
      .Increment(stats.blocks_spilled);
  make.Counter("kv_blocks_restored_total", "KV blocks brought back from the host tier.")
      .Increment(stats.blocks_restored);
  AddSpeculation(make, stats);

  return prometheus::TextSerializer().Serialize(registry.Collect());
}

}  // namespace baton
