{{- define "lorakeet.name" -}}
{{- $name := .Release.Name | replace "." "-" -}}
{{- if not (and (contains "lorakeet" $name) (regexMatch "^[a-z]" $name)) -}}
{{- $name = printf "lorakeet-%s" $name -}}
{{- end -}}
{{- include "lorakeet.shorten" (list $name 36) -}}
{{- end }}

{{/* (name, limit). A hash keeps two long names apart. */}}
{{- define "lorakeet.shorten" -}}
{{- $name := index . 0 -}}
{{- $limit := index . 1 -}}
{{- if gt (len $name) $limit -}}
{{- printf "%s-%s" (trunc (int (sub $limit 9)) $name | trimAll "-") (sha256sum $name | trunc 8) -}}
{{- else -}}
{{- $name -}}
{{- end -}}
{{- end }}

{{/* (root, component). */}}
{{- define "lorakeet.selector" -}}
app.kubernetes.io/name: lorakeet
app.kubernetes.io/instance: {{ (index . 0).Release.Name | quote }}
app.kubernetes.io/component: {{ index . 1 }}
{{- end }}

{{/* (root, component). */}}
{{- define "lorakeet.labels" -}}
{{- $root := index . 0 -}}
{{ include "lorakeet.selector" . }}
app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- end }}

{{/* (root, component, suffix): the metadata of a namespaced object. */}}
{{- define "lorakeet.metadata" -}}
{{- $root := index . 0 -}}
name: {{ include "lorakeet.name" $root }}{{ index . 2 }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "lorakeet.labels" (list $root (index . 1)) | nindent 2 }}
{{- end }}

{{/* (root, workload values, selector labels, checksum of its settings). */}}
{{- define "lorakeet.podMetadata" -}}
{{- $own := index . 1 -}}
labels:
  {{- merge (fromYaml (index . 2)) ($own.podLabels | default dict) | toYaml | nindent 2 }}
{{- $annotations := deepCopy ($own.podAnnotations | default dict) }}
{{- with index . 3 }}{{ $_ := set $annotations "lorakeet.dev/settings" . }}{{ end }}
{{- with $annotations }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* (root, workload values, selector labels): what every pod spec has. */}}
{{- define "lorakeet.pod" -}}
{{- $root := index . 0 -}}
{{- $own := index . 1 -}}
{{- $selector := index . 2 -}}
enableServiceLinks: false
securityContext:
  {{- toYaml $root.Values.podSecurityContext | nindent 2 }}
{{- with $root.Values.imagePullSecrets }}
imagePullSecrets:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- range $key := list "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" "topologySpreadConstraints" }}
{{- with get $own $key }}
{{ dict $key . | toYaml }}
{{- end }}
{{- end }}
{{- if not (or $own.topologySpreadConstraints (eq (toString $own.kind) "DaemonSet")) }}
topologySpreadConstraints:
  {{- range list "topology.kubernetes.io/zone" "kubernetes.io/hostname" }}
  - topologyKey: {{ . }}
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels:
        {{- $selector | nindent 8 }}
  {{- end }}
{{- end }}
{{- end }}

