{{- $metrics := .Values.metrics }}
{{- $release := include "baton.metricsRelease" . }}
{{- $part := dict "root" . "component" "monitoring" }}

{{- if $metrics.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- include "baton.metadata" (merge (pick $metrics.serviceMonitor "labels") $part) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "baton.releaseSelector" . | nindent 6 }}
  endpoints:
    {{- /* The router's Service has a port "http", and each pool's a port "metrics". */}}
    {{- range $component, $port := dict "router" "http" "worker" "metrics" }}
    - port: {{ $port }}
      interval: {{ $metrics.serviceMonitor.interval }}
      {{- with $.Values.tls.api }}
      {{- if and .secretName (eq $component "router") }}
      scheme: https
      tlsConfig:
        serverName: {{ include "baton.apiServerName" $ | quote }}
        {{- if .privateCa }}
        ca:
          secret: {name: {{ quote .secretName }}, key: ca.crt}
        {{- end }}
      {{- end }}
      {{- end }}
      relabelings:
        - {targetLabel: job, replacement: baton-{{ $component }}}
        - {targetLabel: release, replacement: {{ quote $release }}}
        - {targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_name]}
        - {targetLabel: pool, sourceLabels: [__meta_kubernetes_pod_label_baton_pool]}
    {{- end }}
{{- end }}

{{- if $metrics.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "baton.metadata" (merge (pick $metrics.prometheusRule "labels") $part) | nindent 2 }}
{{- /* Each release's rules watch only its own series. */}}
{{- $rules := .Files.Get "files/alerts.yml" | replace "baton_" $metrics.prefix | replace `release=~".*"` (printf "release=%q" $release) }}
spec: {{- fromYaml $rules | toYaml | nindent 2 }}
{{- end }}

{{- if $metrics.dashboards.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "baton.metadata" (merge (pick $metrics.dashboards "labels" "annotations") (dict "suffix" "dashboards") $part) | nindent 2 }}
data:
  {{- range $path, $_ := .Files.Glob "files/dashboards/*.json" }}
  baton-{{ base $path }}: {{ $.Files.Get $path | replace "baton_" $metrics.prefix | fromJson | toRawJson | quote }}
  {{- end }}
{{- end }}
