{{/* (root, a pool's values): those values, less the keys that are for Kubernetes. */}}
{{- define "lorakeet.poolSettings" -}}
{{- $pool := deepCopy (index . 1) -}}
{{- range include "lorakeet.kvDisks" . | fromYamlArray -}}
{{- $kv := $pool.kv | default dict -}}
{{- $disk := set (get $kv .tier | default dict) "path" .path -}}
{{- if not .isOn }}{{ $_ := set $disk "enabled" false }}{{ end -}}
{{- $_ := set $pool "kv" (set $kv .tier $disk) -}}
{{- end -}}
{{- $pool = mergeOverwrite (omit $pool "modelSize") (include "lorakeet.agentValues" . | fromYaml).sizes -}}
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

{{/* (a value): its text. toString would give a large number an exponent. */}}
{{- define "lorakeet.scalarText" -}}
{{- kindIs "string" . | ternary . (toJson .) | trim -}}
{{- end }}

{{/* (its key or nothing, a value, "size" or "duration"): fails unless the value is one. */}}
{{- define "lorakeet.checkSpelling" -}}
{{- $spellings := include (printf "lorakeet.%sSpellings" (index . 2)) . | fromJson -}}
{{- $text := include "lorakeet.scalarText" (index . 1) -}}
{{- if not (regexMatch $spellings.pattern $text) -}}
  {{- fail (list (index . 0) (printf "'%s' %s" $text $spellings.fault) | compact | join ": ") -}}
{{- end -}}
{{- end }}

{{/* (a size): its bytes, as parse_size gives them. A float would round, so this uses integers. */}}
{{- define "lorakeet.bytes" -}}
{{- include "lorakeet.checkSpelling" (list "" . "size") -}}
{{- $spellings := include "lorakeet.sizeSpellings" . | fromJson -}}
{{- $text := include "lorakeet.scalarText" . -}}
{{- $number := regexReplaceAll $spellings.pattern $text "${1}" | lower -}}
{{- $unit := regexReplaceAll $spellings.pattern $text "${2}" | get $spellings.units | int64 -}}
{{- if ge (mulf $number $unit) 9e18 }}{{ fail (printf "%s is too large a size" $text) }}{{ end -}}
{{- $parts := split "e" $number -}}
{{- $halves := split "." $parts._0 -}}
{{- $shift := $parts._1 | default "0" | atoi -}}
{{- $digits := printf "%s%s%s" $halves._0 ($halves._1 | default "") (repeat $shift "0") -}}
{{- $point := add (len $halves._0) $shift | int -}}
{{- $carry := 0 -}}
{{- range substr $point (len $digits) $digits | splitList "" | reverse -}}
  {{- /* (digit * unit + carry) / 10, in two parts so that Ei does not overflow. */ -}}
  {{- $carry = add (mul . (div $unit 10)) (div (add (mul . (mod $unit 10)) $carry) 10) -}}
{{- end -}}
{{- add (mul (substr 0 $point $digits | atoi) $unit) $carry -}}
{{- end }}

{{/* (a size): as a Kubernetes quantity. */}}
{{- define "lorakeet.quantity" -}}
{{- $text := include "lorakeet.scalarText" . -}}
{{- $bytes := include "lorakeet.bytes" . -}}
{{- $units := (include "lorakeet.sizeSpellings" . | fromJson).kubernetesUnits -}}
{{- has (regexReplaceAll "^[0-9.]+" $text "") $units | ternary $text $bytes -}}
{{- end }}

{{/* (a container's resources): the same, with each size as a Kubernetes quantity. */}}
{{- define "lorakeet.resources" -}}
{{- $resources := deepCopy (. | default dict) -}}
{{- range $amounts := pick $resources "requests" "limits" -}}
  {{- range $name, $size := $amounts -}}
    {{- if and $size (regexMatch "^(memory|ephemeral-storage|hugepages-.*)$" $name) -}}
      {{- /* Kubernetes prints 1.2Gi in thousandths of a byte, and people copy that. */ -}}
      {{- $size = regexReplaceAll "^([0-9]{7,})[0-9]{3}m$" (include "lorakeet.scalarText" $size) "${1}" -}}
      {{- include "lorakeet.checkSpelling" (list (printf "a container's %s" $name) $size "size") -}}
      {{- $_ := set $amounts $name (include "lorakeet.quantity" $size) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- toYaml $resources -}}
{{- end }}

{{/* (an agent's volumes): the same, with each emptyDir's limit as a Kubernetes quantity. */}}
{{- define "lorakeet.volumes" -}}
{{- $volumes := deepCopy . -}}
{{- range $volume := values $volumes | compact -}}
  {{- with ($volume.emptyDir).sizeLimit -}}
    {{- $_ := set $volume.emptyDir "sizeLimit" (include "lorakeet.quantity" .) -}}
  {{- end -}}
{{- end -}}
{{- toYaml $volumes -}}
{{- end }}

{{/* (a duration): its seconds, as parse_duration gives them. */}}
{{- define "lorakeet.seconds" -}}
{{- include "lorakeet.checkSpelling" (list "" . "duration") -}}
{{- $spellings := include "lorakeet.durationSpellings" . | fromJson -}}
{{- $text := include "lorakeet.scalarText" . -}}
{{- /* This is 0 unless the text is a bare number. */ -}}
{{- $seconds := float64 $text -}}
{{- range regexFindAll $spellings.part $text -1 -}}
  {{- $unit := regexReplaceAll $spellings.part . "${2}" | get $spellings.units -}}
  {{- $seconds = regexReplaceAll $spellings.part . "${1}" | mulf $unit | addf $seconds -}}
{{- end -}}
{{- toJson $seconds -}}
{{- end }}

{{/* (a duration, or nothing for Prometheus's default): as Prometheus reads it. */}}
{{- define "lorakeet.prometheusDuration" -}}
{{- with . -}}
  {{- $milliseconds := round (include "lorakeet.seconds" . | mulf 1000) 0 | int -}}
  {{- if mod $milliseconds 1000 }}{{ $milliseconds }}ms{{ else }}{{ div $milliseconds 1000 }}s{{ end -}}
{{- end -}}
{{- end }}

{{/* (a place in the values, its key, the rest of a key of quantityKeys, its rule): checks what is there. */}}
{{- define "lorakeet.checkQuantity" -}}
{{- $value := index . 0 -}}
{{- $key := index . 1 -}}
{{- $rest := index . 2 -}}
{{- $rule := index . 3 -}}
{{- if and $rest (kindIs "map" $value) -}}
  {{- range $name, $child := eq (first $rest) "*" | ternary $value (pick $value (first $rest)) -}}
    {{- include "lorakeet.checkQuantity" (list $child (append $key $name) (rest $rest) $rule) -}}
  {{- end -}}
{{- else if not (or $rest (kindIs "invalid" $value)) -}}
  {{- include "lorakeet.checkSpelling" (list (join "." $key) $value $rule.kind) -}}
  {{- if $rule.least -}}
    {{- $seconds := include "lorakeet.seconds" $value | float64 -}}
    {{- if or (lt $seconds $rule.least) (gt $seconds ($rule.most | default $seconds)) (ne $seconds (floor $seconds)) -}}
      {{- $most := empty $rule.most | ternary "" (printf " and at most %v" $rule.most) -}}
      {{- fail (printf "%s: '%v' should be whole seconds, at least %v%s" (join "." $key) $value $rule.least $most) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- end }}
