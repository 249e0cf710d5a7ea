{{/* (root, a pool's values): those values, less the keys that are for Kubernetes. */}}
{{- define "lorakeet.poolSettings" -}}
{{- $pool := deepCopy (index . 1) -}}
{{- range include "lorakeet.kvDisks" . | fromYamlArray -}}
{{- $kv := $pool.kv | default dict -}}
{{- $disk := set (get $kv .tier | default dict) "path" .path -}}
{{- if not .isOn }}{{ $_ := set $disk "enabled" false }}{{ end -}}
{{- $_ := set $pool "kv" (set $kv .tier $disk) -}}
{{- end -}}
{{- $_ := unset $pool "vllm" -}}
{{- with include "lorakeet.vllmSettings" (index . 1) | fromYaml }}{{ $_ := set $pool "vllm" . }}{{ end -}}
{{- omit $pool "image" "kind" "replicas" "autoscaled" "gpus" "runtimeClassName" "startupSeconds" "terminationGracePeriodSeconds" "maxUnavailable" "volumes" "resources" "env" "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" "podAnnotations" "podLabels" | toYaml -}}
{{- end }}

{{/* All that the operator reads. */}}
{{- define "lorakeet.settings" -}}
{{- $pools := dict -}}
{{- range $name, $pool := .Values.pools -}}
{{- $_ := set $pools $name (include "lorakeet.poolSettings" (list $ $pool) | fromYaml) -}}
{{- end -}}
{{- $sources := deepCopy (.Values.sources | default dict) -}}
{{- if not (hasKey $sources "allowedPrefixes") -}}
{{- $_ := set $sources "allowedPrefixes" (list "hf://" (printf "file://%s/{namespace}/" .Values.adapterVolume.mountPath)) -}}
{{- end -}}
{{- $auth := dict "requireKeys" (not (empty (include "lorakeet.requiresKeys" .))) -}}
{{- dict "pools" $pools "sources" $sources "tenants" (.Values.tenants | default dict) "routing" (.Values.routing | default dict) "auth" $auth | toYaml -}}
{{- end }}
