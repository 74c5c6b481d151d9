{{- $metrics := .Values.metrics }}
{{- if $metrics.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- $metadata := include "pretune.metadata" (list . "metrics" "metrics") | fromYaml }}
  {{- merge $metadata (pick $metrics.serviceMonitor "labels") | toYaml | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "pretune.selector" (list . "metrics") | nindent 6 }}
  endpoints:
    - {port: metrics, path: /metrics, interval: 30s}
{{- end }}
{{- if $metrics.alerts.enabled }}
{{- if not $metrics.serviceMonitor.enabled }}
{{- fail "metrics.alerts needs metrics.serviceMonitor.enabled: the rules select the series that it scrapes" }}
{{- end }}
{{- $series := printf "namespace=%q, service=%q" .Release.Namespace (include "pretune.name" (list . "metrics")) }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- $metadata := include "pretune.metadata" (list . "metrics" "alerts") | fromYaml }}
  {{- merge $metadata (pick $metrics.alerts "labels") | toYaml | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | replace `job="pretune"` $series | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- if $metrics.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- $metadata := include "pretune.metadata" (list . "metrics" "dashboard") | fromYaml }}
  {{- merge $metadata (pick $metrics.dashboard "labels") | toYaml | nindent 2 }}
data:
  pretune.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
