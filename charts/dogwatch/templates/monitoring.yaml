{{- with .Values.prometheus.podMonitor }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "dogwatch.metadata" $ | fromYaml | merge (dict "labels" (deepCopy .labels)) | toYaml | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "dogwatch.selectorLabels" $ | nindent 6 }}
  podMetricsEndpoints:
    - port: admin
      interval: {{ .interval }}
      # Keeps the notebook's namespace on notebook_* series.
      honorLabels: true
{{- end }}
{{- end }}

{{- with .Values.prometheus.rules }}
{{- if .enabled }}
{{- /* The Prometheus operator names a PodMonitor's job NAMESPACE/NAME. */}}
{{- $job := .job | default (printf "%s/%s" $.Release.Namespace (include "dogwatch.fullname" $)) }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "dogwatch.metadata" $ | fromYaml | merge (dict "labels" (deepCopy .labels)) | toYaml | nindent 2 }}
{{- $file := $.Files.Get "files/alerts.yaml" | replace `job=~".*dogwatch.*"` (printf "job=%q" $job) | fromYaml }}
{{- $rules := list }}
{{- range (first $file.groups).rules }}
{{- /* One replica is not meant to have a spare. */}}
{{- if or (not (has .alert (list "DogwatchNoSpare" "DogwatchNoStandby"))) (gt (int $.Values.replicaCount) 1) }}{{ $rules = append $rules . }}{{ end }}
{{- end }}
spec:
  groups:
    - name: dogwatch
      rules:
        {{- toYaml $rules | nindent 8 }}
{{- end }}
{{- end }}

{{- with .Values.grafana.dashboard }}
{{- if .enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "dogwatch.metadata" $ | fromYaml | merge (dict "name" (print (include "dogwatch.fullname" $) "-dashboard") "labels" (deepCopy .labels)) | toYaml | nindent 2 }}
data:
  dogwatch.json: |
    {{- $.Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
{{- end }}
