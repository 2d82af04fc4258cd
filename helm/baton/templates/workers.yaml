{{- $values := .Values }}
{{- $model := $values.model }}
{{- $secrets := dict "worker-tokens" $values.auth.workerTokens "worker-tls" $values.tls.workers }}
{{- range $name, $pool := include "baton.pools" . | fromJson }}
{{- $part := dict "root" $ "component" "worker" "pool" $name "settings" $pool }}
{{- $cuda := eq $pool.device "cuda" }}
{{- $devices := dict }}
{{- $securityContext := deepCopy $values.securityContext }}
{{- if $cuda }}
{{- $_ := set $devices $pool.gpuResource (int $pool.tensorParallelSize) }}
{{- $_ := set $pool "tolerations" (append $pool.tolerations (dict "key" $pool.gpuResource "operator" "Exists" "effect" "NoSchedule")) }}
{{- end }}
{{- if $pool.rdma.enabled }}
{{- $_ := set $devices $pool.rdma.resource (int $pool.rdma.count) }}
{{- $_ := merge $securityContext (dict "capabilities" (dict "add" (list "IPC_LOCK"))) }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "baton.metadata" $part | nindent 2 }}
spec:
  {{- if not $pool.autoscaling.enabled }}
  replicas: {{ int $pool.replicas }}
  {{- end }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {{- pick $pool.rollout "maxSurge" "maxUnavailable" | toYaml | nindent 6 }}
  minReadySeconds: {{ int $pool.rollout.minReadySeconds }}
  # A new pod may have to wait for an old one's GPUs.
  progressDeadlineSeconds: {{ add $pool.drainTimeout $pool.startupTimeout $pool.rollout.minReadySeconds 600 }}
  selector:
    matchLabels: {{- include "baton.selector" $part | nindent 6 }}
  template:
    metadata: {{- include "baton.podMetadata" $part | nindent 6 }}
    spec:
      {{- include "baton.podBasics" $ | nindent 6 }}
      {{- include "baton.scheduling" $part | nindent 6 }}
      # There is no preStop hook: on SIGTERM a worker tells its routers itself.
      terminationGracePeriodSeconds: {{ add $pool.drainTimeout 15 }}
      containers:
        - name: worker
          {{- include "baton.image" (dict "root" $ "cuda" $cuda) | nindent 10 }}
          args:
            - worker
            {{- include "baton.argument" (ternary $model.name (printf "/model/%s" $model.path | clean) (empty $model.volume)) | nindent 12 }}
            {{- include "baton.argument" (printf "--served-model-name=%s" (include "baton.servedName" $)) | nindent 12 }}
            {{- with $model.revision }}
            {{- include "baton.argument" (printf "--revision=%s" .) | nindent 12 }}
            {{- end }}
            - --role={{ $pool.role }}
            - --device={{ $pool.device }}
            - --tensor-parallel-size={{ int $pool.tensorParallelSize }}
            {{- with $model.options }}
            {{- include "baton.flags" . | trim | nindent 12 }}
            {{- end }}
            {{- include "baton.serverFlags" $part | nindent 12 }}
            {{- if $values.tls.workers.secretName }}
            - --ssl-certfile=/etc/baton/worker-tls/tls.crt
            - --ssl-keyfile=/etc/baton/worker-tls/tls.key
            - --ssl-ca-certs=/etc/baton/worker-tls/ca.crt
            {{- end }}
            {{- with $pool.extraArgs }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          env:
            - {name: HOME, value: /tmp}
            {{- if not $model.volume }}
            - {name: HF_HOME, value: /cache}
            {{- end }}
            {{- with $model.hubToken }}
            {{- if .secretName }}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ quote .secretName }}, key: {{ quote .key }}}
            {{- end }}
            {{- end }}
            {{- with $pool.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- include "baton.ports" $ | nindent 10 }}
          startupProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 3
            failureThreshold: {{ div (add1 $pool.startupTimeout) 2 }}
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 2
          # A stuck step ends the process by itself, so this can be patient.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{- merge (dict "limits" $devices) $pool.resources | toYaml | nindent 12 }}
          securityContext: {{- toYaml $securityContext | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: tmp, mountPath: /tmp}
            {{- if $model.volume }}
            - {name: model, mountPath: /model, readOnly: true}
            {{- else }}
            - {name: model, mountPath: /cache}
            {{- end }}
            {{- include "baton.secretMounts" $secrets | trim | nindent 12 }}
            {{- with $pool.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: {{ quote $pool.sharedMemory }}}
        - name: tmp
          emptyDir: {}
        - name: model
          {{- coalesce $model.volume $model.cache (dict "emptyDir" dict) | toYaml | nindent 10 }}
        {{- include "baton.secretVolumes" $secrets | trim | nindent 8 }}
        {{- with $pool.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata: {{- include "baton.metadata" $part | nindent 2 }}
spec:
  clusterIP: None
  # Routers judge a worker by its own stream. With its address in DNS while the model loads, they
  # attach the moment that it is ready, and not a DNS TTL later.
  publishNotReadyAddresses: true
  selector: {{- include "baton.selector" $part | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
    - {name: metrics, port: 8000, targetPort: http}
{{- include "baton.disruptionBudget" $part }}
{{- end }}
