{{/* (list $ PART): an object's name. 52 characters is the most that a CronJob or StatefulSet may have. */}}
{{- define "pretune.name" -}}
{{- $release := (first .).Release.Name -}}
{{- $name := printf "%s-%s" (contains "pretune" $release | ternary $release (print $release "-pretune")) (last .) -}}
{{- if gt (len $name) 52 -}}
{{ trunc 43 $name }}-{{ sha256sum $name | trunc 8 }}
{{- else -}}
{{ $name }}
{{- end -}}
{{- end }}

{{- define "pretune.release" -}}
app.kubernetes.io/name: pretune
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end }}

{{/* (list $ COMPONENT): no version is among these, so a new chart alone restarts no pod. */}}
{{- define "pretune.selector" -}}
{{ include "pretune.release" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* (list $ COMPONENT PART): an object's metadata, ending in its labels. */}}
{{- define "pretune.metadata" -}}
{{- $ := first . -}}
name: {{ include "pretune.name" (list $ (last .)) }}
namespace: {{ quote $.Release.Namespace }}
labels:
  {{- include "pretune.selector" (initial .) | nindent 2 }}
  app.kubernetes.io/version: {{ quote $.Chart.AppVersion }}
  app.kubernetes.io/managed-by: {{ $.Release.Service }}
{{- end }}

{{- define "pretune.image" -}}
{{ .Values.image | default (print "pretune:" .Chart.AppVersion) }}
{{- end }}

{{- define "pretune.passwordSecret" -}}
{{ .Values.redis.passwordSecret | default (include "pretune.name" (list . "redis")) }}
{{- end }}

{{- define "pretune.roleUrl" -}}
redis://{{ last . }}@{{ include "pretune.name" (list (first .) "redis") }}.{{ (first .).Release.Namespace }}.svc:6379
{{- end }}

{{/*
Every pool as JSON, with the defaults filled in. `id` is its name in Redis, and changes with whatever can change its
target. After a new image, a Job therefore waits for the new target, and KEDA starts a worker to register it.
*/}}
{{- define "pretune.pools" -}}
{{- $pools := dict -}}
{{- range $name, $given := .Values.pools | default (dict "default" dict) -}}
{{- $pool := mergeOverwrite (deepCopy $.Values.worker) $given -}}
{{- $_ := set $pool "image" ($pool.image | default (include "pretune.image" $)) -}}
{{- $decisive := pick $pool "image" "device" "gpuResource" "nodeSelector" "affinity" "runtimeClassName" "env" -}}
{{- $digest := list $.Release.Namespace $.Release.Name $decisive | toJson | sha256sum | trunc 8 -}}
{{- $_ := set $pools $name (set $pool "id" (printf "%s-%s" $name $digest)) -}}
{{- end -}}
{{ toJson $pools }}
{{- end }}
