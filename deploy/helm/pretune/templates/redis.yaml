{{- if not .Values.redis.external.secret }}
{{- if .Values.redis.external.tlsSecret }}
{{- fail "redis.external.tlsSecret goes with redis.external.secret; the chart's own Redis does not speak TLS" }}
{{- end }}
{{- $name := include "pretune.name" (list . "redis") }}
{{- $conf := print (.Files.Get "files/redis.conf") (join "\n" .Values.redis.config) "\n" }}
{{- $files := dict "redis.conf" $conf }}
{{- range list "users.acl" "start-redis.sh" "redis-ready.sh" }}
{{- $_ := set $files . ($.Files.Get (print "files/" .) | required (printf "the chart has lost files/%s" .)) }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "pretune.metadata" (list . "redis" "redis") | nindent 2 }}
data:
  {{- toYaml $files | nindent 2 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "pretune.metadata" (list . "redis" "redis") | nindent 2 }}
spec:
  selector:
    {{- include "pretune.selector" (list . "redis") | nindent 4 }}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "pretune.metadata" (list . "redis" "redis") | nindent 2 }}
spec:
  serviceName: {{ $name }}
  replicas: 1
  # With the default, a pod that a bad setting keeps unready would never get the mended one.
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "pretune.selector" (list . "redis") | nindent 6 }}
  template:
    metadata:
      {{- include "pretune.podMetadata" (list . "redis") | nindent 6 }}
        # Redis reads its files only at start.
        pretune-config: {{ toJson $files | sha256sum | trunc 16 | quote }}
    spec:
      {{- include "pretune.pod" (list . .Values.redis) | nindent 6 }}
      terminationGracePeriodSeconds: 60
      containers:
        - name: redis
          image: {{ quote .Values.redis.image }}
          command: [sh, /etc/redis/start-redis.sh]
          args: [--maxmemory, {{ quote .Values.redis.maxmemory }}]
          ports:
            - {name: redis, containerPort: 6379}
          livenessProbe:
            tcpSocket: {port: redis}
            periodSeconds: 10
            failureThreshold: 6
          readinessProbe:
            exec:
              command: [sh, /etc/redis/redis-ready.sh]
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ toJson .Values.redis.resources }}
          {{- include "pretune.confined" . | nindent 10 }}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: config, mountPath: /etc/redis, readOnly: true}
            - {name: passwords, mountPath: /etc/redis-passwords, readOnly: true}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: {{ $name }}}
        - name: passwords
          secret: {secretName: {{ include "pretune.passwordSecret" . | quote }}}
        - name: scratch
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.redis.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ .Values.redis.storage.size }}}
{{- end }}
