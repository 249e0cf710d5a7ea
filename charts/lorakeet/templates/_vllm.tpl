{{/* A pool with `engine: vllm`. files/vllm.yaml holds what these take from the Python code. */}}

{{/* (a pool's values): not empty if it is on vLLM. */}}
{{- define "lorakeet.onVllm" -}}
{{- if eq (toString .engine) "vllm" }}yes{{ end -}}
{{- end }}

{{/* (a pool's values): its `vllm`, less the keys that are for Kubernetes. */}}
{{- define "lorakeet.vllmSettings" -}}
{{- omit (.vllm | default dict) "image" "resources" "env" | toYaml -}}
{{- end }}

{{/* (root, a pool's values): the Kubernetes keys of its `vllm`, over those of `agent.vllm`. */}}
{{- define "lorakeet.vllmValues" -}}
{{- $image := dict -}}
{{- $own := dict -}}
{{- range $layer := list (index . 0).Values.agent.vllm (index . 1).vllm | compact -}}
  {{- range $key, $value := pick $layer "resources" "env" }}{{ $_ := set $own $key $value }}{{ end -}}
  {{- range $key, $value := $layer.image }}{{ $_ := set $image $key $value }}{{ end -}}
{{- end -}}
{{- $_ := set $own "resources" (include "lorakeet.resources" $own.resources | fromYaml) -}}
{{- set $own "image" $image | toYaml -}}
{{- end }}

{{/* (a pool's settings): not empty if its vLLM gets the KV connector. */}}
{{- define "lorakeet.hasTiers" -}}
{{- $kv := .kv | default dict -}}
{{- if or (ne (toString ($kv.ram).enabled) "false") ($kv.fast).path ($kv.cold).path }}yes{{ end -}}
{{- end }}

{{/* (facts, a pool's settings, whether it has no GPU): the model, then the facts' arguments, filled in. */}}
{{- define "lorakeet.vllmArguments" -}}
{{- $facts := index . 0 -}}
{{- $pool := mergeOverwrite (deepCopy $facts.defaults) (deepCopy (index . 1)) -}}
{{- $onCpu := index . 2 -}}
{{- $rank := 0 -}}
{{- range reverse $facts.loraRanks }}{{ if ge (int .) (int $pool.maxRank) }}{{ $rank = int . }}{{ end }}{{ end -}}
{{- $device := include "lorakeet.bytes" ($pool.kv.device.size | default 0) | atoi -}}
{{- $sockets := "/run/lorakeet/sockets" -}}
{{- /* `int` makes 0 of auto. The plugin may raise these two, once it sees the model and the GPU. */ -}}
{{- $slots := int $pool.slots | default (max $facts.leastAutoSlots (add1 (int $pool.maxPinned))) -}}
{{- $seqs := int $pool.maxSeqs | default $facts.leastAutoSeqs -}}
{{- /* These are the values of server_arguments in Python. A test compares the two. */ -}}
{{- $values := dict
  "port" 8200
  "dtype" ($onCpu | ternary (replace "auto" "float32" $pool.dtype) $pool.dtype)
  "tensor_parallel_size" (int $pool.vllm.tensorParallelSize)
  "max_model_len" (int $pool.maxModelLen | default "auto")
  "max_num_seqs" (add $seqs $slots)
  "slots" $slots
  "rank" $rank
  "sockets" $sockets
  "kv_sockets" (and (include "lorakeet.hasTiers" $pool) $sockets)
  "device_bytes" ($device | default ($onCpu | ternary (int $facts.cpuDeviceBytes) 0))
-}}
{{- $arguments := concat (list $pool.model) $facts.defaultArguments $pool.vllm.extraArgs -}}
{{- range $argument := $facts.arguments -}}
  {{- range $name, $value := $values -}}
    {{- $placeholder := printf "${%s}" $name -}}
    {{- if and (not $value) (contains $placeholder $argument) }}{{ $argument = "" }}{{ end -}}
    {{- $argument = replace $placeholder (toString $value) $argument -}}
  {{- end -}}
  {{- with $argument }}{{ $arguments = append $arguments . }}{{ end -}}
{{- end -}}
{{- /* Kubernetes expands $(NAME), and reads $$ as $. */ -}}
{{- $escaped := list -}}
{{- range $arguments }}{{ $escaped = append $escaped (replace "$" "$$" .) }}{{ end -}}
{{- toYaml $escaped -}}
{{- end }}

