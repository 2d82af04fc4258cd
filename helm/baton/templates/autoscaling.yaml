{{- $fullname := include "baton.fullname" . }}
{{- $prefix := .Values.metrics.prefix }}

{{- with .Values.router.autoscaling }}
{{- if .enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "baton.metadata" (dict "root" $ "component" "router" "suffix" "router") | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $fullname }}-router}
  minReplicas: {{ int .minReplicas }}
  maxReplicas: {{ int .maxReplicas }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ int .targetCpuUtilization }}}
{{- end }}
{{- end }}

{{- range $name, $pool := include "baton.pools" . | fromJson }}
{{- $scaling := $pool.autoscaling }}
{{- if $scaling.enabled }}
{{- $metadata := include "baton.metadata" (dict "root" $ "component" "worker" "pool" $name) }}
{{- $target := printf "{apiVersion: apps/v1, kind: Deployment, name: %s-%s}" $fullname $name }}
{{- /* A worker's own queue is capped near empty, so the depth is the routers'. */}}
{{- $queue := print $prefix "num_requests_waiting" }}
{{- $perPod := dict (print $prefix "kv_cache_usage_perc") $scaling.targetKvCacheUsage (print $prefix "worker_num_seqs_running") $scaling.targetRunningSequences }}
---
{{- if eq $.Values.autoscaler.kind "hpa" }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- $metadata | nindent 2 }}
spec:
  scaleTargetRef: {{ $target }}
  minReplicas: {{ int $scaling.minReplicas }}
  maxReplicas: {{ int $scaling.maxReplicas }}
  behavior: {{- toYaml $scaling.behavior | nindent 4 }}
  metrics:
    {{- with $scaling.targetQueueDepth }}
    - type: External
      external:
        metric:
          name: {{ quote $queue }}
          selector:
            matchLabels: {service: {{ quote $fullname }}}
        target: {type: AverageValue, averageValue: {{ toJson . | quote }}}
    {{- end }}
    {{- range $metric, $value := $perPod }}
    {{- if $value }}
    - type: Pods
      pods:
        metric: {name: {{ quote $metric }}}
        target: {type: AverageValue, averageValue: {{ toJson $value | quote }}}
    {{- end }}
    {{- end }}
{{- else }}
{{- $release := include "baton.metricsRelease" $ }}
{{- $queries := dict (printf "%s{release=%q}" $queue $release) $scaling.targetQueueDepth }}
{{- range $metric, $value := $perPod }}
{{- $_ := set $queries (printf "%s{release=%q,pool=%q}" $metric $release $name) $value }}
{{- end }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {{- $metadata | nindent 2 }}
spec:
  scaleTargetRef: {{ $target }}
  minReplicaCount: {{ int $scaling.minReplicas }}
  maxReplicaCount: {{ int $scaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior: {{- toYaml $scaling.behavior | nindent 8 }}
  triggers:
    {{- range $series, $value := $queries }}
    {{- if $value }}
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ quote $.Values.autoscaler.prometheusUrl }}
        query: {{ printf "sum(avg_over_time(%s[1m]))" $series | quote }}
        threshold: {{ toJson $value | quote }}
        # No data must not read as no load.
        ignoreNullValues: "false"
    {{- end }}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
