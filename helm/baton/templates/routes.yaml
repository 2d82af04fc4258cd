{{- $service := include "baton.fullname" . }}
{{- $paths := list "/v1" "/tokenize" "/detokenize" }}
{{- $part := dict "root" . "component" "router" }}

{{- with .Values.ingress }}
{{- if .enabled }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {{- include "baton.metadata" (merge (pick . "annotations") $part) | nindent 2 }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecretName }}
  tls:
    - hosts: [{{ quote .host }}]
      secretName: {{ quote .tlsSecretName }}
  {{- end }}
  rules:
    - host: {{ quote .host }}
      http:
        paths:
          {{- range $paths }}
          - path: {{ . }}
            pathType: Prefix
            backend:
              service: {name: {{ quote $service }}, port: {name: http}}
          {{- end }}
{{- end }}
{{- end }}

{{- with .Values.gateway }}
{{- if .enabled }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {{- include "baton.metadata" $part | nindent 2 }}
spec:
  parentRefs: {{- toYaml .parentRefs | nindent 4 }}
  {{- with .hostnames }}
  hostnames: {{- toYaml . | nindent 4 }}
  {{- end }}
  rules:
    - matches:
        {{- range $paths }}
        - path: {type: PathPrefix, value: {{ . }}}
        {{- end }}
      # None. Some gateways would otherwise cut an answer after 15 s.
      timeouts: {request: 0s}
      backendRefs:
        - {name: {{ quote $service }}, port: {{ int $.Values.service.httpPort }}}
{{- if .grpcHostnames }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: GRPCRoute
metadata: {{- include "baton.metadata" $part | nindent 2 }}
spec:
  parentRefs: {{- toYaml .parentRefs | nindent 4 }}
  hostnames: {{- toYaml .grpcHostnames | nindent 4 }}
  rules:
    - matches:
        - method: {service: baton.v1.Inference}
      backendRefs:
        - {name: {{ quote $service }}, port: {{ int $.Values.service.grpcPort }}}
{{- end }}
{{- end }}
{{- end }}
