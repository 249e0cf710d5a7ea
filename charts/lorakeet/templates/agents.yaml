{{- $release := include "lorakeet.name" . }}
{{- range $pool, $values := .Values.pools }}
{{- $own := include "lorakeet.agentValues" (list $ $values) | fromYaml }}
{{- $isSet := eq $own.kind "StatefulSet" }}
{{- $onVllm := include "lorakeet.onVllm" $values }}
{{- /* A StatefulSet's name, with a revision hash after it, must fit a label. */}}
{{- $name := include "lorakeet.shorten" (list (printf "%s-agent-%s" $release $pool) 52) }}
{{- $suffix := trimPrefix $release $name }}
{{- $selector := printf "%s\nlorakeet.dev/pool: %q" (include "lorakeet.selector" (list $ "agent")) $pool }}
{{- /* Only its own pool's, so that a change to another restarts no agent here. */}}
{{- $settings := dict "pools" (dict $pool (include "lorakeet.poolSettings" (list $ $values) | fromYaml)) | toYaml }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "lorakeet.metadata" (list $ "agent" $suffix) | nindent 2 }}
data:
  settings.yaml: |
    {{- $settings | nindent 4 }}
---
apiVersion: apps/v1
kind: {{ $own.kind }}
metadata:
  {{- include "lorakeet.metadata" (list $ "agent" $suffix) | nindent 2 }}
spec:
  {{- if $isSet }}
  serviceName: {{ $name }}
  podManagementPolicy: Parallel
  {{- if not $own.autoscaled }}
  replicas: {{ $own.replicas | int }}
  {{- end }}
  {{- end }}
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
  template:
    metadata:
      {{- include "lorakeet.podMetadata" (list $ $own $selector (sha256sum $settings)) | nindent 6 }}
    spec:
      {{- include "lorakeet.pod" (list $ $own $selector) | nindent 6 }}
      serviceAccountName: {{ $release }}-agent
      terminationGracePeriodSeconds: {{ $own.terminationGracePeriodSeconds | int }}
      {{- if $onVllm }}
      initContainers:
        {{- include "lorakeet.vllmContainers" (list $ $values $own) | nindent 8 }}
      {{- end }}
      containers:
        - name: agent
          {{- include "lorakeet.container" (list $ $own.image $own.resources) | nindent 10 }}
          command: [lorakeet, agent]
          args:
            - --config=/etc/lorakeet/settings.yaml
            - --pool={{ $pool }}
            - --name=$(POD_NAME)
            - --host=$(POD_IP)
            {{- /* A folder that no other agent has, and that its successor finds again. */}}
            - --state-dir=/mnt/store/{{ $isSet | ternary "$(POD_NAME)" (printf "%s-$(NODE_NAME)" $pool) }}
            {{- if and (not $isSet) (include "lorakeet.kvDisks" (list $ $values) | fromYamlArray) }}
            - --kv-folder={{ $pool }}-$(NODE_NAME)
            {{- end }}
            - --threads=$(CPUS)
            - --drain-seconds={{ sub $own.terminationGracePeriodSeconds 2 }}
            {{- if $onVllm }}
            - --vllm-url=http://127.0.0.1:8200
            - --vllm-hang-file=/run/lorakeet/hung
            {{- else if include "lorakeet.asksForGpu" $own }}
            - --require-gpu
            {{- end }}
          env:
            {{- include "lorakeet.podEnv" $ | nindent 12 }}
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            {{- /* A thread for each core of the node would slow every agent on it many times over. */}}
            - name: CPUS
              valueFrom:
                resourceFieldRef:
                  resource: {{ dig "resources" "limits" "cpu" "" $own | empty | ternary "requests" "limits" }}.cpu
                  divisor: "1"
            {{- include "lorakeet.credentialEnv" $ | nindent 12 }}
            - {name: HF_HOME, value: /mnt/model}
            {{- with include "lorakeet.logEnv" $ | trim }}{{ . | nindent 12 }}{{ end }}
            {{- with include "lorakeet.tracingEnv" $ }}{{ . | nindent 12 }}{{ end }}
            {{- with $own.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: agent, containerPort: 8100}
          startupProbe:
            httpGet: {path: /healthz, port: agent}
            periodSeconds: 2
            failureThreshold: {{ div $own.startupSeconds 2 }}
          readinessProbe:
            httpGet: {path: /readyz, port: agent}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: agent}
            timeoutSeconds: 5
            failureThreshold: 6
          volumeMounts:
            - {name: lorakeet-settings, mountPath: /etc/lorakeet, readOnly: true}
            - {name: lorakeet-tmp, mountPath: /tmp}
            {{- include "lorakeet.credentialMounts" $ | nindent 12 }}
            {{- if $onVllm }}
            - {name: lorakeet-shared, mountPath: /run/lorakeet}
            {{- end }}
            {{- if $.Values.adapterVolume.source }}
            - {name: lorakeet-adapters, mountPath: {{ $.Values.adapterVolume.mountPath }}, readOnly: true}
            {{- end }}
            {{- range $volume, $_ := $own.volumes }}
            - {name: {{ $volume | quote }}, mountPath: {{ printf "/mnt/%s" $volume | quote }}}
            {{- end }}
            {{- range $path, $volume := $own.kvMounts }}
            - {name: {{ $volume }}, mountPath: {{ $path | quote }}}
            {{- end }}
      volumes:
        - {name: lorakeet-settings, configMap: {name: {{ $name }}}}
        {{- include "lorakeet.credentialVolumes" $ | nindent 8 }}
        - {name: lorakeet-tmp, emptyDir: {{ toJson $own.tmp.emptyDir }}}
        {{- if $onVllm }}
        {{- include "lorakeet.vllmVolumes" (list $values $own) | nindent 8 }}
        {{- end }}
        {{- with $.Values.adapterVolume.source }}
        - name: lorakeet-adapters
          {{- toYaml . | nindent 10 }}
        {{- end }}
        {{- $claims := dict }}
        {{- range $volume, $source := $own.volumes }}
        {{- if not (hasKey $source "claim") }}
        - name: {{ $volume | quote }}
          {{- toYaml $source | nindent 10 }}
        {{- else if $isSet }}
        {{- $_ := set $claims $volume $source.claim }}
        {{- else }}
        - name: {{ $volume | quote }}
          ephemeral:
            volumeClaimTemplate:
              spec:
                {{- include "lorakeet.claimSpec" $source.claim | nindent 16 }}
        {{- end }}
        {{- end }}
  {{- with $claims }}
  volumeClaimTemplates:
    {{- range $volume, $claim := . }}
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata: {name: {{ $volume | quote }}}
      spec:
        {{- include "lorakeet.claimSpec" $claim | nindent 8 }}
    {{- end }}
  {{- end }}
{{- if $isSet }}
---
{{ include "lorakeet.budget" (list $ "agent" $suffix $selector $own.maxUnavailable) }}
{{- end }}
{{- end }}
