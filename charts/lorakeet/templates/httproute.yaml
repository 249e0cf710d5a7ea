{{- with .Values.httpRoute }}
{{- if .enabled }}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "lorakeet.metadata" (list $ "router" "") | nindent 2 }}
spec:
  parentRefs:
    {{- toYaml .parentRefs | nindent 4 }}
  {{- with .hostnames }}
  hostnames:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  rules:
    - matches:
        - path: {type: PathPrefix, value: /v1}
        - path: {type: Exact, value: /tokenize}
        - path: {type: Exact, value: /detokenize}
      backendRefs:
        - {name: {{ include "lorakeet.name" $ }}, port: 8000}
      # Gateways often cut a reply after 15 s.
      timeouts:
        request: {{ include "lorakeet.seconds" $.Values.streamTimeoutSeconds }}s
{{- end }}
{{- end }}
