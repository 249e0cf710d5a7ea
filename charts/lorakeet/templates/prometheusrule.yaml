{{- $own := .Values.prometheusRule }}
{{- if $own.enabled }}
{{- /* Or each release's rules would also fire for the other's series. */}}
{{- $ours := printf "installation=%q" (include "lorakeet.installation" .) }}
{{- $group := (.Files.Get "files/alerts.yaml" | replace "installation=~\".*\"" $ours | fromYaml).groups | first }}
{{- $unknown := $own.without | default list }}
{{- $rules := list }}
{{- range $group.rules }}
  {{- if not (has .alert ($own.without | default list)) }}{{ $rules = append $rules . }}{{ end }}
  {{- $unknown = without $unknown .alert }}
{{- end }}
{{- with $unknown }}
  {{- fail (printf "prometheusRule.without names %s, which is not an alert" (first .)) }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "lorakeet.metadata" (list . "monitoring" "") | nindent 2 }}
    {{- with $own.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  groups:
    {{- set $group "rules" $rules | list | toYaml | nindent 4 }}
{{- end }}
