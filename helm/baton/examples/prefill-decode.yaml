# Prompts and decoding on separate pools, so that a long prompt slows no other stream. Prefill scales
# on the queue, and decode on KV use. The autoscalers need the Prometheus adapter.
model:
  name: Qwen/Qwen3-8B
  options:
    maxModelLen: 32768

worker:
  resources:
    requests: {cpu: 4, memory: 24Gi}

pools:
  prefill:
    role: prefill
    options: {maxNumBatchedTokens: 16384}
    autoscaling: {enabled: true, minReplicas: 1, maxReplicas: 4, targetKvCacheUsage: 0}
  decode:
    role: decode
    autoscaling: {enabled: true, minReplicas: 2, maxReplicas: 8, targetQueueDepth: 0}
