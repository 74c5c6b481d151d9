{{/* (list $ JOB POOL CONFIGMAP): the spec of one Job. */}}
{{- define "pretune.jobSpec" -}}
{{- $ := first . -}}
{{- $job := index . 1 -}}
{{- $pool := index . 2 -}}
{{- $command := ternary "tune" "submit" $job.ownGpu -}}
{{- $pod := ternary $pool $job $job.ownGpu -}}
{{- $container := ternary (include "pretune.withGpu" (list $ $pool) | fromJson) $job $job.ownGpu -}}
activeDeadlineSeconds: {{ int $job.deadlineSeconds }}
backoffLimit: 3
podFailurePolicy:
  rules:
    - action: Ignore
      onPodConditions: [{type: DisruptionTarget, status: "True"}]
    # Bad input does not get better.
    - action: FailJob
      onExitCodes: {containerName: {{ $command }}, operator: In, values: [2]}
template:
  metadata:
    {{- include "pretune.podMetadata" (list $ "job") | nindent 4 }}
  spec:
    restartPolicy: Never
    {{- if $job.ownGpu }}
    shareProcessNamespace: true
    {{- end }}
    {{- include "pretune.pod" (list $ $pod) | nindent 4 }}
    {{- include "pretune.waitForRedis" (list $ $pod) | nindent 4 }}
    containers:
      - name: {{ $command }}
        {{- if $job.ownGpu }}
        command: [pretune, tune]
        args:
          - --device={{ eq $pool.device "gpu" | ternary "0" "cpu" }}
        {{- else }}
        command: [pretune, submit, --wait]
        args:
          - --pool={{ $pool.id }}
          - --wait-for-target={{ int $job.deadlineSeconds }}
        {{- end }}
          {{- if $.Values.jsonLogs }}
          - --json
          {{- end }}
          {{- range $file, $_ := $job.files }}
          - /etc/pretune/workloads/{{ $file }}
          {{- end }}
          {{- range $job.args }}
          {{- /* Helm would print a large number as 1e+06, and Kubernetes expands $(NAME) and $$. */}}
          - {{ kindIs "string" . | ternary (toString .) (toJson .) | replace "$" "$$" | toJson }}
          {{- end }}
        {{- include "pretune.container" (list $ $container) | nindent 8 }}
          {{- if $job.files }}
          - {name: files, mountPath: /etc/pretune/workloads, readOnly: true}
          {{- end }}
          {{- if $job.volume }}
          - {name: workloads, mountPath: /mnt/workloads, readOnly: true}
          {{- end }}
    volumes:
      {{- include "pretune.volumes" (list $ $container) | nindent 6 }}
      {{- if $job.files }}
      - name: files
        configMap: {name: {{ last . }}}
      {{- end }}
      {{- with $job.volume }}
      - {{ merge (dict "name" "workloads") . | toJson }}
      {{- end }}
{{- end }}

{{- $pools := include "pretune.pools" . | fromJson }}
{{- $staffed := list }}
{{- range $name, $pool := $pools }}
{{- if or $pool.replicas $pool.autoscaling.enabled }}
{{- $staffed = append $staffed $name }}
{{- end }}
{{- end }}

{{- range $name, $given := .Values.jobs }}
{{- $job := mergeOverwrite (deepCopy $.Values.job) $given }}
{{- if not (or $job.args $job.files) }}
{{- fail (printf "jobs.%s has nothing to submit: give it args or files" $name) }}
{{- end }}
{{- $files := dict }}
{{- range $file, $content := $job.files }}
{{- $_ := set $files $file (b64enc $content) }}
{{- end }}
{{- $filesPart := printf "files-%s-%s" $name (toJson $files | sha256sum | trunc 8) }}
{{- if $files }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "pretune.metadata" (list $ "job" $filesPart) | nindent 2 }}
binaryData: {{ toJson $files }}
{{- end }}

{{- /* A Job for each pool, so that one which gets no GPU holds up no other. */}}
{{- range $poolName := $job.pools | default (ternary (keys $pools | sortAlpha) $staffed $job.ownGpu) }}
{{- if not (hasKey $pools $poolName) }}
{{- fail (printf "jobs.%s.pools: there is no pool %s; the pools are %s" $name $poolName (keys $pools | sortAlpha | join ", ")) }}
{{- end }}
{{- $spec := include "pretune.jobSpec" (list $ $job (get $pools $poolName) (include "pretune.name" (list $ $filesPart))) }}
{{- /* A Job cannot be changed, so a changed one is a new one. */}}
{{- $digest := ternary $spec $poolName (empty $job.schedule) | print $name " " | sha256sum | trunc 8 }}
---
apiVersion: batch/v1
kind: {{ if $job.schedule }}CronJob{{ else }}Job{{ end }}
metadata:
  {{- include "pretune.metadata" (list $ "job" (printf "%s-%s-%s" $name $poolName $digest)) | nindent 2 }}
    pretune-job: {{ quote $name }}
    pretune-pool: {{ quote $poolName }}
spec:
  {{- if $job.schedule }}
  schedule: {{ quote $job.schedule }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      {{- $spec | nindent 6 }}
  {{- else }}
  {{- $spec | nindent 2 }}
  {{- end }}
{{- end }}
{{- end }}
