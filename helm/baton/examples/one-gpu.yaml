# A cluster with one GPU in all. A new pod can start only when the old one has left, so during an
# upgrade open streams finish, and new requests wait for the model to load again.
model:
  name: Qwen/Qwen3-8B

router:
  replicas: 1
  options:
    outageTimeout: 600

worker:
  replicas: 1
  rollout: {maxSurge: 0, maxUnavailable: 1}
  resources:
    requests: {cpu: 4, memory: 24Gi}
