{{/* The cluster token and the pods' certificate are mounted, so that both can change with no restart. */}}

{{/* Not empty unless TLS is turned off. A null in the values must not turn it off. */}}
{{- define "lorakeet.usesTls" -}}
{{- if ne (toString (.Values.tls).enabled) "false" }}yes{{ end -}}
{{- end }}

{{/* Not empty if the operator keeps a CA. */}}
{{- define "lorakeet.generatesTls" -}}
{{- if not (.Values.tls).existingSecret }}{{ include "lorakeet.usesTls" . }}{{ end -}}
{{- end }}

{{/* The suffixes of the Secrets that the operator fills in. */}}
{{- define "lorakeet.generatedSecrets" -}}
{{- $suffixes := empty (include "lorakeet.generates" .) | ternary list (list "generated") -}}
{{- if include "lorakeet.generatesTls" . }}{{ $suffixes = concat $suffixes (list "tls" "ca") }}{{ end -}}
{{- toJson $suffixes -}}
{{- end }}

{{- define "lorakeet.tlsSecret" -}}
{{ (.Values.tls).existingSecret | default (printf "%s-tls" (include "lorakeet.name" .)) }}
{{- end }}

{{/* Pods are called by IP, so each proves this name. Nothing resolves it. */}}
{{- define "lorakeet.tlsName" -}}
{{ include "lorakeet.name" . }}-internal.{{ .Release.Namespace }}.svc
{{- end }}

{{/* (a Secret's name, keys). A kubelet leaves out a key that is not there yet, and posts no Warning. */}}
{{- define "lorakeet.someKeys" -}}
{{- $items := list -}}
{{- range index . 1 }}{{ $items = append $items (dict "key" . "path" .) }}{{ end -}}
{{- dict "secretName" (index . 0) "optional" true "items" $items | toJson -}}
{{- end }}

{{- define "lorakeet.tokenEnv" -}}
- {name: LORAKEET_TOKEN_DIR, value: /etc/lorakeet-token}
{{- end }}

{{- define "lorakeet.tokenMount" -}}
- {name: lorakeet-token, mountPath: /etc/lorakeet-token, readOnly: true}
{{- end }}

{{- define "lorakeet.tokenVolume" -}}
{{- $secret := .Values.existingSecret | default (include "lorakeet.secretName" .) -}}
- {name: lorakeet-token, secret: {{ include "lorakeet.someKeys" (list $secret (list "token" "previous-token")) }}}
{{- end }}

{{- define "lorakeet.tlsEnv" -}}
- {name: LORAKEET_TLS_DIR, value: /etc/lorakeet-tls}
- {name: LORAKEET_TLS_NAME, value: {{ include "lorakeet.tlsName" . }}}
{{- end }}

{{- define "lorakeet.tlsMount" -}}
- {name: lorakeet-tls, mountPath: /etc/lorakeet-tls, readOnly: true}
{{- end }}

{{- define "lorakeet.tlsVolume" -}}
- {name: lorakeet-tls, secret: {secretName: {{ include "lorakeet.tlsSecret" . | quote }}}}
{{- end }}

{{/* The next three give a router or an agent both credentials. */}}
{{- define "lorakeet.credentialEnv" -}}
{{ include "lorakeet.tokenEnv" . }}
{{- if include "lorakeet.usesTls" . }}{{ include "lorakeet.tlsEnv" . | nindent 0 }}{{ end }}
{{- end }}

{{- define "lorakeet.credentialMounts" -}}
{{ include "lorakeet.tokenMount" . }}
{{- if include "lorakeet.usesTls" . }}{{ include "lorakeet.tlsMount" . | nindent 0 }}{{ end }}
{{- end }}

{{- define "lorakeet.credentialVolumes" -}}
{{ include "lorakeet.tokenVolume" . }}
{{- if include "lorakeet.usesTls" . }}{{ include "lorakeet.tlsVolume" . | nindent 0 }}{{ end }}
{{- end }}

{{/* (root, keys of the generated Secret): the volume in which the next template looks for them. */}}
{{- define "lorakeet.generatedVolume" -}}
{{- $secret := include "lorakeet.secretName" (index . 0) -}}
{{- with index . 1 -}}
- {name: lorakeet-generated, secret: {{ include "lorakeet.someKeys" (list $secret .) }}}
{{- end }}
{{- end }}

{{/*
(root, image, resources, keys of the generated Secret): holds a pod back until the operator has
written those and the certificate. A kubelet posts a Warning for a variable whose key is missing.
*/}}
{{- define "lorakeet.waitForOperator" -}}
{{- $root := index . 0 -}}
{{- $files := list -}}
{{- range index . 3 }}{{ $files = append $files (printf "/etc/lorakeet-generated/%s" .) }}{{ end -}}
{{- if include "lorakeet.usesTls" $root }}{{ $files = append $files "/etc/lorakeet-tls/tls.crt" }}{{ end -}}
{{- if $files -}}
initContainers:
  - name: wait-for-credentials
    {{- include "lorakeet.container" . | nindent 4 }}
    command: [sh, -c]
    args:
      - |
        trap 'exit 1' TERM
        for file in {{ join " " $files }}; do
          echo "waiting for $file"
          until [ -s "$file" ]; do sleep 0.5; done
        done
    volumeMounts:
      {{- if index . 3 }}
      - {name: lorakeet-generated, mountPath: /etc/lorakeet-generated, readOnly: true}
      {{- end }}
      {{- if include "lorakeet.usesTls" $root }}{{ include "lorakeet.tlsMount" $root | nindent 6 }}{{ end }}
{{- end }}
{{- end }}
