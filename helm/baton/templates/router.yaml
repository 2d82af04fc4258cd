{{- $values := .Values }}
{{- $router := $values.router }}
{{- $part := dict "root" . "component" "router" "suffix" "router" "settings" $router }}
{{- $secrets := dict "api-keys" $values.auth.apiKeys "admin-keys" $values.auth.adminKeys "worker-tokens" $values.auth.workerTokens "api-tls" $values.tls.api "worker-tls" $values.tls.workers }}
{{- $scheme := ternary "HTTP" "HTTPS" (empty $values.tls.api.secretName) -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "baton.metadata" $part | nindent 2 }}
spec:
  {{- if not $router.autoscaling.enabled }}
  replicas: {{ int $router.replicas }}
  {{- end }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 25%, maxUnavailable: 0}
  # On a first install, no router is ready until a worker is.
  progressDeadlineSeconds: {{ add $values.worker.startupTimeout 600 }}
  selector:
    matchLabels: {{- include "baton.selector" $part | nindent 6 }}
  template:
    metadata: {{- include "baton.podMetadata" $part | nindent 6 }}
    spec:
      {{- include "baton.podBasics" . | nindent 6 }}
      {{- include "baton.scheduling" $part | nindent 6 }}
      # The hook, the drain, 5 s for slow readers, and a margin.
      terminationGracePeriodSeconds: {{ add $router.preStopDelay $router.drainTimeout 15 }}
      containers:
        - name: router
          {{- include "baton.image" (dict "root" . "cuda" false) | nindent 10 }}
          args:
            - router
            {{- range $name, $_ := include "baton.pools" . | fromJson }}
            - --worker=dns:///{{ include "baton.fullname" $ }}-{{ $name }}.{{ $.Release.Namespace }}.svc.{{ $values.clusterDomain }}.:50051
            {{- end }}
            {{- include "baton.serverFlags" $part | nindent 12 }}
            {{- if not $values.logging.requests }}
            - --disable-log-requests
            {{- end }}
            {{- if $values.tls.api.secretName }}
            - --ssl-certfile=/etc/baton/api-tls/tls.crt
            - --ssl-keyfile=/etc/baton/api-tls/tls.key
            {{- end }}
            {{- if $values.tls.api.requireClientCertificate }}
            - --ssl-ca-certs=/etc/baton/api-tls/ca.crt
            {{- end }}
            {{- if $values.tls.workers.secretName }}
            - --worker-ssl-ca-certs=/etc/baton/worker-tls/ca.crt
            - --worker-ssl-certfile=/etc/baton/worker-tls/tls.crt
            - --worker-ssl-keyfile=/etc/baton/worker-tls/tls.key
            - --worker-ssl-server-name={{ $values.tls.workers.serverName }}
            {{- end }}
            {{- with $router.extraArgs }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          # Variables and not flags, so that `kubectl exec ... -- baton status` finds the keys too.
          env:
            {{- if $values.auth.apiKeys.secretName }}
            - {name: BATON_API_KEY_FILE, value: /etc/baton/api-keys/{{ $values.auth.apiKeys.key }}}
            {{- end }}
            {{- if $values.auth.adminKeys.secretName }}
            - {name: BATON_ADMIN_KEY_FILE, value: /etc/baton/admin-keys/{{ $values.auth.adminKeys.key }}}
            {{- end }}
            {{- with $router.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- include "baton.ports" . | nindent 10 }}
          # Not /ready: a router that waits for its first worker must not be restarted.
          startupProbe:
            httpGet: {path: /health, port: http, scheme: {{ $scheme }}}
            periodSeconds: 1
            timeoutSeconds: 3
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /ready, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 3
            # While it holds requests for a worker's return, it stays in the Service.
            failureThreshold: {{ dig "outageTimeout" 30 $router.options | float64 | mulf 0.5 | ceil | max 3 }}
          livenessProbe:
            httpGet: {path: /health, port: http, scheme: {{ $scheme }}}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          {{- with $router.preStopDelay }}
          lifecycle:
            preStop:
              sleep: {seconds: {{ int . }}}
          {{- end }}
          resources: {{- toYaml $router.resources | nindent 12 }}
          securityContext: {{- toYaml $values.securityContext | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            {{- include "baton.secretMounts" $secrets | trim | nindent 12 }}
            {{- with $router.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        {{- include "baton.secretVolumes" $secrets | trim | nindent 8 }}
        {{- with $router.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata: {{- include "baton.metadata" (dict "root" . "component" "router" "annotations" $values.service.annotations) | nindent 2 }}
spec:
  type: {{ $values.service.type }}
  selector: {{- include "baton.selector" $part | nindent 4 }}
  ports:
    - name: http
      port: {{ int $values.service.httpPort }}
      targetPort: http
      appProtocol: {{ lower $scheme }}
    - name: grpc
      port: {{ int $values.service.grpcPort }}
      targetPort: grpc
      appProtocol: {{ ternary "kubernetes.io/h2c" "https" (eq $scheme "HTTP") }}
{{- include "baton.disruptionBudget" $part }}
