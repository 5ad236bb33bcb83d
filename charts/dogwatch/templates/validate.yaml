{{- /* Contradictions between values. values.schema.json checks their types. */ -}}
{{- if and (hasKey .Values "enabled") (not .Values.enabled) }}
{{- fail "enabled is false, but only a parent chart's condition can turn this chart off" }}
{{- end }}
{{- if and .Values.scope.namespaces .Values.scope.namespaceSelector }}
{{- fail "scope.namespaces and scope.namespaceSelector exclude each other: set one" }}
{{- end }}
{{- if not (or .Values.notebook.enabled .Values.jupyterServer.enabled) }}
{{- fail "notebook.enabled and jupyterServer.enabled are both false: there is nothing to serve" }}
{{- end }}
{{- if not (or .Values.serviceAccount.create .Values.serviceAccount.name) }}
{{- fail "serviceAccount.create is false, so serviceAccount.name must name an existing account" }}
{{- end }}
{{- with .Values.jupyterServer }}
{{- if and .enabled .networkPolicy.enabled (not (or .networkPolicy.namespaces $.Values.scope.namespaces)) }}
{{- fail "a NetworkPolicy covers one namespace: list the sessions' in jupyterServer.networkPolicy.namespaces or scope.namespaces, or set jupyterServer.networkPolicy.enabled to false" }}
{{- end }}
{{- if and .enabled .networkPolicy.enabled .allowHostNetwork }}
{{- fail "jupyterServer.allowHostNetwork would let any session leave the NetworkPolicy: turn one of the two off" }}
{{- end }}
{{- end }}
{{- range $label, $_ := include "dogwatch.selectorLabels" . | fromYaml }}
{{- range $name, $labels := pick $.Values "commonLabels" "podLabels" }}
{{- if hasKey $labels $label }}
{{- fail (printf "%s cannot set %s, by which the Deployment selects its pods" $name $label) }}
{{- end }}
{{- end }}
{{- end }}
{{- $settings := include "dogwatch.settings" . | fromYaml }}
{{- range .Values.extraEnv }}
{{- if hasKey $settings .name }}
{{- fail (printf "extraEnv cannot set %s, which the chart derives from its values" .name) }}
{{- end }}
{{- $given := .name }}
{{- range keys $settings }}
{{- if eq (replace "_" "" .) (regexReplaceAll "[-_]" (upper $given) "") }}
{{- fail (printf "extraEnv: there is no variable %s; %s is set from the chart's values" $given .) }}
{{- end }}
{{- end }}
{{- end }}
