{{- with .Values.networkPolicy }}
{{- if .enabled }}
{{- $routers := include "baton.selector" (dict "root" $ "component" "router") }}
{{- $workers := include "baton.selector" (dict "root" $ "component" "worker") -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "baton.metadata" (dict "root" $ "component" "router" "suffix" "router") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- $routers | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}, {port: 50051}]
      {{- with .clients }}
      from:
        {{- toYaml . | nindent 8 }}
        - podSelector:
            matchLabels: {{- include "baton.selector" (dict "root" $ "component" "test") | nindent 14 }}
      {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "baton.metadata" (dict "root" $ "component" "worker" "suffix" "workers") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- $workers | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 50051}]
      from:
        - podSelector:
            matchLabels: {{- $routers | nindent 14 }}
    # UCX and NCCL choose their own ports.
    - from:
        - podSelector:
            matchLabels: {{- $workers | nindent 14 }}
    {{- with .monitoring }}
    - ports: [{port: 8000}]
      from: {{- toYaml . | nindent 8 }}
    {{- end }}
{{- end }}
{{- end }}
