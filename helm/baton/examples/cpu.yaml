# No GPU: two workers with a small model. Baton sizes its threads and KV cache from the limits.
model:
  name: HuggingFaceTB/SmolLM2-360M-Instruct

worker:
  device: cpu
  replicas: 2
  resources:
    requests: {cpu: 4, memory: 4Gi}
    limits: {cpu: 4, memory: 4Gi}
