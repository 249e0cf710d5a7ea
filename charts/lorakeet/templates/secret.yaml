{{- if and (.Values.tls).existingSecret (not (include "lorakeet.usesTls" .)) }}
{{- fail "tls.existingSecret needs tls.enabled" }}
{{- end }}
{{- /* The operator fills them in. So renders are identical, and it needs no right to create Secrets. */}}
{{- range include "lorakeet.generatedSecrets" . | fromJsonArray }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "lorakeet.metadata" (list $ "operator" (printf "-%s" .)) | nindent 2 }}
type: Opaque
{{- end }}
