#include "services/metrics/worker_metrics.h"

#include <cstdint>
#include <string>
#include <string_view>

#include "prometheus/text_serializer.h"
#include "services/metrics/series_factory.h"
#include "worker/engine/engine.h"

namespace baton {

std::string WorkerMetricsText(std::string_view prefix, std::string_view model, int block_size,
                              const EngineStats& stats) {
  // The engine keeps the totals, so a registry lasts for one scrape.
  prometheus::Registry registry;
  const SeriesFactory make(registry, prefix, model);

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

  return prometheus::TextSerializer().Serialize(registry.Collect());
}

}  // namespace baton
