{{- $follower := .Values.follower }}
{{- if $follower.enabled }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "pretune.metadata" (list . "follower" "follower") | nindent 2 }}
spec:
  replicas: 1
  selector:
    matchLabels:
      {{- include "pretune.selector" (list . "follower") | nindent 6 }}
  template:
    metadata:
      {{- include "pretune.podMetadata" (list . "follower") | nindent 6 }}
    spec:
      {{- include "pretune.pod" (list . $follower) | nindent 6 }}
      {{- include "pretune.waitForRedis" (list . $follower) | nindent 6 }}
      containers:
        - name: follower
          command: [pretune, submit, --misses, --follow]
          args:
            - --min-calls={{ int $follower.minCalls }}
            - --gpu-hours={{ $follower.gpuHours }}
            - --effort={{ $follower.effort }}
            {{- if .Values.jsonLogs }}
            - --json
            {{- end }}
          {{- include "pretune.container" (list . $follower) | nindent 10 }}
      volumes:
        {{- include "pretune.volumes" (list . $follower) | nindent 8 }}
{{- end }}
