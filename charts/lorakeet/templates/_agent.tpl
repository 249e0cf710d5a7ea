{{/* (root, a pool's values): its Kubernetes keys, over those of `agent`, with what follows from its sizes. */}}
{{- define "lorakeet.agentValues" -}}
{{- $common := (index . 0).Values.agent -}}
{{- $pool := index . 1 -}}
{{- $own := dict -}}
{{- $image := dict -}}
{{- $volumes := dict "model" (dict "emptyDir" dict) -}}
{{- range $layer := list $common $pool -}}
  {{- range $key, $value := $layer }}{{ $_ := set $own $key $value }}{{ end -}}
  {{- range $key, $value := $layer.image }}{{ $_ := set $image $key $value }}{{ end -}}
  {{- range $key, $value := $layer.volumes }}{{ $_ := set $volumes $key $value }}{{ end -}}
{{- end -}}
{{- if not (hasKey $volumes "store") -}}
  {{- $_ := set $volumes "store" (include "lorakeet.defaultStore" (list (index . 0) $own.kind $pool) | fromYaml) -}}
{{- end -}}
{{- /* A KV disk whose path is on no volume gets the one that is named after it. */ -}}
{{- $kvMounts := dict -}}
{{- range $disk := include "lorakeet.kvDisks" . | fromYamlArray -}}
  {{- $tier := $disk.tier -}}
  {{- $path := $disk.path -}}
  {{- $under := regexFind "^/mnt/[^/]+" $path | trimPrefix "/mnt/" -}}
  {{- if not (or (hasKey $volumes $under) (hasKey $kvMounts $path) (eq $path "/tmp")) -}}
    {{- $_ := set $volumes $tier (get $volumes $tier | default (dict "emptyDir" dict)) -}}
    {{- if ne $under $tier }}{{ $_ := set $kvMounts $path $tier }}{{ end -}}
  {{- end -}}
{{- end -}}
{{- $_ := set $own "kvMounts" $kvMounts -}}
{{- $_ = set $own "image" $image -}}
{{- $_ = set $own "resources" (include "lorakeet.resources" $own.resources | fromYaml) -}}
{{- range $key := list "startupSeconds" "terminationGracePeriodSeconds" -}}
  {{- $_ = set $own $key (include "lorakeet.seconds" (get $own $key) | int) -}}
{{- end -}}
{{- $_ = set $own "volumes" (include "lorakeet.volumes" $volumes | fromYaml) -}}
{{- $gpuUser := $own -}}
{{- if include "lorakeet.onVllm" $pool -}}
  {{- $gpuUser = include "lorakeet.vllmValues" . | fromYaml -}}
  {{- $_ = set $own "vllm" $gpuUser -}}
  {{- if eq (int $own.gpus) 1 }}{{ $_ = set $own "gpus" (dig "vllm" "tensorParallelSize" 1 $pool) }}{{ end -}}
  {{- $resources := deepCopy ($own.resources | default dict) -}}
  {{- range pick $resources "requests" "limits" }}{{ $_ = unset (. | default dict) "nvidia.com/gpu" }}{{ end -}}
  {{- $_ = set $own "resources" $resources -}}
  {{- /* EKS would otherwise give the agent's cloud role to every container. */ -}}
  {{- $skip := dict "eks.amazonaws.com/skip-containers" "vllm" -}}
  {{- $_ = set $own "podAnnotations" (mergeOverwrite $skip ($own.podAnnotations | default dict)) -}}
{{- end -}}
{{- if $own.gpus -}}
  {{- $gpu := dict "limits" (dict "nvidia.com/gpu" (int $own.gpus)) -}}
  {{- $_ = set $gpuUser "resources" (merge $gpu (deepCopy ($gpuUser.resources | default dict))) -}}
  {{- $toleration := dict "key" "nvidia.com/gpu" "operator" "Exists" "effect" "NoSchedule" -}}
  {{- $_ = set $own "tolerations" (append ($own.tolerations | default list) $toleration) -}}
{{- end -}}
{{- $facts := (index . 0).Files.Get "files/vllm.yaml" | fromYaml -}}
{{- $sizing := list $facts $pool $own (include "lorakeet.kvDisks" . | fromYamlArray) -}}
{{- $_ = set $own "sizes" dict -}}
{{- $_ = set $own "shortfalls" list -}}
{{- include "lorakeet.sizeMemory" $sizing -}}
{{- include "lorakeet.sizeScratch" $sizing -}}
{{- toYaml $own -}}
{{- end }}

{{/*
(root, a pool's values): the tier, path and switch of each KV disk that is on, or could be switched
on live. Those that are on come first, so that one that is off never takes their path's volume.
*/}}
{{- define "lorakeet.kvDisks" -}}
{{- $pool := index . 1 -}}
{{- $volumes := keys ((index . 0).Values.agent.volumes | default dict) ($pool.volumes | default dict) -}}
{{- $on := list -}}
{{- $off := list -}}
{{- range $tier := list "fast" "cold" -}}
  {{- $disk := get ($pool.kv | default dict) $tier | default dict -}}
  {{- $path := $disk.path | default (printf "/mnt/%s" $tier) | clean -}}
  {{- $isAbsolute := regexMatch "^/." $path -}}
  {{- if or $disk.enabled (and $disk.path (not (kindIs "bool" $disk.enabled))) -}}
    {{- if not $isAbsolute -}}
      {{- fail (printf "kv.%s.path must be an absolute path to a folder below /" $tier) -}}
    {{- end -}}
    {{- $on = append $on (dict "tier" $tier "path" $path "isOn" true) -}}
  {{- else if and $isAbsolute (or $disk.path (has $tier $volumes)) -}}
    {{- $off = append $off (dict "tier" $tier "path" $path "isOn" false) -}}
  {{- end -}}
{{- end -}}
{{- concat $on $off | toYaml -}}
{{- end }}

{{/*
(root, a pool's kind, its values): the volume for a store that is not named. It may hold the only
copy of a revision, so it outlives its pod where it can. It has a quarter more than adapters.diskSize.
*/}}
{{- define "lorakeet.defaultStore" -}}
{{- if eq (index . 1) "StatefulSet" -}}
  {{- $facts := (index . 0).Files.Get "files/vllm.yaml" | fromYaml -}}
  {{- $diskSize := get ((index . 2).adapters | default dict) "diskSize" | default $facts.diskSize -}}
  {{- $gibibytes := divf (include "lorakeet.bytes" $diskSize) 1073741824 | mulf 1.25 | ceil | int -}}
claim: {size: {{ max $gibibytes 25 }}Gi}
{{- else -}}
emptyDir: {}
{{- end -}}
{{- end }}

{{/* (a pool's Kubernetes keys, or its vLLM's): not empty if their container gets a GPU, or a MIG slice of one. */}}
{{- define "lorakeet.asksForGpu" -}}
{{- range $resource, $count := (.resources | default dict).limits -}}
  {{- if and (hasPrefix "nvidia.com/" $resource) (ne (toString $count) "0") }}yes{{ end -}}
{{- end -}}
{{- end }}

{{- define "lorakeet.claimSpec" -}}
{{- range $key, $_ := omit . "size" "storageClassName" }}
{{- fail (printf "a volume's claim takes size and storageClassName, not %s" $key) }}
{{- end -}}
accessModes: [ReadWriteOnce]
resources:
  requests:
    storage: {{ required "a volume's claim needs a size" .size | include "lorakeet.quantity" | quote }}
{{- if hasKey . "storageClassName" }}
storageClassName: {{ .storageClassName | quote }}
{{- end }}
{{- end }}
