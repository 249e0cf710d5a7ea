{{/*
The limits of an agent's emptyDirs. The kubelet evicts a pod that passes one, and reserves nothing
for it. So a limit is well above all that can rightly be there, and only sizes that are set are requested.
*/}}

{{/*
(facts, a pool's values, agent values, its KV disks): changes the agent values in place. Each emptyDir gets
a limit, `sizes` the most that a KV disk on one may be raised to, and the agent a storage request.
*/}}
{{- define "lorakeet.sizeScratch" -}}
{{- $facts := index . 0 -}}
{{- $pool := index . 1 -}}
{{- $own := index . 2 -}}
{{- $ranks := include "lorakeet.vllmRanks" (list $pool $own) | atoi -}}
{{- $diskSize := ($pool.adapters).diskSize -}}
{{- /* Each use has its volume, the size that is set, and the most that it can come to. */ -}}
{{- /* A restart may download a newer model beside the old. No model that a GPU can run has 1Ti of files. */ -}}
{{- $model := mul 2 (include "lorakeet.mebibytes" $own.modelSize) | default (mul $ranks 1048576) -}}
{{- $uses := list (dict "volume" "model" "set" $own.modelSize "most" $model) -}}
{{- /* On vLLM, each adapter in a slot has a second file. */ -}}
{{- $store := mul 2 (include "lorakeet.mebibytes" ($diskSize | default $facts.diskSize)) -}}
{{- $uses = append $uses (dict "volume" "store" "set" $diskSize "most" $store) -}}
{{- $uses = append $uses (dict "volume" "lorakeet-tmp" "most" 4096) -}}
{{- $volumes := merge (dict "lorakeet-tmp" dict) (deepCopy $own.volumes) -}}
{{- $limits := dict -}}
{{- range $name, $source := $volumes -}}
  {{- if and (or (empty $source) (hasKey $source "emptyDir")) (not ($source.emptyDir).sizeLimit) -}}
    {{- $_ := set $limits $name 0 -}}
  {{- end -}}
{{- end -}}
{{- range index . 3 -}}
  {{- $volume := get $own.kvMounts .path | default (eq .path "/tmp" | ternary "lorakeet-tmp" (regexFind "^/mnt/[^/]+" .path | base)) -}}
  {{- $disk := get ($pool.kv | default dict) .tier | default dict -}}
  {{- $size := include "lorakeet.mebibytes" ($disk.size | default (get $facts.defaults.kv .tier).size) -}}
  {{- $most := include "lorakeet.mebibytes" $disk.maxSize | atoi | default (mul 2 $size) -}}
  {{- $uses = append $uses (dict "volume" $volume "set" (and .isOn $disk.size) "most" $most) -}}
  {{- if and (hasKey $limits $volume) (not $disk.maxSize) -}}
    {{- $_ := merge $own.sizes (dict "kv" (dict .tier (dict "maxSize" (include "lorakeet.fromMebibytes" $most)))) -}}
  {{- end -}}
{{- end -}}
{{- /* Logs and compiled kernels. */ -}}
{{- $request := 1024 -}}
{{- range $uses -}}
  {{- if hasKey $limits .volume -}}
    {{- $_ := set $limits .volume (add (get $limits .volume) .most) -}}
  {{- end -}}
  {{- $source := get $volumes .volume -}}
  {{- if and (or (empty $source) (hasKey $source "emptyDir")) (not ($source.emptyDir).medium) -}}
    {{- $request = add $request (include "lorakeet.mebibytes" .set) -}}
  {{- end -}}
{{- end -}}
{{- range $name, $most := $limits -}}
  {{- /* A volume of no known use may hold a model. A quarter more is for files on their way in or out. */ -}}
  {{- $most = $most | default $model -}}
  {{- $limit := include "lorakeet.fromMebibytes" (add $most (div $most 4) 1024) -}}
  {{- $emptyDir := (get $volumes $name).emptyDir | default dict -}}
  {{- $_ := set $volumes $name (dict "emptyDir" (set $emptyDir "sizeLimit" $limit)) -}}
{{- end -}}
{{- $_ := set $own "tmp" (get $volumes "lorakeet-tmp") -}}
{{- $_ = set $own "volumes" (omit $volumes "lorakeet-tmp") -}}
{{- if not (get (($own.resources).limits | default dict) "ephemeral-storage") -}}
  {{- include "lorakeet.setRequest" (list $own "ephemeral-storage" (include "lorakeet.fromMebibytes" $request)) -}}
{{- end -}}
{{- end }}
