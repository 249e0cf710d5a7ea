{{/* A pool's values, less the keys that are for Kubernetes. */}}
{{- define "lorakeet.poolSettings" -}}
{{- $pool := deepCopy . -}}
{{- range $tier, $path := include "lorakeet.kvDisks" . | fromYaml -}}
{{- $_ := set (get $pool.kv $tier) "path" $path -}}
{{- end -}}
{{- omit $pool "image" "kind" "replicas" "autoscaled" "gpus" "runtimeClassName" "startupSeconds" "terminationGracePeriodSeconds" "maxUnavailable" "volumes" "resources" "env" "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" "podAnnotations" "podLabels" | toYaml -}}
{{- end }}

{{/* All that the operator reads. */}}
{{- define "lorakeet.settings" -}}
{{- $pools := dict -}}
{{- range $name, $pool := .Values.pools -}}
{{- $_ := set $pools $name (include "lorakeet.poolSettings" $pool | fromYaml) -}}
{{- end -}}
{{- $sources := deepCopy (.Values.sources | default dict) -}}
{{- if not (hasKey $sources "allowedPrefixes") -}}
{{- $_ := set $sources "allowedPrefixes" (list "hf://" (printf "file://%s/{namespace}/" .Values.adapterVolume.mountPath)) -}}
{{- end -}}
{{- $auth := dict "requireKeys" (not (empty (include "lorakeet.requiresKeys" .))) -}}
{{- dict "pools" $pools "sources" $sources "tenants" (.Values.tenants | default dict) "routing" (.Values.routing | default dict) "auth" $auth | toYaml -}}
{{- end }}
