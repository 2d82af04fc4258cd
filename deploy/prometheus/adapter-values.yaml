# Values for the prometheus-adapter chart, which serve the metrics that the chart's
# HorizontalPodAutoscalers ask for. The labels come from its ServiceMonitor. With another
# metrics.prefix, change the names to match.
rules:
  custom:
    - seriesQuery: '{__name__=~"baton_(kv_cache_usage_perc|worker_num_seqs_running)",job="baton-worker"}'
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      metricsQuery: max by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
  external:
    - seriesQuery: '{__name__="baton_num_requests_waiting",job="baton-router"}'
      resources:
        overrides:
          namespace: {resource: namespace}
      metricsQuery: sum(avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
