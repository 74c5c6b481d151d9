{{- $policy := .Values.networkPolicy }}
{{- $ownRedis := not .Values.redis.external.secret }}
{{- if $policy.enabled }}
# No pod takes connections but as the policies below allow. A node's probes always pass.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "pretune.metadata" (list . "network" "pods") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "pretune.release" . | nindent 6 }}
  {{- if or $ownRedis $policy.egress }}
  policyTypes: [Ingress, Egress]
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    {{- if $ownRedis }}
    - ports: [{port: 6379, protocol: TCP}]
      to:
        - podSelector:
            matchLabels:
              {{- include "pretune.selector" (list . "redis") | nindent 14 }}
    {{- end }}
    {{- range $policy.egress }}
    - {{ toJson . }}
    {{- end }}
  {{- else }}
  policyTypes: [Ingress]
  {{- end }}
{{- if $ownRedis }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "pretune.metadata" (list . "network" "redis") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "pretune.selector" (list . "redis") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 6379, protocol: TCP}]
      from:
        - podSelector:
            matchLabels:
              {{- include "pretune.release" . | nindent 14 }}
        {{- range concat ($policy.runtimes | default list) ($policy.producers | default list) }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
{{- /* An empty `from` would admit everyone. */}}
{{- if $policy.metricsReaders }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "pretune.metadata" (list . "network" "metrics") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "pretune.selector" (list . "metrics") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 9464, protocol: TCP}]
      from: {{ toJson $policy.metricsReaders }}
{{- end }}
{{- end }}
