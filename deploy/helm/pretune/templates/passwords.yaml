{{- if not (or .Values.redis.external.secret .Values.redis.passwordSecret) }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "pretune.passwordSecret" .)).data | default dict }}
{{- $passwords := dict }}
{{- range list "admin" "fleet" "runtime" "producer" }}
{{- $_ := set $passwords . (get $kept . | default (randAlphaNum 40 | b64enc)) }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "pretune.metadata" (list . "redis" "redis") | nindent 2 }}
data: {{ toJson $passwords }}
{{- range $role := list "runtime" "producer" }}
---
# All that a {{ $role }} needs, for `envFrom`. It can be copied to other namespaces without the roles that write plans.
apiVersion: v1
kind: Secret
metadata:
  {{- include "pretune.metadata" (list $ "redis" $role) | nindent 2 }}
data:
  PRETUNE_URL: {{ include "pretune.roleUrl" (list $ $role) | b64enc | quote }}
  PRETUNE_PASSWORD: {{ get $passwords $role | quote }}
{{- end }}
{{- end }}
