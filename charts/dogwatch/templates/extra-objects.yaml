{{- range .Values.extraObjects }}
{{- /* Only a string is a template, so that braces in an object, as in an alert's text, stay as they are. */}}
{{- if kindIs "string" . }}
---
{{ tpl . $ }}
{{- else }}
---
{{ merge (deepCopy .) (dict "metadata" (dict "labels" (include "dogwatch.labels" $ | fromYaml))) | toYaml }}
{{- end }}
{{- end }}