{{/* (root, image, resources): what every container has. */}}
{{- define "lorakeet.container" -}}
{{- $image := index . 1 -}}
{{- $tag := $image.tag | default (index . 0).Chart.AppVersion -}}
image: {{ printf "%s:%s%s" $image.repository $tag (empty $image.digest | ternary "" (printf "@%s" $image.digest)) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
resources:
  {{- include "lorakeet.resources" (index . 2) | nindent 2 }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "lorakeet.podEnv" -}}
- name: POD_NAME
  valueFrom: {fieldRef: {fieldPath: metadata.name}}
- name: POD_IP
  valueFrom: {fieldRef: {fieldPath: status.podIP}}
{{- end }}

{{/* Empty for the services' defaults, so that a variable under `env` meets no second one. */}}
{{- define "lorakeet.logEnv" -}}
{{- range $key, $value := .Values.logs }}
{{- if $value }}
- {name: LORAKEET_LOG_{{ upper $key }}, value: {{ quote $value }}}
{{- end }}
{{- end }}
{{- end }}

{{- define "lorakeet.tracingEnv" -}}
{{- $tracing := .Values.tracing -}}
{{- with $tracing.endpoint -}}
- {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: {{ quote . }}}
- {name: OTEL_TRACES_SAMPLER, value: parentbased_traceidratio}
- {name: OTEL_TRACES_SAMPLER_ARG, value: {{ dig "sampleRatio" 1 $tracing | quote }}}
{{- end }}
{{- end }}

{{/* The label that keeps this release's series apart from another's in one Prometheus. */}}
{{- define "lorakeet.installation" -}}
{{ .Values.serviceMonitor.installation | default (printf "%s/%s" .Release.Namespace .Release.Name) }}
{{- end }}

{{- define "lorakeet.secretName" -}}
{{ include "lorakeet.name" . }}-generated
{{- end }}

{{/* Not empty if the operator has a token or a Redis password to generate. */}}
{{- define "lorakeet.generates" -}}
{{- if not (and .Values.existingSecret .Values.redis.url ((.Values.auth).adminTokenSecret).name ((.Values.auth).readTokenSecret).name) }}yes{{ end -}}
{{- end }}

{{/* Not empty unless keys are turned off. A null in the values must not turn them off. */}}
{{- define "lorakeet.requiresKeys" -}}
{{- if dig "requireKeys" true (.Values.auth | default dict) }}yes{{ end -}}
{{- end }}

{{/* The name and key of the admin token's Secret. */}}
{{- define "lorakeet.adminToken" -}}
{{- $own := (.Values.auth).adminTokenSecret -}}
{{- if $own.name -}}
{{- dict "name" $own.name "key" ($own.key | default "token") | toJson -}}
{{- else -}}
{{- dict "name" (include "lorakeet.secretName" .) "key" "admin-token" | toJson -}}
{{- end -}}
{{- end }}

{{/* The same for the read-only token. */}}
{{- define "lorakeet.readToken" -}}
{{- $own := (.Values.auth).readTokenSecret -}}
{{- if $own.name -}}
{{- dict "name" $own.name "key" ($own.key | default "token") | toJson -}}
{{- else -}}
{{- dict "name" (include "lorakeet.secretName" .) "key" "read-token" | toJson -}}
{{- end -}}
{{- end }}

{{- define "lorakeet.bundledRedisPasswordEnv" -}}
- name: LORAKEET_REDIS_PASSWORD
  valueFrom:
    secretKeyRef: {name: {{ include "lorakeet.secretName" . }}, key: redis-password}
{{- end }}

{{/* All but the bundled Redis's password, which the operator generates and the others read. */}}
{{- define "lorakeet.redisEnv" -}}
{{- $redis := .Values.redis -}}
{{- $scheme := empty (include "lorakeet.usesTls" .) | ternary "redis" "rediss" -}}
- name: LORAKEET_REDIS_URL
  value: {{ $redis.url | default (printf "%s://%s-redis:6379" $scheme (include "lorakeet.name" .)) | quote }}
{{- if $redis.url }}
- name: LORAKEET_REDIS_PASSWORD
  {{- if $redis.passwordSecret.name }}
  valueFrom:
    secretKeyRef: {{ toJson $redis.passwordSecret }}
  {{- else }}
  value: ""
  {{- end }}
{{- else if include "lorakeet.usesTls" . }}
- {name: LORAKEET_REDIS_SHARES_TLS, value: "true"}
{{- end }}
{{- if $redis.caSecret.name }}
- {name: LORAKEET_REDIS_CA_FILE, value: /etc/lorakeet-redis/ca.crt}
{{- end }}
{{- end }}

{{- define "lorakeet.redisMounts" -}}
- {name: tmp, mountPath: /tmp}
{{- if .Values.redis.caSecret.name }}
- {name: redis-ca, mountPath: /etc/lorakeet-redis, readOnly: true}
{{- end }}
{{- end }}

{{- define "lorakeet.redisVolumes" -}}
- {name: tmp, emptyDir: {sizeLimit: 1Gi}}
{{- with .Values.redis.caSecret }}
{{- if .name }}
- name: redis-ca
  secret:
    secretName: {{ .name | quote }}
    items: [{key: {{ .key | quote }}, path: ca.crt}]
{{- end }}
{{- end }}
{{- end }}

{{/* (root, component, suffix, selector labels, maxUnavailable). */}}
{{- define "lorakeet.budget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "lorakeet.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ index . 4 | int }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- index . 3 | nindent 6 }}
{{- end }}
