# The fields and types of other projects' resources, as far as the chart uses them. The API server
# refuses any other. `strings` is a map of them.
shapes:
  parents: &parents [{name: string, namespace: string, sectionName: string}]
  backends: &backends [{name: string, port: integer}]
  scaling: &scaling
    stabilizationWindowSeconds: integer
    policies: [{type: string, value: integer, periodSeconds: integer}]

resources:
  - apiVersion: monitoring.coreos.com/v1
    kind: ServiceMonitor
    spec:
      selector: {matchLabels: strings}
      endpoints:
        - port: string
          interval: string
          scheme: string
          tlsConfig: {serverName: string, ca: {secret: {name: string, key: string}}}
          relabelings: [{targetLabel: string, replacement: string, sourceLabels: [string]}]

  - apiVersion: monitoring.coreos.com/v1
    kind: PrometheusRule
    spec:
      groups:
        - name: string
          rules: [{alert: string, expr: string, for: string, labels: strings, annotations: strings}]

  - apiVersion: gateway.networking.k8s.io/v1
    kind: HTTPRoute
    spec:
      parentRefs: *parents
      hostnames: [string]
      rules:
        - matches: [{path: {type: string, value: string}}]
          timeouts: {request: string}
          backendRefs: *backends

  - apiVersion: gateway.networking.k8s.io/v1
    kind: GRPCRoute
    spec:
      parentRefs: *parents
      hostnames: [string]
      rules:
        - matches: [{method: {service: string}}]
          backendRefs: *backends

  - apiVersion: keda.sh/v1alpha1
    kind: ScaledObject
    spec:
      scaleTargetRef: {apiVersion: string, kind: string, name: string}
      minReplicaCount: integer
      maxReplicaCount: integer
      advanced:
        horizontalPodAutoscalerConfig:
          behavior: {scaleUp: *scaling, scaleDown: *scaling}
      triggers: [{type: string, metricType: string, metadata: strings}]
