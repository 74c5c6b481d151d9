{{/* (list $ SETTINGS): what every pod's spec has. */}}
{{- define "pretune.pod" -}}
{{- $ := first . -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
  {{- with $.Values.podSecurityContext }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- with $.Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- range $key, $value := pick (last .) "nodeSelector" "affinity" "tolerations" "priorityClassName" "runtimeClassName" }}
{{- if $value }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{/* (list $ COMPONENT): a pod's metadata, ending in its labels. */}}
{{- define "pretune.podMetadata" -}}
{{- $ := first . -}}
annotations: {{ toJson $.Values.podAnnotations }}
labels:
  {{- merge (include "pretune.selector" . | fromYaml) $.Values.podLabels | toYaml | nindent 2 }}
{{- end }}

{{- define "pretune.confined" -}}
imagePullPolicy: {{ .Values.imagePullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* (list $ SETTINGS): a container that runs pretune, ending in its volume mounts. */}}
{{- define "pretune.container" -}}
{{- $ := first . -}}
{{- $settings := last . -}}
{{- $external := $.Values.redis.external -}}
image: {{ $settings.image | default (include "pretune.image" $) | quote }}
{{ include "pretune.confined" $ }}
resources: {{ toJson $settings.resources }}
env:
  - {name: HOME, value: /tmp}
  {{- if ne (toString $settings.device) "gpu" }}
  {{- /* CUDA images ask for every GPU of the node, even in a pod that was given none. */}}
  - {name: NVIDIA_VISIBLE_DEVICES, value: void}
  {{- end }}
  {{- if $external.secret }}
  - name: PRETUNE_URL
    valueFrom: {secretKeyRef: {name: {{ quote $external.secret }}, key: url}}
  {{- range list "password" "sentinel-password" "broker-url" }}
  - name: PRETUNE_{{ upper . | replace "-" "_" }}
    valueFrom: {secretKeyRef: {name: {{ quote $external.secret }}, key: {{ . }}, optional: true}}
  {{- end }}
  {{- else }}
  - name: PRETUNE_URL
    value: redis://fleet@{{ include "pretune.name" (list $ "redis") }}:6379
  - {name: PRETUNE_PASSWORD_FILE, value: /etc/pretune/password/fleet}
  {{- end }}
  {{- if $external.tlsSecret }}
  - {name: PRETUNE_CA_FILE, value: /etc/pretune/tls/ca.crt}
  {{- end }}
  {{- range $settings.env }}
  - {{ toJson . }}
  {{- end }}
volumeMounts:
  - {name: scratch, mountPath: /tmp}
  {{- if not $external.secret }}
  - {name: password, mountPath: /etc/pretune/password, readOnly: true}
  {{- end }}
  {{- if $external.tlsSecret }}
  - {name: tls, mountPath: /etc/pretune/tls, readOnly: true}
  {{- end }}
{{- end }}

{{/* (list $ SETTINGS): the volumes of such a container. */}}
{{- define "pretune.volumes" -}}
{{- $ := first . -}}
- name: scratch
  emptyDir: {sizeLimit: {{ (last .).scratchSize | default "256Mi" }}}
{{- if not $.Values.redis.external.secret }}
- name: password
  secret:
    secretName: {{ include "pretune.passwordSecret" $ | quote }}
    items: [{key: fleet, path: fleet}]
{{- end }}
{{- with $.Values.redis.external.tlsSecret }}
- name: tls
  secret: {secretName: {{ quote . }}}
{{- end }}
{{- end }}

{{/* (list $ SETTINGS): commands exit if Redis is not there at start, which would cost back-offs and a Job's tries. */}}
{{- define "pretune.waitForRedis" -}}
initContainers:
  - name: wait-for-redis
    command: [sh, -c, "trap 'exit 1' TERM; until pretune status >/dev/null; do sleep 2; done"]
    {{- include "pretune.container" . | nindent 4 }}
{{- end }}
