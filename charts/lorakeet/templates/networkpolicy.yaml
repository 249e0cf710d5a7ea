{{- if .Values.networkPolicy.enabled }}
{{- $callers := dict "operator" (list "router") "agent" (list "operator" "router" "agent") }}
{{- if not .Values.redis.url }}{{ $_ := set $callers "redis" (list "operator" "router") }}{{ end }}
{{- range $component, $peers := $callers }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "lorakeet.metadata" (list $ $component (printf "-%s" $component)) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "lorakeet.selector" (list $ $component) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: {{ get (dict "operator" 8080 "agent" 8100 "redis" 6379) $component }}}]
      from:
        {{- range $peers }}
        - podSelector:
            matchLabels:
              {{- include "lorakeet.selector" (list $ .) | nindent 14 }}
        {{- end }}
        {{- /* For /metrics. All else on these ports but the probes takes the cluster's token. */}}
        {{- if ne $component "redis" }}
        {{- if $.Values.serviceMonitor.enabled }}
        - podSelector: {}
        {{- end }}
        {{- with $.Values.networkPolicy.admins }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
        {{- end }}
---
{{- end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "lorakeet.metadata" (list . "router" "-router") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "lorakeet.selector" (list . "router") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}]
      {{- with .Values.networkPolicy.clients }}
      from:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    - ports: [{port: 8001}]
      from:
        - podSelector: {}
        {{- with .Values.networkPolicy.admins }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
