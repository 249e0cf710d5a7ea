{{- if not .Values.redis.url }}
{{- $own := .Values.redis }}
{{- $selector := include "lorakeet.selector" (list . "redis") }}
{{- $usesTls := include "lorakeet.usesTls" . }}
{{- $generated := list "redis-password" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "lorakeet.metadata" (list . "redis" "-redis") | nindent 2 }}
spec:
  replicas: 1
  # Two at once would split the operator from the routers.
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
  template:
    metadata:
      {{- include "lorakeet.podMetadata" (list . $own $selector "") | nindent 6 }}
    spec:
      {{- include "lorakeet.pod" (list . $own $selector) | nindent 6 }}
      automountServiceAccountToken: false
      {{- include "lorakeet.waitForOperator" (list . $own.image $own.resources $generated) | nindent 6 }}
      containers:
        - name: redis
          {{- include "lorakeet.container" (list . $own.image $own.resources) | nindent 10 }}
          command: [redis-server]
          args: [
            --bind, $(POD_IP), 127.0.0.1, --requirepass, $(REDISCLI_AUTH), --save, "",
            {{- if $usesTls }}
            --port, "0", --tls-port, "6379", --tls-auth-clients, "no", --tls-protocols, TLSv1.3,
            --tls-cert-file, /etc/lorakeet-tls/tls.crt, --tls-key-file, /etc/lorakeet-tls/tls.key,
            {{- end }}
          ]
          env:
            {{- include "lorakeet.podEnv" . | nindent 12 }}
            - name: REDISCLI_AUTH
              valueFrom:
                secretKeyRef: {name: {{ include "lorakeet.secretName" . }}, key: redis-password}
            {{- with $own.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: redis, containerPort: 6379}
          {{- if $usesTls }}
          {{- /* The probes stay on the pod's loopback, and must work after the certificate has expired. */}}
          {{- $cli := "redis-cli, -h, 127.0.0.1, --tls, --insecure" }}
          readinessProbe:
            # Redis reads a renewed certificate only when told to. It keeps the old one if that fails.
            exec: {command: [{{ $cli }}, config, set, tls-cert-file, /etc/lorakeet-tls/tls.crt]}
            initialDelaySeconds: 1
            periodSeconds: 5
            timeoutSeconds: 30  # Starting a program takes a busy node far longer than a connection.
          livenessProbe:
            exec: {command: [{{ $cli }}, ping]}
            initialDelaySeconds: 10
            periodSeconds: 20
            timeoutSeconds: 20
            failureThreshold: 6
          volumeMounts:
            {{- include "lorakeet.tlsMount" . | nindent 12 }}
          {{- else }}
          readinessProbe:
            tcpSocket: {port: redis}
            periodSeconds: 2
          livenessProbe:
            tcpSocket: {port: redis}
            failureThreshold: 6
          {{- end }}
      volumes:
        {{- include "lorakeet.generatedVolume" (list . $generated) | nindent 8 }}
        {{- if $usesTls }}{{ include "lorakeet.tlsVolume" . | nindent 8 }}{{ end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "lorakeet.metadata" (list . "redis" "-redis") | nindent 2 }}
spec:
  selector:
    {{- $selector | nindent 4 }}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
{{- end }}
