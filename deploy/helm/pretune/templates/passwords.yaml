{{- if not (or .Values.redis.external.secret .Values.redis.passwordSecret) }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "pretune.passwordSecret" .)).data | default dict }}
{{- $passwords := dict }}
{{- range list "admin" "fleet" "runtime" }}
{{- $_ := set $passwords . (get $kept . | default (randAlphaNum 40 | b64enc)) }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "pretune.metadata" (list . "redis" "redis") | nindent 2 }}
data: {{ toJson $passwords }}
---
# All that a runtime needs, for `envFrom`. It can be copied to other namespaces without the roles that write plans.
apiVersion: v1
kind: Secret
metadata:
  {{- include "pretune.metadata" (list . "redis" "runtime") | nindent 2 }}
data:
  PRETUNE_URL: {{ include "pretune.runtimeUrl" . | b64enc | quote }}
  PRETUNE_PASSWORD: {{ quote $passwords.runtime }}
{{- end }}
