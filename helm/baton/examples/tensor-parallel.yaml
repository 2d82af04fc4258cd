# A large model from a volume, on two pods of four GPUs each. An upgrade needs no spare GPUs: one
# pod takes over the other's streams while that is replaced.
model:
  volume:
    persistentVolumeClaim: {claimName: models, readOnly: true}
  path: Llama-3.3-70B-Instruct
  servedName: llama-3.3-70b
  options:
    maxModelLen: 32768

worker:
  replicas: 2
  tensorParallelSize: 4
  sharedMemory: 16Gi
  rollout: {maxSurge: 0, maxUnavailable: 1}
  resources:
    requests: {cpu: 16, memory: 96Gi}
