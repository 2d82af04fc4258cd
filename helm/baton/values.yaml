# One release serves one model. docs/deploy.md explains the choices, and examples/ has complete
# setups. Every time is in seconds.

nameOverride: ""
fullnameOverride: ""

image:
  # Build the two images from deploy/, push them, and name their repository here.
  repository: baton
  # For routers and CPU workers. By default the chart's appVersion.
  tag: ""
  # For GPU workers. By default `tag` followed by "-cuda".
  cudaTag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

model:
  # A Hugging Face name. Not used if `volume` is set.
  name: HuggingFaceTB/SmolLM2-360M-Instruct
  # A branch, tag or commit. Pin a commit, or pods that start on different days may differ.
  revision: ""
  # The token for a gated or private model.
  hubToken: {secretName: "", key: token}
  # A volume source for downloads, such as {persistentVolumeClaim: {claimName: hub-cache}}. By
  # default each pod downloads into an emptyDir.
  cache: {}
  # A volume source that already holds the model. It is mounted read-only.
  volume: {}
  # The model's folder or .gguf file within `volume`.
  path: ""
  # The model's name in the API: by default `name`. Required with `volume`.
  servedName: ""
  # Flags of `baton worker` that all pools must share, in camel case: maxModelLen, chatTemplate,
  # dtype, quantization, kvCacheDtype, loadFormat and deterministic.
  options: {}

router:
  replicas: 2
  # Flags of `baton router`, in camel case: routing, failover, workerTimeout, outageTimeout,
  # maxQueuedRequests, maxStreamBufferBytes, tokenizerThreads and escapeSpecialTokens.
  options: {}
  # How long a terminating router still takes requests, while proxies learn that it is leaving.
  preStopDelay: 10
  # How long it then has to finish them. Streams cannot change routers, so cover the longest one.
  drainTimeout: 600
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 8
    # Percent of the CPU request.
    targetCpuUtilization: 60
  disruptionBudget: {enabled: true, maxUnavailable: 1}
  resources:
    requests: {cpu: 500m, memory: 512Mi}
  extraArgs: []
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []
  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  # By default the pods prefer different nodes.
  topologySpreadConstraints: []
  priorityClassName: ""

# The defaults of every pool.
worker:
  # both, prefill or decode.
  role: both
  replicas: 2
  # cuda or cpu.
  device: cuda
  # A pod's ranks. With `device: cuda` it is given this many of `gpuResource`.
  tensorParallelSize: 1
  gpuResource: nvidia.com/gpu
  # Flags of `baton worker`, in camel case: maxNumSeqs, maxNumBatchedTokens, gpuMemoryUtilization,
  # kvCacheTokens, swapSpace, threads, enablePrefixCaching, enforceEager, stepTimeout, rankTimeout,
  # handoffBufferMb and handoffTimeout.
  options: {}
  # The limit of /dev/shm, through which ranks talk. What is used counts as the pod's memory.
  sharedMemory: 4Gi
  # How long a pod may take to download and load the model.
  startupTimeout: 1800
  # How long a terminating pod has to hand its sequences on, or finish those that have nowhere to
  # go. It leaves as soon as it is empty.
  drainTimeout: 300
  rollout:
    # A surge needs the GPUs for one more pod. With none to spare, use 0 and 1.
    maxSurge: 1
    maxUnavailable: 0
    # An old pod must stay until routers have found the new one: the cluster's DNS TTL, commonly
    # 30, plus the 5 between a router's lookups.
    minReadySeconds: 40
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 8
    # Each target is a mean per pod of this pool, and 0 turns it off.
    # Requests that wait for their first token, over all routers. Turn it off for a decode pool.
    targetQueueDepth: 4
    # The share of KV blocks in use.
    targetKvCacheUsage: 0.7
    # Sequences in the batch. Unlike the queue, this shows load that is being met.
    targetRunningSequences: 0
    # A pod takes minutes to start and has a warm cache, so pods go slowly and one at a time.
    behavior:
      scaleUp:
        stabilizationWindowSeconds: 30
        policies: [{type: Pods, value: 2, periodSeconds: 120}]
      scaleDown:
        stabilizationWindowSeconds: 600
        policies: [{type: Pods, value: 1, periodSeconds: 300}]
  disruptionBudget: {enabled: true, maxUnavailable: 1}
  # Adds the resource and IPC_LOCK, a capability that only the privileged Pod Security level allows.
  rdma:
    enabled: false
    resource: rdma/hca
    count: 1
  resources:
    requests: {cpu: 2, memory: 8Gi}
  extraArgs: []
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []
  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""
  runtimeClassName: ""

# Pools by name, each with what differs from `worker`. With none there is one, named "worker".
#   prefill: {role: prefill, replicas: 1}
#   decode: {role: decode, replicas: 3}
pools: {}

# Keys come from Secrets that you make, one key per line. Changes apply without a restart.
auth:
  apiKeys: {secretName: "", key: api-keys}
  # For `baton status` and `baton drain`, which are refused if there are API keys and not this.
  adminKeys: {secretName: "", key: admin-keys}
  # What routers show to workers.
  workerTokens: {secretName: "", key: worker-tokens}

# Certificates come from Secrets with tls.crt, tls.key and ca.crt, as cert-manager makes them.
tls:
  # The router's HTTP and gRPC ports.
  api:
    secretName: ""
    # A name in the certificate, for `helm test` and Prometheus. By default SERVICE.NAMESPACE.svc.
    serverName: ""
    # Set it to false if a public authority signed the certificate, and there is no ca.crt.
    privateCa: true
    # Clients need a certificate from ca.crt. Probes and metrics do not.
    requireClientCertificate: false
  # Mutual TLS between routers and workers, which share one certificate.
  workers:
    secretName: ""
    # A name in the certificate.
    serverName: baton-worker

service:
  type: ClusterIP
  httpPort: 8000
  grpcPort: 50051
  annotations: {}

# Both publish the API only: not metrics, and not the admin service.
ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecretName: ""
  # Turn the controller's response buffering off, and raise its timeouts.
  annotations: {}
gateway:
  enabled: false
  parentRefs: []
  # For the HTTPRoute.
  hostnames: []
  # With any, there is also a GRPCRoute. It cannot share a name with the HTTPRoute.
  grpcHostnames: []

networkPolicy:
  enabled: true
  # The peers that may reach the routers. With none, anyone may. A router's metrics share a port
  # with its API, so list Prometheus too.
  clients: []
  # The peers that may read the workers' metrics.
  monitoring:
    - namespaceSelector: {}

# What scales the pools that have `autoscaling.enabled`.
autoscaler:
  # hpa, which needs deploy/prometheus/adapter-values.yaml in the Prometheus adapter, or keda.
  kind: hpa
  # For keda, such as http://prometheus-operated.monitoring:9090.
  prometheusUrl: ""

metrics:
  # The alerts, dashboards and autoscalers follow it.
  prefix: baton_
  serviceMonitor:
    enabled: false
    interval: 15s
    labels: {}
  prometheusRule:
    enabled: false
    labels: {}
  # A ConfigMap for Grafana's sidecar. One release's is enough for all.
  dashboards:
    enabled: false
    labels: {grafana_dashboard: "1"}
    annotations: {}

logging:
  # json or text.
  format: json
  level: info
  # One line for each request, with its id and timings and none of its text.
  requests: true

# Use "::" on an IPv6 cluster.
listenAddress: 0.0.0.0
clusterDomain: cluster.local
# Baton does not call the Kubernetes API, so no token is mounted.
serviceAccountName: ""

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  # Otherwise every start walks the whole model cache.
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