{{/* (facts, agent values, a pool's settings). The last of each name wins: a server-side apply refuses two. */}}
{{- define "lorakeet.vllmEnv" -}}
{{- $own := index . 1 -}}
{{- /* These three are for a variable of the pool that refers to them. */ -}}
{{- $all := include "lorakeet.podEnv" . | fromYamlArray -}}
{{- $all = append $all (dict "name" "NODE_NAME" "valueFrom" (dict "fieldRef" (dict "fieldPath" "spec.nodeName"))) -}}
{{- /* Every compiler's cache is below HOME or /tmp. The user id has no name in the image. */ -}}
{{- range $name, $value := dict "HOME" "/tmp" "USER" "lorakeet" "HF_HOME" "/mnt/model" -}}
  {{- $all = append $all (dict "name" $name "value" $value) -}}
{{- end -}}
{{- $all = concat $all ($own.env | default list) ($own.vllm.env | default list) -}}
{{- /* These are the values of sizing_environment in Python. */ -}}
{{- $pool := index . 2 -}}
{{- $sizing := (index . 0).sizing -}}
{{- $memory := include "lorakeet.bytes" (($pool.adapters).deviceSize | default 0) | atoi | default "auto" -}}
{{- $sizes := dict
  $sizing.slotMemory (int $pool.slots | empty | ternary (toString $memory) "")
  $sizing.moreSeqs (int $pool.maxSeqs | empty | ternary (toString $sizing.moreAutoSeqs) "")
  $sizing.hostMemory (include "lorakeet.vllmMemory" $own)
-}}
{{- range $name, $value := merge $sizes (index . 0).environment -}}
  {{- $all = append $all (dict "name" $name "value" $value) -}}
{{- end -}}
{{- $seen := dict -}}
{{- $kept := list -}}
{{- range reverse $all -}}
  {{- if not (hasKey $seen (toString .name)) }}{{ $kept = prepend $kept . }}{{ end -}}
  {{- $_ := set $seen (toString .name) true -}}
{{- end -}}
{{- toYaml $kept -}}
{{- end }}

{{/* (root, the arguments of files/vllm_probe.py after its URL). */}}
{{- define "lorakeet.vllmProbe" -}}
{{- $script := (index . 0).Files.Get "files/vllm_probe.py" -}}
exec:
  command:
    {{- concat (list "python3" "-ISc" $script "http://127.0.0.1:8200/health") (rest .) | toYaml | nindent 4 }}
timeoutSeconds: 10
{{- end }}

{{/*
(root, a pool's values, agent values). The first copies the connector out of the agent's image. The
second is vLLM, which as a sidecar stops only after the agent has drained.
*/}}
{{- define "lorakeet.vllmContainers" -}}
{{- $root := index . 0 -}}
{{- $own := index . 2 -}}
{{- $facts := $root.Files.Get "files/vllm.yaml" | fromYaml -}}
{{- $settings := include "lorakeet.poolSettings" . | fromYaml -}}
- name: connector
  {{- include "lorakeet.container" (list $root $own.image $own.resources) | nindent 2 }}
  command: [lorakeet, connector, /run/lorakeet]
  volumeMounts:
    - {name: lorakeet-shared, mountPath: /run/lorakeet}
