# For `promtool test rules`. In each test the release `bad` has the fault, and `good` comes close.
rule_files: [../../deploy/prometheus/alerts.yml]
evaluation_interval: 1m

tests:
  - interval: 1m
    input_series:
      - series: 'up{job="baton-router",release="bad",instance="a"}'
        values: 1 0+0x9
      - series: 'up{job="baton-router",release="good",instance="a"}'
        values: 0+0x9
      - series: 'up{job="baton-router",release="good",instance="b"}'
        values: 1+0x9
    alert_rule_test:
      - {alertname: BatonRoutersDown, eval_time: 2m}
      - alertname: BatonRoutersDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, release: bad}
            exp_annotations:
              summary: No router answers, so every request fails.
              description: Look at the routers' pods and logs. If they are well, Prometheus cannot reach them.

  - interval: 1m
    input_series:
      - series: 'up{job="baton-worker",release="bad",instance="a"}'
        values: 1+0x9
    alert_rule_test:
      - {alertname: BatonRoutersDown, eval_time: 1m}
      - alertname: BatonRoutersDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, job: baton-router}
            exp_annotations:
              summary: No router answers, so every request fails.
              description: Look at the routers' pods and logs. If they are well, Prometheus cannot reach them.

  - interval: 1m
    input_series:
      - series: 'up{job="baton-router",release="bad",instance="a"}'
        values: 1+0x9
      - series: 'up{job="baton-router",release="good",instance="a"}'
        values: 1+0x9
      - series: 'baton_num_workers{release="good",model_name="m",instance="a"}'
        values: 0 0 0 1+0x6
    alert_rule_test:
      - {alertname: BatonRouterHasNoWorkers, eval_time: 4m}
      - alertname: BatonRouterHasNoWorkers
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, release: bad, job: baton-router, instance: a}
            exp_annotations:
              summary: Router a has no worker.
              description: Workers may be waiting for GPUs or loading. If they are ready, the router's log says why it cannot use them.

  - interval: 1m
    input_series:
      - series: 'baton_request_success_total{release="bad",model_name="m",finished_reason="stop"}'
        values: 0+90x15
      - series: 'baton_request_success_total{release="bad",model_name="m",finished_reason="error"}'
        values: 0+4x15
      - series: 'baton_request_rejected_total{release="bad",model_name="m",reason="unavailable"}'
        values: 0+6x15
      - series: 'baton_request_success_total{release="good",model_name="m",finished_reason="abort"}'
        values: 0+200x15
      - series: 'baton_request_success_total{release="good",model_name="m",finished_reason="error"}'
        values: 0+1x15
      - series: 'baton_request_rejected_total{release="good",model_name="m",reason="unavailable"}'
        values: 0+0x15
      - series: 'baton_request_rejected_total{release="good",model_name="m",reason="invalid"}'
        values: 0+500x15
    alert_rule_test:
      - {alertname: BatonRequestsFailing, eval_time: 4m}
      - alertname: BatonRequestsFailing
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, release: bad}
            exp_annotations:
              summary: 10% of requests fail.
              description: They ended in an error or found no worker. The routers log each with its id and status.

  - interval: 1m
    input_series:
      - series: 'up{job="baton-worker",release="bad",instance="a"}'
        values: 0+0x15
      - series: 'up{job="baton-worker",release="good",instance="a"}'
        values: 0+0x8 1+0x6
    alert_rule_test:
      - {alertname: BatonWorkerDown, eval_time: 9m}
      - alertname: BatonWorkerDown
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, release: bad, job: baton-worker, instance: a}
            exp_annotations:
              summary: Worker a does not answer.
              description: It may fail at every start. The end of its log names the cause.

  - interval: 1m
    input_series:
      - series: 'baton_worker_info{release="bad",model_name="m",instance="a"}'
        values: 1+0x15
      - series: 'baton_worker_info{release="bad",model_name="m",instance="b"}'
        values: 1+0x15
      - series: 'baton_num_workers{release="bad",model_name="m",instance="c"}'
        values: 2+0x15
      - series: 'baton_num_workers{release="bad",model_name="m",instance="d"}'
        values: 1+0x15
      - series: 'baton_worker_info{release="good",model_name="m"}'
        values: 1+0x15
      - series: 'baton_num_workers{release="good",model_name="m"}'
        values: 1+0x15
    alert_rule_test:
      - {alertname: BatonWorkersUnused, eval_time: 9m}
      - alertname: BatonWorkersUnused
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, release: bad, model_name: m}
            exp_annotations:
              summary: A router is missing 1 of the workers that have loaded m.
              description: Its log says why. Check DNS, the worker token, certificates, and that all workers have the same tokenizer and context length.

  - interval: 1m
    input_series:
      - series: 'baton_failovers_total{release="bad",model_name="m"}'
        values: 0+0x4 3+0x9
      - series: 'baton_failovers_total{release="good",model_name="m"}'
        values: 7+0x4 0+0x9
    alert_rule_test:
      - {alertname: BatonWorkersLost, eval_time: 4m}
      - alertname: BatonWorkersLost
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, release: bad, model_name: m}
            exp_annotations:
              summary: Requests for m lost their worker and went on elsewhere.
              description: A worker crashed, froze, or was killed before it had drained. Look for restarts and memory limits.

  - interval: 1m
    input_series:
      - series: 'baton_request_rejected_total{release="bad",model_name="m",reason="queue_full"}'
        values: 0+5x15
      - series: 'baton_request_rejected_total{release="good",model_name="m",reason="queue_full"}'
        values: 0 90+0x14
    alert_rule_test:
      - {alertname: BatonQueueFull, eval_time: 4m}
      - alertname: BatonQueueFull
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, release: bad, model_name: m}
            exp_annotations:
              summary: Requests for m are turned away with 429.
              description: Add workers. If the pool scales by itself, it is at its maximum or has no GPUs to grow into.

  - interval: 1m
    input_series:
      - series: 'baton_time_to_first_token_seconds_bucket{release="bad",model_name="m",le="5"}'
        values: 0+90x20
      - series: 'baton_time_to_first_token_seconds_bucket{release="bad",model_name="m",le="7.5"}'
        values: 0+100x20
      - series: 'baton_time_to_first_token_seconds_bucket{release="bad",model_name="m",le="+Inf"}'
        values: 0+100x20
      - series: 'baton_time_to_first_token_seconds_bucket{release="good",model_name="m",le="5"}'
        values: 0+97x20
      - series: 'baton_time_to_first_token_seconds_bucket{release="good",model_name="m",le="7.5"}'
        values: 0+100x20
      - series: 'baton_time_to_first_token_seconds_bucket{release="good",model_name="m",le="+Inf"}'
        values: 0+100x20
    alert_rule_test:
      - {alertname: BatonSlowFirstToken, eval_time: 9m}
      - alertname: BatonSlowFirstToken
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: warning, release: bad, model_name: m}
            exp_annotations:
              summary: One request in twenty for m waits over 5 s for its first token.
              description: If the time is spent in the queue, add workers. If not, prompts have grown or the cache is missed.

  - interval: 1m
    input_series:
      - series: 'baton_inter_token_latency_seconds_bucket{release="bad",model_name="m",le="0.25"}'
        values: 0+90x20
      - series: 'baton_inter_token_latency_seconds_bucket{release="bad",model_name="m",le="0.5"}'
        values: 0+100x20
      - series: 'baton_inter_token_latency_seconds_bucket{release="bad",model_name="m",le="+Inf"}'
        values: 0+100x20
      - series: 'baton_inter_token_latency_seconds_bucket{release="good",model_name="m",le="0.25"}'
        values: 0+97x20
      - series: 'baton_inter_token_latency_seconds_bucket{release="good",model_name="m",le="0.5"}'
        values: 0+100x20
      - series: 'baton_inter_token_latency_seconds_bucket{release="good",model_name="m",le="+Inf"}'
        values: 0+100x20
    alert_rule_test:
      - {alertname: BatonSlowTokens, eval_time: 9m}
      - alertname: BatonSlowTokens
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: warning, release: bad, model_name: m}
            exp_annotations:
              summary: Streams of m often pause for over 250 ms.
              description: Lower --max-num-batched-tokens, or give prompts a pool of their own.

  - interval: 1m
    input_series:
      - series: 'baton_num_preemptions_total{release="bad",model_name="m",instance="a"}'
        values: 0+12x20
      - series: 'baton_num_preemptions_total{release="good",model_name="m",instance="a"}'
        values: 0+4x20
    alert_rule_test:
      - {alertname: BatonKvCacheThrashing, eval_time: 9m}
      - alertname: BatonKvCacheThrashing
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: warning, release: bad, model_name: m, instance: a}
            exp_annotations:
              summary: Worker a keeps preempting sequences.
              description: Its KV cache is too small for the load. Add workers, lower --max-num-seqs, or use --kv-cache-dtype fp8.

  - interval: 1m
    input_series:
      - series: 'baton_handoffs_total{release="bad",model_name="m",result="moved"}'
        values: 0+80x20
      - series: 'baton_handoffs_total{release="bad",model_name="m",result="failed"}'
        values: 0+10x20
      - series: 'baton_handoffs_total{release="bad",model_name="m",result="refused"}'
        values: 0+10x20
      - series: 'baton_handoffs_total{release="good",model_name="m",result="abandoned"}'
        values: 0+95x20
      - series: 'baton_handoffs_total{release="good",model_name="m",result="failed"}'
        values: 0+5x20
    alert_rule_test:
      - {alertname: BatonHandoffsFailing, eval_time: 9m}
      - alertname: BatonHandoffsFailing
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: warning, release: bad, model_name: m}
            exp_annotations:
              summary: 20% of hand-offs fail, so KV is computed again.
              description: Workers must reach each other on any port, and have the same weights and KV type.
