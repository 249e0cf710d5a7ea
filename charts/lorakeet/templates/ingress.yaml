{{- with .Values.ingress }}
{{- if .enabled }}
{{- $seconds := include "lorakeet.seconds" $.Values.streamTimeoutSeconds }}
{{- $annotations := deepCopy (.annotations | default dict) }}
{{- range $key, $value := dict "proxy-buffering" "off" "proxy-read-timeout" $seconds "proxy-send-timeout" $seconds "proxy-body-size" "16m" }}
{{- $annotations = merge $annotations (dict (printf "nginx.ingress.kubernetes.io/%s" $key) $value) }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "lorakeet.metadata" (list $ "router" "") | nindent 2 }}
  annotations:
    {{- toYaml $annotations | nindent 4 }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls:
    - secretName: {{ quote .tlsSecret }}
      {{- with .host }}
      hosts: [{{ quote . }}]
      {{- end }}
  {{- end }}
  rules:
    - http:
        paths:
          {{- range $path := list "/v1" "/tokenize" "/detokenize" }}
          - path: {{ $path }}
            pathType: {{ eq $path "/v1" | ternary "Prefix" "Exact" }}
            backend:
              service: {name: {{ include "lorakeet.name" $ }}, port: {name: http}}
          {{- end }}
      {{- with .host }}
      host: {{ quote . }}
      {{- end }}
{{- end }}
{{- end }}
