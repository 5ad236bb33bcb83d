{{- define "dogwatch.name" -}}
{{- .Values.nameOverride | default .Chart.Name -}}
{{- end -}}

{{- define "dogwatch.fullname" -}}
{{- $chart := include "dogwatch.name" . -}}
{{- $name := contains $chart .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name $chart) -}}
{{- .Values.fullnameOverride | default $name | trunc 40 | trimSuffix "-" -}}
{{- end -}}

{{- define "dogwatch.ring" -}}
{{- .Values.ring.name | default (include "dogwatch.fullname" .) -}}
{{- end -}}

{{- define "dogwatch.serviceAccountName" -}}
{{- .Values.serviceAccount.name | default (include "dogwatch.fullname" .) -}}
{{- end -}}

{{- define "dogwatch.image" -}}
{{- $image := .Values.image -}}
{{- if $image.digest -}}
{{- $image.repository }}@{{ $image.digest -}}
{{- else -}}
{{- $image.repository }}:{{ $image.tag | default .Chart.AppVersion -}}
{{- end -}}
{{- end -}}

{{- define "dogwatch.selectorLabels" -}}
app.kubernetes.io/name: {{ include "dogwatch.name" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: controller
{{- end -}}

{{- define "dogwatch.labels" -}}
{{- $release := dict
  "app.kubernetes.io/version" .Chart.AppVersion
  "app.kubernetes.io/managed-by" .Release.Service
  "helm.sh/chart" (printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_")
-}}
{{- merge (include "dogwatch.selectorLabels" . | fromYaml) (.Values.commonLabels | default dict) $release | toYaml -}}
{{- end -}}

{{/* The metadata of an object named after the release, in the release's namespace. */}}
{{- define "dogwatch.metadata" -}}
name: {{ include "dogwatch.fullname" . | quote }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "dogwatch.labels" . | nindent 2 }}
{{- end -}}

{{/* The enabled kinds, each with the name and the API of its CRD. */}}
{{- define "dogwatch.kinds" -}}
{{- if .Values.notebook.enabled }}
notebook: {crd: notebooks.kubeflow.org, api: kubeflow.org/v1/Notebook}
{{- end }}
{{- if .Values.jupyterServer.enabled }}
jupyterserver: {crd: jupyterservers.amalthea.dev, api: amalthea.dev/v1alpha1/JupyterServer}
{{- end }}
{{- end -}}
