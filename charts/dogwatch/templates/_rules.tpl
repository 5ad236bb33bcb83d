{{/* e2e/ checks these against what `dogwatch doctor` asks for, in both directions. */}}

{{- define "dogwatch.rules.ring" -}}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, create, update, delete]}
- {apiGroups: [""], resources: [events], verbs: [create]}
{{- end -}}

{{- define "dogwatch.rules.predecessor" -}}
- {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ quote . }}], verbs: [get, update]}
# RBAC cannot limit a create to one name.
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
{{- end -}}

{{- define "dogwatch.rules.sessions" -}}
{{- if .Values.scope.namespaceSelector }}
- {apiGroups: [""], resources: [namespaces], verbs: [list, watch]}
{{- end }}
- {apiGroups: [""], resources: [namespaces], verbs: [get]}
{{- if .Values.notebook.enabled }}
{{- include "dogwatch.rules.notebook" .Values.notebook }}
{{- end }}
{{- if .Values.jupyterServer.enabled }}
{{- include "dogwatch.rules.jupyterServer" .Values.jupyterServer }}
{{- end }}
{{- end -}}

{{- define "dogwatch.rules.notebook" }}
- {apiGroups: [kubeflow.org], resources: [notebooks], verbs: [list, watch, patch]}
- {apiGroups: [kubeflow.org], resources: [notebooks/status], verbs: [patch]}
- {apiGroups: [kubeflow.org], resources: [notebooks/finalizers], verbs: [update]}
- {apiGroups: [apps], resources: [statefulsets], verbs: [list, watch, create, patch]}
- {apiGroups: [""], resources: [services], verbs: [list, watch, create, patch]}
- {apiGroups: [""], resources: [pods], verbs: [list, watch, delete]}
- {apiGroups: [""], resources: [events], verbs: [get, list, watch, create, patch]}
{{- $mode := include "dogwatch.word" .routing.mode }}
{{- if eq $mode "istio" }}
- {apiGroups: [networking.istio.io], resources: [virtualservices], verbs: [list, watch, create, patch]}
{{- else if eq $mode "gateway-api" }}
- {apiGroups: [gateway.networking.k8s.io], resources: [httproutes], verbs: [list, watch, create, patch]}
{{- end }}
{{- if and .culling.enabled (not (has (include "dogwatch.word" .culling.cpuThreshold) (list "" "off"))) }}
- {apiGroups: [metrics.k8s.io], resources: [pods], verbs: [get]}
{{- end }}
{{- end -}}

{{- define "dogwatch.rules.jupyterServer" }}
- {apiGroups: [amalthea.dev], resources: [jupyterservers], verbs: [get, list, watch, patch, delete]}
- {apiGroups: [amalthea.dev], resources: [jupyterservers/finalizers], verbs: [update]}
- {apiGroups: [apps], resources: [statefulsets], verbs: [get, list, watch, create, patch]}
- {apiGroups: [networking.k8s.io], resources: [ingresses], verbs: [get, list, watch, create, patch]}
- apiGroups: [""]
  resources: [configmaps, persistentvolumeclaims, secrets, services]
  verbs: [get, list, watch, create, patch]
- {apiGroups: [""], resources: [pods], verbs: [get, list, watch, delete]}
- {apiGroups: [""], resources: [events], verbs: [get, list, watch, create]}
{{- if or .resourceUsage.enabled (not (has (include "dogwatch.word" .cpuThreshold) (list "" "off"))) }}
- {apiGroups: [metrics.k8s.io], resources: [pods], verbs: [get]}
{{- end }}
{{- if .resourceUsage.enabled }}
- {apiGroups: [""], resources: [pods/exec], verbs: [get, create]}
{{- end }}
{{- range .extraChildResources }}
- {apiGroups: [{{ .group | default "" | quote }}], resources: [{{ quote .name }}], verbs: [get, create, patch]}
{{- end }}
{{- end -}}
