# Add to another example: keys, TLS, monitoring, KEDA and a Gateway route. It needs the three Secrets
# named here, the Prometheus operator, KEDA and the Gateway API.
auth:
  apiKeys: {secretName: baton-keys}
  adminKeys: {secretName: baton-keys}
  workerTokens: {secretName: baton-keys}

tls:
  api: {secretName: baton-api-tls}
  workers: {secretName: baton-worker-tls}

router:
  autoscaling: {enabled: true}

worker:
  autoscaling: {enabled: true, minReplicas: 2}

autoscaler:
  kind: keda
  prometheusUrl: http://prometheus-operated.monitoring:9090

metrics:
  serviceMonitor: {enabled: true}
  prometheusRule: {enabled: true}
  dashboards: {enabled: true}

# With tls.api set, the gateway also needs a BackendTLSPolicy for the router's Service.
gateway:
  enabled: true
  parentRefs: [{name: public, namespace: gateway}]
  hostnames: [llm.example.com]
  grpcHostnames: [llm-grpc.example.com]

networkPolicy:
  clients:
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: gateway}}
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}
  monitoring:
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}
