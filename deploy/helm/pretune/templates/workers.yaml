{{- range $name, $pool := include "pretune.pools" . | fromJson }}
{{- $part := print "worker-" $name }}
{{- $worker := include "pretune.withGpu" (list $ $pool) | fromJson }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "pretune.metadata" (list $ "worker" $part) | nindent 2 }}
    pretune-pool: {{ quote $name }}
spec:
  {{- if not $pool.autoscaling.enabled }}
  replicas: {{ int $pool.replicas }}
  {{- end }}
  # A surge would wait for a spare GPU, which there may never be.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 50%}
  selector:
    matchLabels:
      {{- include "pretune.selector" (list $ "worker") | nindent 6 }}
      pretune-pool: {{ quote $name }}
  template:
    metadata:
      {{- include "pretune.podMetadata" (list $ "worker") | nindent 6 }}
        pretune-pool: {{ quote $name }}
    spec:
      {{- include "pretune.pod" (list $ $pool) | nindent 6 }}
      terminationGracePeriodSeconds: {{ int $pool.terminationGracePeriodSeconds }}
      # The pod's first process then reaps the compile helpers that a killed search leaves behind.
      shareProcessNamespace: true
      {{- include "pretune.waitForRedis" (list $ $pool) | nindent 6 }}
      containers:
        - name: worker
          command: [pretune, worker]
          args:
            - --device={{ eq $pool.device "gpu" | ternary "0" "cpu" }}
            - --pool={{ $pool.id }}
            - --lease={{ int $pool.leaseSeconds }}
            - --listen={{ $.Values.listenAddress }}:8080
            {{- if $.Values.jsonLogs }}
            - --json
            {{- end }}
          ports:
            - {name: probes, containerPort: 8080}
          startupProbe:
            httpGet: {path: /live, port: probes}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /live, port: probes}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          readinessProbe:
            httpGet: {path: /ready, port: probes}
            periodSeconds: 10
            timeoutSeconds: 5
          {{- include "pretune.container" (list $ $worker) | nindent 10 }}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        {{- include "pretune.volumes" (list $ $worker) | nindent 8 }}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 256Mi}
{{- if $pool.autoscaling.enabled }}
{{- with $pool.autoscaling }}
{{- if gt (int .minReplicas) (int .maxReplicas) }}
{{- fail (printf "pool %s: autoscaling.minReplicas (%v) is above maxReplicas (%v)" $name .minReplicas .maxReplicas) }}
{{- end }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "pretune.metadata" (list $ "worker" $part) | nindent 2 }}
spec:
  scaleTargetRef:
    name: {{ include "pretune.name" (list $ $part) }}
  minReplicaCount: {{ int .minReplicas }}
  maxReplicaCount: {{ int .maxReplicas }}
  pollingInterval: {{ int .pollingSeconds }}
  cooldownPeriod: {{ int .cooldownSeconds }}
  triggers:
    # Demand is queued plus running jobs, and 1 until a worker has registered the pool's target.
    - type: metrics-api
      metricType: AverageValue
      metadata:
        url: http://{{ include "pretune.name" (list $ "metrics") }}.{{ $.Release.Namespace }}.svc:9464/pools/{{ $pool.id }}
        valueLocation: demand
        targetValue: {{ int .jobsPerWorker | quote }}
        activationTargetValue: "0"
{{- end }}
{{- end }}
{{- end }}