- name: vllm
  restartPolicy: Always
  {{- include "lorakeet.container" (list $root $own.vllm.image $own.vllm.resources) | nindent 2 }}
  workingDir: /tmp
  {{- /* A shell can add to a PYTHONPATH that the image sets, which `env` would replace. */}}
  command:
    - sh
    - -c
    - rm -f /run/lorakeet/hung; export PYTHONPATH="/run/lorakeet${PYTHONPATH:+:$PYTHONPATH}"; exec vllm serve "$@"
    - sh
  args:
    {{- include "lorakeet.vllmArguments" (list $facts $settings (include "lorakeet.asksForGpu" $own.vllm | empty)) | nindent 4 }}
  env:
    {{- include "lorakeet.vllmEnv" (list $facts $own $settings) | nindent 4 }}
  startupProbe:
    {{- include "lorakeet.vllmProbe" (list $root) | nindent 4 }}
    periodSeconds: 5
    failureThreshold: {{ div (add $own.startupSeconds 4) 5 }}
  livenessProbe:
    {{- include "lorakeet.vllmProbe" (list $root "/run/lorakeet/hung" "/tmp" (int $own.startupSeconds | toString)) | nindent 4 }}
    failureThreshold: 6
    {{- /* A hung vLLM may ignore SIGTERM, and would get the pod's whole grace period. */}}
    terminationGracePeriodSeconds: 10
  volumeMounts:
    - {name: lorakeet-shared, mountPath: /run/lorakeet}
    - {name: lorakeet-vllm-tmp, mountPath: /tmp}
    - {name: lorakeet-vllm-shm, mountPath: /dev/shm}
    {{- range $volume, $_ := $own.volumes }}
    - {name: {{ $volume | quote }}, mountPath: {{ printf "/mnt/%s" $volume | quote }}{{ if eq $volume "store" }}, readOnly: true{{ end }}}
    {{- end }}
{{- end }}

{{/* (a pool's values, agent values). Each rank compiles into /tmp, and /dev/shm is part of vLLM's memory. */}}
{{- define "lorakeet.vllmVolumes" -}}
- {name: lorakeet-shared, emptyDir: {sizeLimit: 256Mi}}
- {name: lorakeet-vllm-tmp, emptyDir: {sizeLimit: {{ mul 32 (include "lorakeet.vllmRanks" .) }}Gi}}
- {name: lorakeet-vllm-shm, emptyDir: {medium: Memory, sizeLimit: {{ include "lorakeet.vllmMemory" (index . 1) | quote }}}}
{{- end }}

