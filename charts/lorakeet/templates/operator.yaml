{{- $name := include "lorakeet.name" . }}
{{- $own := .Values.operator }}
{{- $selector := include "lorakeet.selector" (list . "operator") }}
{{- $settings := include "lorakeet.settings" . }}
{{- /* It reads what it generates from the API server, and mounts only the user's Secrets. */}}
{{- $mountsTls := and (include "lorakeet.usesTls" .) (not (include "lorakeet.generatesTls" .)) }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "lorakeet.metadata" (list . "operator" "-operator") | nindent 2 }}
data:
  settings.yaml: |
    {{- $settings | nindent 4 }}
---
{{- /* The operator fills it in. It has no data here, so an upgrade leaves what was written. */}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "lorakeet.metadata" (list . "operator" "-overrides") | nindent 2 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "lorakeet.metadata" (list . "operator" "-operator") | nindent 2 }}
spec:
  replicas: {{ $own.replicas | int }}
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
  template:
    metadata:
      {{- include "lorakeet.podMetadata" (list . $own $selector (sha256sum $settings)) | nindent 6 }}
    spec:
      {{- include "lorakeet.pod" (list . $own $selector) | nindent 6 }}
      serviceAccountName: {{ $name }}-operator
      containers:
        - name: operator
          {{- include "lorakeet.container" (list . .Values.image $own.resources) | nindent 10 }}
          command: [lorakeet, operator]
          args:
            - --config=/etc/lorakeet/settings.yaml
            - --name=$(POD_NAME)
            - --host=$(POD_IP)
            - --namespace={{ .Release.Namespace }}
            - --selector=app.kubernetes.io/name=lorakeet,app.kubernetes.io/instance={{ .Release.Name }}
            - --lease={{ $name }}
            - --overrides={{ $name }}-overrides
            - --resync-seconds={{ include "lorakeet.seconds" $own.resyncSeconds }}
            {{- if $own.readSecrets }}
            - --read-secrets
            {{- end }}
            {{- if include "lorakeet.generates" . }}
            - --secret={{ include "lorakeet.secretName" . }}
            {{- end }}
          env:
            {{- include "lorakeet.podEnv" . | nindent 12 }}
            {{- include "lorakeet.redisEnv" . | nindent 12 }}
            {{- if .Values.existingSecret }}
            {{- include "lorakeet.tokenEnv" . | nindent 12 }}
            {{- end }}
            {{- if $mountsTls }}
            {{- include "lorakeet.tlsEnv" . | nindent 12 }}
            {{- else if include "lorakeet.generatesTls" . }}
            - {name: LORAKEET_TLS_NAME, value: {{ include "lorakeet.tlsName" . }}}
            - {name: LORAKEET_TLS_SECRET, value: {{ $name }}-tls}
            - {name: LORAKEET_CA_SECRET, value: {{ $name }}-ca}
            {{- end }}
            {{- with include "lorakeet.logEnv" . | trim }}{{ . | nindent 12 }}{{ end }}
            {{- with $own.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: probes, containerPort: 8080}
          startupProbe:
            httpGet: {path: /healthz, port: probes}
            periodSeconds: 1
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /readyz, port: probes}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: probes}
            timeoutSeconds: 5
            failureThreshold: 6
          volumeMounts:
            - {name: settings, mountPath: /etc/lorakeet, readOnly: true}
            {{- include "lorakeet.redisMounts" . | nindent 12 }}
            {{- if .Values.existingSecret }}{{ include "lorakeet.tokenMount" . | nindent 12 }}{{ end }}
            {{- if $mountsTls }}{{ include "lorakeet.tlsMount" . | nindent 12 }}{{ end }}
      volumes:
        {{- if .Values.existingSecret }}{{ include "lorakeet.tokenVolume" . | nindent 8 }}{{ end }}
        {{- if $mountsTls }}{{ include "lorakeet.tlsVolume" . | nindent 8 }}{{ end }}
        - {name: settings, configMap: {name: {{ $name }}-operator}}
        {{- include "lorakeet.redisVolumes" . | nindent 8 }}
---
{{ include "lorakeet.budget" (list . "operator" "-operator" $selector 1) }}
