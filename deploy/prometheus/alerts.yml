# Alerts for the compose file and the chart alike. They expect the jobs baton-router and
# baton-worker, and the chart narrows each selector of `release` to its own.
# The two latency limits suit chat on a GPU; set them to your own objectives.
groups:
  - name: baton-availability
    rules:
      - alert: BatonRoutersDown
        expr: |
          max by (release) (up{job="baton-router",release=~".*"}) == 0
          or absent(up{job="baton-router",release=~".*"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No router answers, so every request fails.
          description: Look at the routers' pods and logs. If they are well, Prometheus cannot reach them.

      - alert: BatonRouterHasNoWorkers
        # A router has no series at all before its first worker.
        expr: |
          up{job="baton-router",release=~".*"} == 1
          unless on (release, instance) baton_num_workers{release=~".*"} > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Router {{ $labels.instance }} has no worker.
          description: Workers may be waiting for GPUs or loading. If they are ready, the router's log says why it cannot use them.

      - alert: BatonRequestsFailing
        expr: |
          (
            sum by (release) (rate(baton_request_success_total{release=~".*",finished_reason="error"}[5m]))
            + sum by (release) (rate(baton_request_rejected_total{release=~".*",reason="unavailable"}[5m]))
          ) / (
            sum by (release) (rate(baton_request_success_total{release=~".*"}[5m]))
            + sum by (release) (rate(baton_request_rejected_total{release=~".*",reason="unavailable"}[5m]))
          ) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail."
          description: They ended in an error or found no worker. The routers log each with its id and status.

      - alert: BatonWorkerDown
        # A worker answers while it loads, so this is no slow start.
        expr: up{job="baton-worker",release=~".*"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Worker {{ $labels.instance }} does not answer.
          description: It may fail at every start. The end of its log names the cause.

      - alert: BatonWorkersUnused
        expr: |
          count by (release, model_name) (baton_worker_info{release=~".*"})
          - min by (release, model_name) (baton_num_workers{release=~".*"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A router is missing {{ $value }} of the workers that have loaded {{ $labels.model_name }}.
          description: Its log says why. Check DNS, the worker token, certificates, and that all workers have the same tokenizer and context length.

      - alert: BatonWorkersLost
        expr: sum by (release, model_name) (increase(baton_failovers_total{release=~".*"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Requests for {{ $labels.model_name }} lost their worker and went on elsewhere.
          description: A worker crashed, froze, or was killed before it had drained. Look for restarts and memory limits.

  - name: baton-capacity
    rules:
      - alert: BatonQueueFull
        expr: sum by (release, model_name) (rate(baton_request_rejected_total{release=~".*",reason="queue_full"}[2m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Requests for {{ $labels.model_name }} are turned away with 429.
          description: Add workers. If the pool scales by itself, it is at its maximum or has no GPUs to grow into.

      - alert: BatonSlowFirstToken
        expr: |
          histogram_quantile(0.95, sum by (release, model_name, le) (
            rate(baton_time_to_first_token_seconds_bucket{release=~".*"}[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in twenty for {{ $labels.model_name }} waits over 5 s for its first token.
          description: If the time is spent in the queue, add workers. If not, prompts have grown or the cache is missed.

      - alert: BatonSlowTokens
        expr: |
          histogram_quantile(0.95, sum by (release, model_name, le) (
            rate(baton_inter_token_latency_seconds_bucket{release=~".*"}[5m]))) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Streams of {{ $labels.model_name }} often pause for over 250 ms.
          description: Lower --max-num-batched-tokens, or give prompts a pool of their own.

      - alert: BatonKvCacheThrashing
        expr: sum by (release, model_name, instance) (rate(baton_num_preemptions_total{release=~".*"}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Worker {{ $labels.instance }} keeps preempting sequences.
          description: Its KV cache is too small for the load. Add workers, lower --max-num-seqs, or use --kv-cache-dtype fp8.

      - alert: BatonHandoffsFailing
        expr: |
          sum by (release, model_name) (rate(baton_handoffs_total{release=~".*",result=~"failed|refused"}[5m]))
          / sum by (release, model_name) (rate(baton_handoffs_total{release=~".*"}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of hand-offs fail, so KV is computed again."
          description: Workers must reach each other on any port, and have the same weights and KV type.
