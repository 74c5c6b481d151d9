apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "pretune.metadata" (list . "metrics" "metrics") | nindent 2 }}
spec:
  replicas: 1
  selector:
    matchLabels:
      {{- include "pretune.selector" (list . "metrics") | nindent 6 }}
  template:
    metadata:
      {{- include "pretune.podMetadata" (list . "metrics") | nindent 6 }}
    spec:
      {{- include "pretune.pod" (list . .Values.metrics) | nindent 6 }}
      containers:
        - name: metrics
          command: [pretune, metrics]
          args:
            - --listen={{ .Values.listenAddress }}:9464
            {{- if .Values.jsonLogs }}
            - --json
            {{- end }}
          ports:
            - {name: metrics, containerPort: 9464}
          # No probe depends on Redis: this is the pod that reports its outage.
          startupProbe:
            httpGet: {path: /live, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /live, port: metrics}
            timeoutSeconds: 5
          {{- include "pretune.container" (list . .Values.metrics) | nindent 10 }}
      volumes:
        {{- include "pretune.volumes" (list . .Values.metrics) | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "pretune.metadata" (list . "metrics" "metrics") | nindent 2 }}
  {{- if not .Values.metrics.serviceMonitor.enabled }}
  annotations:
    prometheus.io/scrape: "true"
    prometheus.io/port: "9464"
  {{- end }}
spec:
  selector:
    {{- include "pretune.selector" (list . "metrics") | nindent 4 }}
  ports:
    - {name: metrics, port: 9464, targetPort: metrics}
