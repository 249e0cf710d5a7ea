{{- $own := .Values.grafanaDashboard }}
{{- if $own.enabled }}
{{- $installation := include "lorakeet.installation" . }}
{{- /* Grafana wants each dashboard's uid, title and file name to be its own. */}}
{{- $uid := printf "lorakeet-%s" (sha256sum $installation | trunc 12) }}
{{- $dashboard := .Files.Get "files/dashboard.json" | fromJson }}
{{- $_ := set $dashboard "uid" $uid }}
{{- $_ = set $dashboard "title" (printf "Lorakeet (%s)" $installation) }}
{{- range $dashboard.templating.list }}
  {{- if eq .name "installation" }}
    {{- $_ := set . "current" (dict "text" $installation "value" $installation) }}
  {{- end }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "lorakeet.metadata" (list . "monitoring" "-dashboard") | nindent 2 }}
    {{- $own.labels | default (dict "grafana_dashboard" "1") | toYaml | nindent 4 }}
  {{- with $own.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
data:
  {{ $uid }}.json: {{ toJson $dashboard | quote }}
{{- end }}
