{{/* What the values schema cannot say. Otherwise it would show only as a pod that does not start. */}}
{{- $owners := dict }}
{{- range $name, $pool := .Values.pools }}
  {{- include "lorakeet.checkEngine" (list $ $name $pool) }}
  {{- /* `int` makes 0 of auto. */}}
  {{- $slots := int $pool.slots }}
  {{- if and $slots (ge (int $pool.maxPinned) $slots) }}
    {{- fail (printf "pools.%s.maxPinned must be below slots (%d), so that unpinned adapters can be served" $name $slots) }}
  {{- end }}
  {{- range append ($pool.servedNames | default (list $pool.model)) (printf "base:%s" $name) | uniq }}
    {{- if hasKey $owners . }}
      {{- fail (printf "pools %s and %s both answer to %q: give them different servedNames" (get $owners .) $name .) }}
    {{- end }}
    {{- $_ := set $owners . $name }}
  {{- end }}
{{- end }}
{{- range $name, $tenant := .Values.tenants }}
  {{- $maxWait := ($tenant | default dict).maxWait }}
  {{- if and (not (kindIs "invalid" $maxWait)) (eq (include "lorakeet.seconds" $maxWait) "0") }}
    {{- fail (printf "tenants.%s.maxWait of 0 would let no adapter load" $name) }}
  {{- end }}
  {{- range $tenant.pools }}
    {{- if not (hasKey $.Values.pools .) }}
      {{- fail (printf "tenants.%s.pools names %s, which is not a pool" $name .) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- if dig "archiveSecretRef" "" (.Values.sources | default dict) }}
  {{- if not (and .Values.sources.archiveUri .Values.operator.readSecrets) }}
    {{- fail "sources.archiveSecretRef needs sources.archiveUri and operator.readSecrets" }}
  {{- end }}
{{- end }}
{{- if and (dig "adoptArchiveOf" "" (.Values.sources | default dict)) (not (.Values.sources | default dict).archiveUri) }}
  {{- fail "sources.adoptArchiveOf needs sources.archiveUri" }}
{{- end }}
{{- if and (include "lorakeet.requiresKeys" .) (not .Values.operator.readSecrets) }}
  {{- fail "API keys are read from Secrets: set operator.readSecrets, or auth.requireKeys=false" }}
{{- end }}
{{- with .Values.redis }}
  {{- if and .passwordSecret.name (not .url) }}
    {{- fail "redis.passwordSecret is for an external Redis: set redis.url" }}
  {{- end }}
  {{- if and .caSecret.name (not (hasPrefix "rediss://" .url)) }}
    {{- fail "redis.caSecret needs a redis.url that starts with rediss://" }}
  {{- end }}
{{- end }}
{{- if and .Values.httpRoute.enabled (not .Values.httpRoute.parentRefs) }}
  {{- fail "httpRoute.parentRefs must name a Gateway" }}
{{- end }}
{{- if and (.Values.tls).adminPortSecret (not (include "lorakeet.usesTls" .)) }}
  {{- fail "tls.adminPortSecret needs tls.enabled, or routers could not call each other's admin port" }}
{{- end }}
{{- /* Agents with different certificates hand no files over. This finds no pod in `helm template`. */}}
{{- if not (.Values.sources).archiveUri }}
  {{- $wanted := empty (include "lorakeet.usesTls" .) | ternary "" (include "lorakeet.tlsSecret" .) }}
  {{- $selector := include "lorakeet.selector" (list . "agent") | fromYaml }}
  {{- range $pod := (lookup "v1" "Pod" .Release.Namespace "").items }}
    {{- $labels := pick ($pod.metadata.labels | default dict) "app.kubernetes.io/name" "app.kubernetes.io/instance" "app.kubernetes.io/component" }}
    {{- $volumes := dict }}
    {{- range $pod.spec.volumes }}{{ $_ := set $volumes .name . }}{{ end }}
    {{- $present := dig "lorakeet-tls" "secret" "secretName" "" $volumes }}
    {{- $isAgent := and (deepEqual $labels $selector) (not $pod.metadata.deletionTimestamp) }}
    {{- if and $isAgent (ne $present $wanted) (hasKey (get $volumes "store" | default dict) "emptyDir") }}
      {{- $keep := empty $present | ternary "tls.enabled=false" "tls as it is" }}
      {{- fail (printf "this changes TLS, so %s could not hand over the revisions in its store, which is an emptyDir. First upgrade with %s and a store that outlives its pod, or sources.archiveUri" $pod.metadata.name $keep) }}
    {{- end }}
  {{- end }}
{{- end }}