{{/* (where, values, their defaults, why): fails at the first value that is not its default. */}}
{{- define "lorakeet.refuseChanges" -}}
{{- range $key, $value := index . 1 -}}
  {{- $default := get (index $ 2) $key -}}
  {{- if ne (toJson $value) (toJson $default) -}}
    {{- fail (printf "%s.%s is refused: %s" (index $ 0) $key (index $ 3)) -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{/* (where, facts, a pool's values, agent values): fails at what its tiers cannot run with. */}}
{{- define "lorakeet.checkTiers" -}}
{{- $at := index . 0 -}}
{{- $pool := index . 2 -}}
{{- $own := index . 3 -}}
{{- $flags := ($pool.vllm).extraArgs | default list | join " " | replace "_" "-" -}}
{{- range include "lorakeet.vllmEnv" (list (index . 1) $own $pool) | fromYamlArray -}}
  {{- if and (eq (toString .name) "PYTORCH_CUDA_ALLOC_CONF") (contains "expandable_segments:True" (toString .value)) -}}
    {{- if not (regexMatch "--enable-(cumem|sleep)" $flags) -}}
      {{- fail (printf "%s: vLLM takes no KV connector with expandable_segments:True: drop that from PYTORCH_CUDA_ALLOC_CONF, or add --enable-cumem-allocator to vllm.extraArgs" $at) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- if contains "--use-replayssm" $flags -}}
  {{- fail (printf "%s: vLLM takes no KV connector with --use-replayssm: drop that, or set kv.ram.enabled: false" $at) -}}
{{- end -}}
{{- end }}

{{/* (root, a pool's name, its values): fails at what its engine would refuse or ignore. */}}
{{- define "lorakeet.checkEngine" -}}
{{- $root := index . 0 -}}
{{- $at := printf "pools.%s" (index . 1) -}}
{{- $pool := index . 2 -}}
{{- $facts := $root.Files.Get "files/vllm.yaml" | fromYaml -}}
{{- $defaults := $facts.defaults -}}
{{- $gpus := dig "gpus" $root.Values.agent.gpus $pool | int -}}
{{- $vllm := include "lorakeet.vllmSettings" $pool | fromYaml -}}
{{- $container := include "lorakeet.vllmValues" (list $root $pool) | fromYaml -}}
{{- $own := include "lorakeet.agentValues" (list $root $pool) | fromYaml -}}
{{- range $own.shortfalls -}}
  {{- with .limits }}{{ fail (printf "%s: %s. Raise the limit, or lower a size" $at .) }}{{ end -}}
{{- end -}}
{{- if not (include "lorakeet.onVllm" $pool) -}}
  {{- $common := include "lorakeet.vllmValues" (list $root dict) | fromYaml -}}
  {{- include "lorakeet.refuseChanges" (list (printf "%s.vllm" $at) (merge $vllm $container) (merge $common $defaults.vllm) "it needs engine: vllm") -}}
  {{- if gt $gpus 1 -}}
    {{- fail (printf "%s has gpus: %d, but an agent on torch uses one: add replicas, or set engine: vllm" $at $gpus) -}}
  {{- end -}}
{{- else -}}
  {{- include "lorakeet.refuseChanges" (list $at (pick $pool "kernels") $defaults "vLLM has no such setting") -}}
  {{- $highest := last $facts.loraRanks | int -}}
  {{- if gt (int $pool.maxRank) $highest -}}
    {{- fail (printf "%s.maxRank is at most %d on vLLM" $at $highest) -}}
  {{- end -}}
  {{- include "lorakeet.refuseChanges" (list (printf "%s.vllm" $at) (pick $vllm "url" "eventsUrl" "replayUrl" "python") dict "the chart runs vllm.image in each agent's pod") -}}
  {{- range $vllm.extraArgs -}}
    {{- /* As check_argument reads it. */ -}}
    {{- $flag := regexFind "^-[^=. ]*" . -}}
    {{- $name := regexReplaceAll "^-+(no-)?" (replace "_" "-" $flag) "" -}}
    {{- range $whole, $why := $facts.refusedArguments -}}
      {{- if and $name (hasPrefix $name $whole) (not (has $name $facts.wholeNames)) -}}
        {{- fail (printf "%s.vllm.extraArgs: '%s' is refused: %s" $at $flag $why) -}}
      {{- end -}}
    {{- end -}}
  {{- end -}}
  {{- range $container.env -}}
    {{- if hasKey $facts.environment (toString .name) -}}
      {{- fail (printf "%s.vllm.env: %s is refused: the chart sets it" $at .name) -}}
    {{- end -}}
  {{- end -}}
  {{- if not $container.image.tag }}{{ fail (printf "%s.vllm.image needs a tag" $at) }}{{ end -}}
  {{- if and (eq (toString $pool.dtype) "float32") (include "lorakeet.asksForGpu" $own.vllm) -}}
    {{- fail (printf "%s.%s" $at $facts.noFloat32) -}}
  {{- end -}}
  {{- if include "lorakeet.hasTiers" (include "lorakeet.poolSettings" (list $root $pool) | fromYaml) -}}
    {{- include "lorakeet.checkTiers" (list $at $facts $pool $own) -}}
  {{- end -}}
  {{- $split := int $vllm.tensorParallelSize -}}
  {{- if and (gt $gpus 1) (lt $gpus $split) -}}
    {{- fail (printf "%s has gpus: %d, but vllm.tensorParallelSize needs %d" $at $gpus $split) -}}
  {{- end -}}
{{- end -}}
{{- end }}
