{{- if .Values.serviceMonitor.enabled }}
{{- /* A Service's component, its port, and the suffix of its monitor. */}}
{{- range list (list "admin" "admin" "") (list "agent" "agent" "-agents") (list "operator" "probes" "-operator") }}
{{- $component := index . 0 }}
{{- $port := index . 1 }}
{{- $metadata := include "lorakeet.metadata" (list $ $component (index . 2)) }}
{{- if ne $component "admin" }}
---
apiVersion: v1
kind: Service
metadata:
  {{- $metadata | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "lorakeet.selector" (list $ $component) | nindent 4 }}
  ports:
    - {name: {{ $port }}, port: {{ eq $component "agent" | ternary 8100 8080 }}, targetPort: {{ $port }}}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- $metadata | nindent 2 }}
    {{- with $.Values.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "lorakeet.selector" (list $ $component) | nindent 6 }}
  endpoints:
    - port: {{ $port }}
      path: /metrics
      interval: {{ include "lorakeet.prometheusDuration" $.Values.serviceMonitor.interval | quote }}
      {{- if eq $component "admin" }}
      authorization:
        credentials: {{ include "lorakeet.readToken" $ }}
      {{- /* This scrape carries a token. */}}
      {{- if include "lorakeet.usesTls" $ }}
      scheme: https
      tlsConfig:
        serverName: {{ include "lorakeet.tlsName" $ }}
        ca: {secret: {name: {{ include "lorakeet.tlsSecret" $ | quote }}, key: ca.crt}}
      {{- end }}
      {{- end }}
      relabelings:
        - {action: replace, targetLabel: installation, replacement: {{ include "lorakeet.installation" $ | quote }}}
{{- end }}
{{- end }}
