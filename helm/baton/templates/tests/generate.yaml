{{- $tls := .Values.tls.api }}
{{- $secrets := dict "api-keys" .Values.auth.apiKeys }}
{{- if $tls.requireClientCertificate }}
{{- $_ := set $secrets "api-tls" $tls }}
{{- else if $tls.privateCa }}
{{- $_ := set $secrets "api-tls" (dict "secretName" $tls.secretName "key" "ca.crt") }}
{{- end }}
{{- $hook := dict "helm.sh/hook" "test" "helm.sh/hook-delete-policy" "before-hook-creation" -}}
# `helm test` streams a few requests through the Service, and fails if any does.
apiVersion: v1
kind: Pod
metadata: {{- include "baton.metadata" (dict "root" . "component" "test" "suffix" "test" "annotations" $hook) | nindent 2 }}
spec:
  {{- include "baton.podBasics" . | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: test
      {{- include "baton.image" (dict "root" . "cuda" false) | nindent 6 }}
      args:
        - bench
        - --target={{ include "baton.fullname" . }}.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}:{{ int .Values.service.grpcPort }}
        - --num-prompts=4
        - --input-len=32
        - --output-len=16
        {{- if .Values.auth.apiKeys.secretName }}
        - --api-key-file=/etc/baton/api-keys/{{ .Values.auth.apiKeys.key }}
        {{- end }}
        {{- if $tls.secretName }}
        - {{ ternary "--ssl-ca-certs=/etc/baton/api-tls/ca.crt" "--tls" $tls.privateCa }}
        - --ssl-server-name={{ include "baton.apiServerName" . }}
        {{- end }}
        {{- if $tls.requireClientCertificate }}
        - --ssl-certfile=/etc/baton/api-tls/tls.crt
        - --ssl-keyfile=/etc/baton/api-tls/tls.key
        {{- end }}
      resources:
        requests: {cpu: 100m, memory: 128Mi}
        limits: {cpu: 1, memory: 256Mi}
      securityContext: {{- toYaml .Values.securityContext | nindent 8 }}
      volumeMounts: {{- include "baton.secretMounts" $secrets | trim | nindent 8 }}
  volumes: {{- include "baton.secretVolumes" $secrets | trim | nindent 4 }}
