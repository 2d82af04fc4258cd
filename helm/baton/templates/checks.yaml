{{- /* Rules that span several values, which values.schema.json cannot word well. Renders nothing. */}}
{{- $values := .Values }}

{{- with $values.model }}
{{- if and .volume (not .servedName) }}
{{- fail "model.servedName is required with model.volume" }}
{{- end }}
{{- if and .path (not .volume) }}
{{- fail "model.path is a path within model.volume, which is not set" }}
{{- end }}
{{- if and .volume (or .revision .cache .hubToken.secretName) }}
{{- fail "model.revision, model.cache and model.hubToken are for a download, so they cannot go with model.volume" }}
{{- end }}
{{- if not (or .volume .name) }}
{{- fail "model.name or model.volume is required" }}
{{- end }}
{{- end }}

{{- with $values.router.autoscaling }}
{{- if and .enabled (gt (int .minReplicas) (int .maxReplicas)) }}
{{- fail "router.autoscaling.minReplicas is more than maxReplicas" }}
{{- end }}
{{- end }}

{{- range $name, $pool := include "baton.pools" . | fromJson }}
{{- $path := ternary "worker" (printf "pools.%s" $name) (empty $values.pools) }}
{{- if has $name (list "router" "test") }}
{{- fail (printf "%s: the chart uses that name itself" $path) }}
{{- end }}
{{- $zero := list "0" "0%" }}
{{- if and (has (toString $pool.rollout.maxSurge) $zero) (has (toString $pool.rollout.maxUnavailable) $zero) }}
{{- fail (printf "%s.rollout: maxSurge and maxUnavailable cannot both be 0" $path) }}
{{- end }}
{{- range $pool.resources }}
{{- if hasKey . $pool.gpuResource }}
{{- fail (printf "%s.resources must not name %s: tensorParallelSize sets it" $path $pool.gpuResource) }}
{{- end }}
{{- end }}
{{- with $pool.autoscaling }}
{{- if .enabled }}
{{- if gt (int .minReplicas) (int .maxReplicas) }}
{{- fail (printf "%s.autoscaling.minReplicas is more than maxReplicas" $path) }}
{{- end }}
{{- if not (or .targetQueueDepth .targetKvCacheUsage .targetRunningSequences) }}
{{- fail (printf "%s.autoscaling has every target turned off" $path) }}
{{- end }}
{{- if and (eq $values.autoscaler.kind "keda") (not $values.autoscaler.prometheusUrl) }}
{{- fail "autoscaler.prometheusUrl is required with autoscaler.kind keda" }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- with $values.tls.api }}
{{- if and .requireClientCertificate (not (and .secretName .privateCa)) }}
{{- fail "tls.api.requireClientCertificate needs tls.api.secretName and tls.api.privateCa" }}
{{- end }}
{{- end }}

{{- if and $values.ingress.enabled (not $values.ingress.host) }}
{{- fail "ingress.host is required with ingress.enabled" }}
{{- end }}
{{- if and $values.gateway.enabled (not $values.gateway.parentRefs) }}
{{- fail "gateway.parentRefs is required with gateway.enabled" }}
{{- end }}
