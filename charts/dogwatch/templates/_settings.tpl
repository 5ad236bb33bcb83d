{{/*
The container's variables, as a map. They are variables rather than flags so that a tool
run with `kubectl exec` finds the ring of the replica that it runs in.
*/}}
{{- define "dogwatch.settings" -}}
{{- $values := .Values }}
{{- $common := dict
  "DOGWATCH_ADMIN_ADDR" (printf "%s:%d" $values.admin.host (int $values.admin.port))
  "DOGWATCH_APPLY_EDITS" $values.applyEdits
  "DOGWATCH_AUDIT_PERIOD" $values.ring.auditPeriod
  "DOGWATCH_CLUSTER_DOMAIN" $values.clusterDomain
  "DOGWATCH_CULL_DRY_RUN" $values.culling.dryRun
  "DOGWATCH_CULL_MAX_STOPS_PER_MINUTE" (int $values.culling.maxStopsPerMinute)
  "DOGWATCH_KINDS" (include "dogwatch.kinds" . | fromYaml | keys | sortAlpha | join ",")
  "DOGWATCH_LEASE_DURATION" $values.ring.leaseDuration
  "DOGWATCH_LEASE_NAMESPACE" .Release.Namespace
  "DOGWATCH_LOG_FORMAT" $values.log.format
  "DOGWATCH_LOG_LEVEL" $values.log.level
  "DOGWATCH_NAMESPACE" (join "," $values.scope.namespaces)
  "DOGWATCH_NAMESPACE_SELECTOR" $values.scope.namespaceSelector
  "DOGWATCH_PREDECESSOR_LEASE" $values.ring.predecessorLease
  "DOGWATCH_PROBE_TIMEOUT" $values.culling.probeTimeout
  "DOGWATCH_RING" (include "dogwatch.ring" .)
  "DOGWATCH_SHARDS" (int $values.ring.shards)
  "DOGWATCH_STANDBYS" $values.ring.standbys
}}
{{- $groups := list $common }}

{{- with $values.tracing }}{{ if .endpoint }}
{{- $groups = append $groups (dict
  "OTEL_EXPORTER_OTLP_ENDPOINT" .endpoint
  "OTEL_EXPORTER_OTLP_PROTOCOL" .protocol
) }}
{{- end }}{{ end }}

{{- with $values.notebook }}{{ if .enabled }}
{{- $groups = append $groups (dict
  "DOGWATCH_ADD_FSGROUP" .addFsGroup
  "DOGWATCH_CULL_CPU_THRESHOLD" .culling.cpuThreshold
  "DOGWATCH_CULL_FAILED_TIME" .culling.failedTime
  "DOGWATCH_CULL_IDLE_TIME" .culling.idleTime
  "DOGWATCH_CULL_IDLE_TIME_GPU" .culling.idleTimeGpu
  "DOGWATCH_CULL_IDLE_TIME_MAX" .culling.idleTimeMax
  "DOGWATCH_CULL_IDLE_TIME_MIN" .culling.idleTimeMin
  "DOGWATCH_CULL_UNREACHABLE_TIME" .culling.unreachableTime
  "DOGWATCH_CULL_WARNING_TIME" .culling.warningTime
  "DOGWATCH_ENABLE_CULLING" .culling.enabled
  "DOGWATCH_GATEWAY" .routing.gateway
  "DOGWATCH_GATEWAY_HOST" .routing.host
  "DOGWATCH_IDLENESS_CHECK_PERIOD" .culling.checkPeriod
  "DOGWATCH_ROUTING" .routing.mode
) }}
{{- end }}{{ end }}

{{- with $values.jupyterServer }}{{ if .enabled }}
{{- $groups = append $groups (dict
  "DOGWATCH_JUPYTER_ALLOW_HOST_NETWORK" .allowHostNetwork
  "DOGWATCH_JUPYTER_CPU_THRESHOLD" (empty (include "dogwatch.text" .cpuThreshold) | ternary "off" .cpuThreshold)
  "DOGWATCH_JUPYTER_DELETE_USED_SESSIONS" .deleteUsedSessions
  "DOGWATCH_JUPYTER_EXTRA_CHILD_RESOURCES" (toJson .extraChildResources)
  "DOGWATCH_JUPYTER_IDLE_CHECK_PERIOD" .idleCheckPeriod
  "DOGWATCH_JUPYTER_INIT_RESTART_LIMIT" (int .initRestartLimit)
  "DOGWATCH_JUPYTER_METRICS_LABELS" (toJson .metricsLabels)
  "DOGWATCH_JUPYTER_OAUTH2_PROXY_IMAGE" .oauth2ProxyImage
  "DOGWATCH_JUPYTER_PROXY_IMAGE" .proxyImage
  "DOGWATCH_JUPYTER_RESOURCE_USAGE" .resourceUsage.enabled
  "DOGWATCH_JUPYTER_RESOURCE_USAGE_PERIOD" .resourceUsage.period
  "DOGWATCH_JUPYTER_RESTART_LIMIT" (int .restartLimit)
  "DOGWATCH_JUPYTER_RETRY_PERIOD" .retryPeriod
  "DOGWATCH_JUPYTER_SCHEDULER_NAME" .schedulerName
  "DOGWATCH_JUPYTER_SELECTOR_LABELS" (toJson .selectorLabels)
) }}
{{- end }}{{ end }}

{{- range $groups }}
{{- range $name, $value := . }}
{{- if and (not (kindIs "invalid" $value)) (toString $value) }}
{{ $name }}: {{ toString $value | toJson }}
{{- end }}
{{- end }}
{{- end }}
{{- end -}}
