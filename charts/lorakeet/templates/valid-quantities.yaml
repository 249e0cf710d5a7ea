{{/* Helm renders in reverse order of name, so this names a bad size or duration before any sum meets it. */}}
{{- range $key, $rule := include "lorakeet.quantityKeys" . | fromJson }}
  {{- include "lorakeet.checkQuantity" (list $.Values list (splitList "." $key) $rule) }}
{{- end }}
