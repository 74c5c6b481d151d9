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

{{/* (list $ POOL): the settings of the container that tunes. Only that gets the GPU and the signing key. */}}
{{- define "pretune.withGpu" -}}
{{- $worker := set (deepCopy (last .)) "keySecret" ((first .).Values.signing).keySecret -}}
{{- if eq $worker.device "gpu" -}}
{{- $_ := mergeOverwrite $worker (dict "resources" (dict "limits" (dict $worker.gpuResource 1))) -}}
{{- end -}}
{{ toJson $worker }}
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
  {{- if $settings.keySecret }}
  - {name: PRETUNE_SIGNING_KEY_FILE, value: /etc/pretune/signing/key.pem}
  {{- end }}
  {{- if ($.Values.signing).trustedKeysSecret }}
  - {name: PRETUNE_TRUSTED_KEYS_FILE, value: /etc/pretune/trusted/trusted.pem}
  {{- end }}
  {{- if eq (toString $settings.baseline) "library" }}
  - {name: PRETUNE_BASELINE, value: library}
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
  {{- if $settings.keySecret }}
  - {name: signing-key, mountPath: /etc/pretune/signing, readOnly: true}
  {{- end }}
  {{- if ($.Values.signing).trustedKeysSecret }}
  - {name: trusted-keys, mountPath: /etc/pretune/trusted, readOnly: true}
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
{{- with (last .).keySecret }}
- name: signing-key
  secret: {secretName: {{ quote . }}, items: [{key: key.pem, path: key.pem}]}
{{- end }}
{{- with ($.Values.signing).trustedKeysSecret }}
- name: trusted-keys
  secret: {secretName: {{ quote . }}, items: [{key: trusted.pem, path: trusted.pem}]}
{{- end }}
{{- end }}

{{/* (list $ SETTINGS): commands exit if Redis is not there at start, which would cost back-offs and a Job's tries. */}}
{{- define "pretune.waitForRedis" -}}
initContainers:
  - name: wait-for-redis
    command: [sh, -c, "trap 'exit 1' TERM; until pretune status >/dev/null; do sleep 2; done"]
    {{- include "pretune.container" . | nindent 4 }}
{{- end }}
