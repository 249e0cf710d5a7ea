{{- $own := .Values.router }}
{{- $selector := include "lorakeet.selector" (list . "router") }}
{{- $tls := .Values.tls | default dict }}
{{- $portSecrets := dict "client" $tls.clientPortSecret "admin" $tls.adminPortSecret }}
{{- $scheme := empty $tls.clientPortSecret | ternary "HTTP" "HTTPS" }}
{{- /* The keys of the generated Secret that a router reads. */}}
{{- $generated := list }}
{{- if not .Values.existingSecret }}{{ $generated = append $generated "token" }}{{ end }}
{{- if not ((.Values.auth).adminTokenSecret).name }}{{ $generated = append $generated "admin-token" }}{{ end }}
{{- if not ((.Values.auth).readTokenSecret).name }}{{ $generated = append $generated "read-token" }}{{ end }}
{{- if not .Values.redis.url }}{{ $generated = append $generated "redis-password" }}{{ end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "lorakeet.metadata" (list . "router" "-router") | nindent 2 }}
spec:
  {{- if not $own.autoscaled }}
  replicas: {{ $own.replicas | int }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
  template:
    metadata:
      {{- include "lorakeet.podMetadata" (list . $own $selector "") | nindent 6 }}
    spec:
      {{- include "lorakeet.pod" (list . $own $selector) | nindent 6 }}
      serviceAccountName: {{ include "lorakeet.name" . }}-router
      terminationGracePeriodSeconds: {{ include "lorakeet.seconds" $own.terminationGracePeriodSeconds }}
      {{- with include "lorakeet.waitForOperator" (list . .Values.image $own.resources $generated) }}{{ . | nindent 6 }}{{ end }}
      containers:
        - name: router
          {{- include "lorakeet.container" (list . .Values.image $own.resources) | nindent 10 }}
          command: [lorakeet, router]
          args:
            - --name=$(POD_NAME)
            - --host=$(POD_IP)
            # `kubectl port-forward` connects to the pod's loopback.
            - --host=127.0.0.1
            - --drain-seconds={{ sub (include "lorakeet.seconds" $own.terminationGracePeriodSeconds) 2 }}
          env:
            {{- include "lorakeet.podEnv" . | nindent 12 }}
            {{- include "lorakeet.credentialEnv" . | nindent 12 }}
            {{- range $port, $secret := $portSecrets }}
            {{- if $secret }}
            - {name: LORAKEET_{{ upper $port }}_TLS_DIR, value: /etc/lorakeet-{{ $port }}-port}
            {{- end }}
            {{- end }}
            - name: LORAKEET_ADMIN_TOKEN
              valueFrom:
                secretKeyRef: {{ include "lorakeet.adminToken" . }}
            - name: LORAKEET_READ_TOKEN
              valueFrom:
                secretKeyRef: {{ include "lorakeet.readToken" . }}
            {{- include "lorakeet.redisEnv" . | nindent 12 }}
            {{- if not .Values.redis.url }}
            {{- include "lorakeet.bundledRedisPasswordEnv" . | nindent 12 }}
            {{- end }}
            {{- with include "lorakeet.logEnv" . | trim }}{{ . | nindent 12 }}{{ end }}
            {{- with include "lorakeet.tracingEnv" . }}{{ . | nindent 12 }}{{ end }}
            {{- with $own.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: admin, containerPort: 8001}
          startupProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 1
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /readyz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            timeoutSeconds: 5
            failureThreshold: 6
          volumeMounts:
            {{- include "lorakeet.redisMounts" . | nindent 12 }}
            {{- include "lorakeet.credentialMounts" . | nindent 12 }}
            {{- range $port, $secret := $portSecrets }}
            {{- if $secret }}
            - {name: {{ $port }}-port, mountPath: /etc/lorakeet-{{ $port }}-port, readOnly: true}
            {{- end }}
            {{- end }}
      volumes:
        {{- include "lorakeet.credentialVolumes" . | nindent 8 }}
        {{- with include "lorakeet.generatedVolume" (list . $generated) }}{{ . | nindent 8 }}{{ end }}
        {{- range $port, $secret := $portSecrets }}
        {{- if $secret }}
        - {name: {{ $port }}-port, secret: {secretName: {{ quote $secret }}}}
        {{- end }}
        {{- end }}
        {{- include "lorakeet.redisVolumes" . | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "lorakeet.metadata" (list . "router" "") | nindent 2 }}
  {{- with $own.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ $own.service.type }}
  selector:
    {{- $selector | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# Apart, so that publishing the API does not publish the admin port.
apiVersion: v1
kind: Service
metadata:
  {{- include "lorakeet.metadata" (list . "admin" "-admin") | nindent 2 }}
spec:
  selector:
    {{- $selector | nindent 4 }}
  ports:
    - {name: admin, port: 8001, targetPort: admin}
---
{{ include "lorakeet.budget" (list . "router" "-router" $selector 1) }}
