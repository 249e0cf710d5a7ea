{{/*
How a pod's memory and its sizes follow from each other. docs/guides/memory.md explains it to users.

A container's memory is a list of parts, in MiB. Each has a `name`, and takes between `least` and
`most`. The two are equal for a size that the user set. A part with `isSetting` is named by its key.
*/}}

{{/* (a size, or nothing): its MiB, rounded up. */}}
{{- define "lorakeet.mebibytes" -}}
{{- div (add (include "lorakeet.bytes" (. | default 0)) 1048575) 1048576 -}}
{{- end }}

{{/* (MiB): as a Kubernetes quantity, which is also a size in the settings. */}}
{{- define "lorakeet.fromMebibytes" -}}
{{- if mod . 1024 }}{{ int64 . }}Mi{{ else }}{{ div . 1024 }}Gi{{ end -}}
{{- end }}

{{/* (a setting's key, its value or nothing, its default, the least MiB that is of use): its part. */}}
{{- define "lorakeet.settingPart" -}}
{{- $isSet := not (kindIs "invalid" (index . 1)) -}}
{{- $most := include "lorakeet.mebibytes" ($isSet | ternary (index . 1) (index . 2)) | atoi -}}
{{- $least := $isSet | ternary $most (min $most (index . 3)) -}}
{{- dict "name" (index . 0) "isSetting" true "least" $least "most" $most | toJson -}}
{{- end }}

{{/* (facts, a pool's values, agent values, whether weights become float32): what a CPU holds in place of a GPU. */}}
{{- define "lorakeet.cpuParts" -}}
{{- /* vLLM takes a size of 0 for none. */ -}}
{{- $size := (((index . 1).kv).device).size | default nil -}}
{{- $weights := mul (include "lorakeet.mebibytes" (index . 2).modelSize) (index . 3 | ternary 2 1) -}}
- {name: the weights (modelSize), least: {{ $weights }}, most: {{ $weights | default 1024 }}}
- {{ include "lorakeet.settingPart" (list "kv.device.size" $size (index . 0).cpuDeviceBytes 64) }}
{{- end }}

{{/* (facts, a pool's values, agent values, how many KV disks are on): the parts of the agent's container. */}}
{{- define "lorakeet.agentParts" -}}
{{- $facts := index . 0 -}}
{{- $pool := index . 1 -}}
{{- $own := index . 2 -}}
{{- $disks := index . 3 -}}
{{- $ram := ($pool.kv).ram | default dict -}}
{{- $hasRam := ne (toString $ram.enabled) "false" -}}
{{- $adapters := $pool.adapters | default dict -}}
{{- $hasGpu := include "lorakeet.asksForGpu" $own -}}
{{- /* Python, torch, the tokenizer, remembered keys, last blocks and read plans. CUDA brings its libraries. */ -}}
- {name: the agent itself, least: 512, most: {{ empty $hasGpu | ternary 1024 2048 }}}
{{- if not (or $hasGpu (include "lorakeet.onVllm" $pool)) }}
{{ include "lorakeet.cpuParts" (list $facts $pool $own (eq (toString $pool.kernels) "torch")) }}
{{- /* By default, adapters that are in use may take as much again as those that are cached. */}}
- {{ include "lorakeet.settingPart" (list "adapters.deviceSize" $adapters.deviceSize ($adapters.ramSize | default $facts.adapterRamSize) 32) }}
{{- end }}
- {{ include "lorakeet.settingPart" (list "adapters.ramSize" $adapters.ramSize $facts.adapterRamSize 32) }}
{{- if $hasRam }}
- {{ include "lorakeet.settingPart" (list "kv.ram.size" $ram.size $facts.defaults.kv.ram.size 32) }}
{{- end }}
{{- if or $hasRam $disks }}
{{- /* Each disk has a queue, and restores have one. They shrink by themselves when memory is short. */}}
- {name: KV on its way, least: 0, most: {{ mul (add1 $disks) (include "lorakeet.mebibytes" $facts.queueBytes) }}}
{{- end }}
{{- /* This is the room for worker processes, and for an adapter while it is read. */}}
- {{ include "lorakeet.settingPart" (list "kv.ram.freeFloor" $ram.freeFloor $facts.defaults.kv.ram.freeFloor 128) }}
{{- end }}

{{/* (a pool's values, agent values): how many processes vLLM splits the model over. */}}
{{- define "lorakeet.vllmRanks" -}}
{{- max 1 (index . 1).gpus (dig "vllm" "tensorParallelSize" 1 (index . 0)) -}}
{{- end }}

{{/* (facts, a pool's values, agent values): the parts of vLLM's container. Each rank has all of them. */}}
{{- define "lorakeet.vllmParts" -}}
{{- $facts := index . 0 -}}
{{- $pool := index . 1 -}}
{{- $own := index . 2 -}}
{{- $onCpu := empty (include "lorakeet.asksForGpu" $own.vllm) -}}
{{- $slots := include "lorakeet.mebibytes" ($pool.adapters).deviceSize | atoi -}}
- {name: vLLM itself, least: 512, most: {{ include "lorakeet.mebibytes" $facts.sizing.rankBytes }}}
{{- /* vLLM keeps a copy of each slot in RAM. With no size, the plugin fits the slots to what this gets. */}}
- name: the slots (adapters.deviceSize)
  least: {{ $slots }}
  most: {{ mul $slots ($onCpu | ternary 2 1) | default ($onCpu | ternary 1024 8192) }}
{{- if $onCpu }}
{{ include "lorakeet.cpuParts" (list $facts $pool $own (not (has $pool.dtype (list "bfloat16" "float16")))) }}
{{- end }}
{{- end }}

