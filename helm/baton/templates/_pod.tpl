{{/* One argument. Kubernetes would expand $(NAME) in it, and reads $$ as $. */}}
{{- define "baton.argument" -}}
- {{ replace "$" "$$" . | toJson }}
{{- end }}

{{/* Flags from a map of options: {maxNumSeqs: 8} is --max-num-seqs=8. */}}
{{- define "baton.flags" -}}
{{- range $name, $value := . }}
{{- /* toJson, since a template prints a large number with an exponent. */}}
{{- $text := ternary $value (toJson $value) (kindIs "string" $value) }}
{{ include "baton.argument" (printf "--%s=%s" (kebabcase $name) $text) }}
{{- end }}
{{- end }}

{{/* The flags of every server. Takes root and settings, a router's or a pool's. */}}
{{- define "baton.serverFlags" -}}
{{- $values := .root.Values -}}
- {{ printf "--host=%s" $values.listenAddress | quote }}
- --port=8000
- --grpc-port=50051
- --drain-timeout={{ int .settings.drainTimeout }}
- {{ printf "--metrics-prefix=%s" $values.metrics.prefix | quote }}
- --log-format={{ $values.logging.format }}
- --log-level={{ $values.logging.level }}
{{- if $values.auth.workerTokens.secretName }}
- --worker-token-file=/etc/baton/worker-tokens/{{ $values.auth.workerTokens.key }}
{{- end }}
{{- include "baton.flags" .settings.options }}
{{- end }}

{{- define "baton.ports" -}}
ports:
  - {name: http, containerPort: 8000}
  - {name: grpc, containerPort: 50051}
{{- end }}

{{/* Takes root and cuda, a boolean. */}}
{{- define "baton.image" -}}
{{- $image := .root.Values.image -}}
{{- $tag := default .root.Chart.AppVersion $image.tag -}}
image: {{ printf "%s:%s" $image.repository (ternary (default (printf "%s-cuda" $tag) $image.cudaTag) $tag .cuda) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
command: [baton]
{{- end }}

{{/*
Both take a map from a folder's name under /etc/baton to a part of the values that has a secretName.
One that also has a key shows only that, so workers do not see API keys that share their Secret.
No subPath is used, since the kubelet would not update the files.
*/}}
{{- define "baton.secretMounts" -}}
{{- range $name, $source := . }}
{{- if $source.secretName }}
- {name: {{ $name }}, mountPath: /etc/baton/{{ $name }}, readOnly: true}
{{- end }}
{{- end }}
{{- end }}

{{- define "baton.secretVolumes" -}}
{{- range $name, $source := . }}
{{- if $source.secretName }}
- name: {{ $name }}
  secret:
    secretName: {{ $source.secretName | quote }}
    {{- with $source.key }}
    items: [{key: {{ quote . }}, path: {{ quote . }}}]
    {{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* What every pod's spec has. */}}
{{- define "baton.podBasics" -}}
# A Service named "baton" would set BATON_PORT to a URL, and Baton reads that as --port.
enableServiceLinks: false
automountServiceAccountToken: false
{{- with .Values.serviceAccountName }}
serviceAccountName: {{ quote . }}
{{- end }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
securityContext: {{- toYaml .Values.podSecurityContext | nindent 2 }}
{{- end }}

{{/* The next three take what baton.selector does, and settings. */}}
{{- define "baton.podMetadata" -}}
labels: {{- merge (include "baton.selector" . | fromYaml) .settings.podLabels | toYaml | nindent 2 }}
{{- with .settings.podAnnotations }}
annotations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "baton.scheduling" -}}
{{- $spread := dict "maxSkew" 1 "topologyKey" "kubernetes.io/hostname" "whenUnsatisfiable" "ScheduleAnyway" -}}
{{- $_ := set $spread "labelSelector" (dict "matchLabels" (include "baton.selector" . | fromYaml)) -}}
topologySpreadConstraints: {{- default (list $spread) .settings.topologySpreadConstraints | toYaml | nindent 2 }}
{{- range $field := list "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" }}
{{- with get $.settings $field }}
{{ dict $field . | toYaml }}
{{- end }}
{{- end }}
{{- end }}

{{- define "baton.disruptionBudget" -}}
{{- if .settings.disruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "baton.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ toJson .settings.disruptionBudget.maxUnavailable }}
  # A pod that is still loading, or never will, serves nobody and must not hold up a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "baton.selector" . | nindent 6 }}
{{- end }}
{{- end }}
