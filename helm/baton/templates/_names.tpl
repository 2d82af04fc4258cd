{{/* Leaves room for a dash and a pool's name within 63 characters. */}}
{{- define "baton.fullname" -}}
{{- $name := default .Chart.Name .Values.nameOverride -}}
{{- $joined := ternary .Release.Name (printf "%s-%s" .Release.Name $name) (contains $name .Release.Name) -}}
{{- default $joined .Values.fullnameOverride | replace "." "-" | trunc 42 | trimSuffix "-" -}}
{{- end }}

{{/* What selects every pod of the release. */}}
{{- define "baton.releaseSelector" -}}
app.kubernetes.io/name: {{ default .Chart.Name .Values.nameOverride | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes root, component and, for one pool's workers, pool. */}}
{{- define "baton.selector" -}}
{{ include "baton.releaseSelector" .root }}
app.kubernetes.io/component: {{ .component }}
{{- with .pool }}
baton/pool: {{ . | quote }}
{{- end }}
{{- end }}

{{/* An object's metadata. Takes what baton.selector does, and suffix, labels and annotations. */}}
{{- define "baton.metadata" -}}
{{- $own := include "baton.selector" . | fromYaml -}}
{{- $_ := set $own "app.kubernetes.io/version" .root.Chart.AppVersion -}}
{{- $_ := set $own "app.kubernetes.io/managed-by" .root.Release.Service -}}
{{- $_ := set $own "helm.sh/chart" (printf "%s-%s" .root.Chart.Name .root.Chart.Version | replace "+" "_") -}}
name: {{ list (include "baton.fullname" .root) (default .pool .suffix) | compact | join "-" | quote }}
namespace: {{ .root.Release.Namespace | quote }}
labels: {{- merge $own (default dict .labels) | toYaml | nindent 2 }}
{{- with .annotations }}
annotations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* The label `release` of every series, which alerts, dashboards and KEDA select by. */}}
{{- define "baton.metricsRelease" -}}
{{ .Release.Namespace }}/{{ .Release.Name }}
{{- end }}

{{- define "baton.apiServerName" -}}
{{ default (printf "%s.%s.svc" (include "baton.fullname" .) .Release.Namespace) .Values.tls.api.serverName }}
{{- end }}

{{- define "baton.servedName" -}}
{{ default .Values.model.name .Values.model.servedName }}
{{- end }}

{{/* Every pool by name, each with the defaults filled in. As JSON. */}}
{{- define "baton.pools" -}}
{{- $pools := dict -}}
{{- range $name, $pool := default (dict "worker" dict) .Values.pools -}}
{{- $_ := set $pools $name (mergeOverwrite (deepCopy $.Values.worker) (deepCopy $pool)) -}}
{{- end -}}
{{- toJson $pools -}}
{{- end }}