{{/*
(a container's parts, its resources, their key, how many copies of the parts it has). Returns `sizes`,
the settings that must be below their defaults; `request`; and, if the parts cannot fit, `shortfall`.

All parts shrink by the same share of what they can give, until they fit the limit. With no limit
they aim at the request, but only the RAM tier is changed, since the other sizes bound what is served.
*/}}
{{- define "lorakeet.fitMemory" -}}
{{- $parts := index . 0 -}}
{{- $resources := index . 1 | default dict -}}
{{- $copies := index . 3 -}}
{{- $bound := empty ($resources.limits).memory | ternary "requests" "limits" -}}
{{- $given := (get $resources $bound | default dict).memory -}}
{{- $least := 0 -}}
{{- $most := 0 -}}
{{- $names := list -}}
{{- range $part := $parts -}}
  {{- if and (eq $bound "requests") .isSetting (not (hasPrefix "kv.ram." .name)) -}}
    {{- $_ := set . "least" .most -}}
  {{- end -}}
  {{- $least = add $least .least -}}
  {{- $most = add $most .most -}}
  {{- with .least }}{{ $names = append $names (printf "%s for %s" (include "lorakeet.fromMebibytes" .) $part.name) }}{{ end -}}
{{- end -}}
{{- $room := $most -}}
{{- with $given }}{{ $room = min $most (div (include "lorakeet.bytes" .) (mul 1048576 $copies)) }}{{ end -}}
{{- $fit := dict "request" (include "lorakeet.fromMebibytes" (mul $room $copies)) "sizes" dict -}}
{{- if lt $room $least -}}
  {{- $total := include "lorakeet.fromMebibytes" (mul $least $copies) -}}
  {{- $each := eq $copies 1 | ternary "" (printf "on each of %d ranks, " $copies) -}}
  {{- $text := printf "%s.%s.memory is %v, and must hold at least %s: %s%s" (index . 2) $bound $given $total $each (join ", " $names) -}}
  {{- $_ := set $fit "shortfall" (dict $bound $text) -}}
{{- end -}}
{{- range $parts -}}
  {{- if and .isSetting (lt $room $most) (lt .least .most) (or (eq $bound "limits") (eq .name "kv.ram.size")) -}}
    {{- $size := add .least (div (mul (sub .most .least) (max 0 (sub $room $least))) (sub $most $least)) -}}
    {{- $tree := include "lorakeet.fromMebibytes" $size -}}
    {{- range splitList "." .name | reverse }}{{ $tree = dict . $tree }}{{ end -}}
    {{- $_ := merge $fit.sizes $tree -}}
  {{- end -}}
{{- end -}}
{{- toYaml $fit -}}
{{- end }}

{{/* (the keys of a container, a resource, an amount): sets its request, unless the user has settled it. */}}
{{- define "lorakeet.setRequest" -}}
{{- $resources := deepCopy ((index . 0).resources | default dict) -}}
{{- $name := index . 1 -}}
{{- /* Limits alone are also the requests, which is how a pod asks for the Guaranteed class. */ -}}
{{- if or $resources.requests (not (get ($resources.limits | default dict) $name)) -}}
  {{- $requests := $resources.requests | default dict -}}
  {{- $_ := set $resources "requests" (set $requests $name (get $requests $name | default (index . 2))) -}}
{{- end -}}
{{- $_ := set (index . 0) "resources" $resources -}}
{{- end }}

{{/*
(facts, a pool's values, agent values, its KV disks): changes the agent values in place. Their
containers get memory requests, `sizes` the settings that follow, and `shortfalls` what does not fit.
*/}}
{{- define "lorakeet.sizeMemory" -}}
{{- $pool := index . 1 -}}
{{- $own := index . 2 -}}
{{- $disks := 0 -}}
{{- range index . 3 }}{{ if .isOn }}{{ $disks = add1 $disks }}{{ end }}{{ end -}}
{{- $containers := list (list $own "resources" 1 (include "lorakeet.agentParts" (list (index . 0) $pool $own $disks))) -}}
{{- if include "lorakeet.onVllm" $pool -}}
  {{- $ranks := include "lorakeet.vllmRanks" (list $pool $own) | atoi -}}
  {{- $containers = append $containers (list $own.vllm "vllm.resources" $ranks (include "lorakeet.vllmParts" .)) -}}
{{- end -}}
{{- range $containers -}}
  {{- $keys := index . 0 -}}
  {{- $fit := include "lorakeet.fitMemory" (list (index . 3 | fromYamlArray) $keys.resources (index . 1) (index . 2)) | fromYaml -}}
  {{- include "lorakeet.setRequest" (list $keys "memory" $fit.request) -}}
  {{- $_ := merge $own.sizes $fit.sizes -}}
  {{- with $fit.shortfall }}{{ $_ = set $own "shortfalls" (append $own.shortfalls .) }}{{ end -}}
{{- end -}}
{{- end }}

{{/* (agent values): the memory that vLLM's container can count on. */}}
{{- define "lorakeet.vllmMemory" -}}
{{- include "lorakeet.bytes" ((.vllm.resources.requests).memory | default (.vllm.resources.limits).memory) -}}
{{- end }}

{{/* (root): a warning for each request that is too small. A limit that is too small is refused. */}}
{{- define "lorakeet.memoryWarnings" -}}
{{- range $name, $pool := .Values.pools -}}
  {{- range (include "lorakeet.agentValues" (list $ $pool) | fromYaml).shortfalls -}}
Warning: pools.{{ $name }}: {{ .requests }}.
Its pods may be evicted. Leave the request out, and the chart derives one.

{{ end -}}
{{- end -}}
{{- end }}
