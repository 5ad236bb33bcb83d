{{- /* The values that become the binary's variables. See _values.tpl. */ -}}
{{- $host := `\.*[-a-zA-Z0-9]+(\.[-a-zA-Z0-9]+)*\.*` }}
{{- $object := `[-a-z0-9]+(\.[-a-z0-9]+)*` }}
{{- $word := `[a-zA-Z0-9]([-_.a-zA-Z0-9]*[a-zA-Z0-9])?` }}
{{- $key := printf `%s(/%s)?` $word $word }}
{{- $value := printf `\s*(%s)?\s*` $word }}
{{- $requirement := printf `\s*(!\s*%s|%s(\s*(!=|==|=|<|>)%s|\s+(not)?in\s*\(%s(,%s)*\))?)\s*` $key $key $value $value $value }}
{{- $level := `\s*(([^,=]*=\s*)?(?i:off|error|warn|info|debug|trace|[0-5]))?\s*` }}
{{- $byte := `(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])` }}
{{- $group := `[0-9a-fA-F]{1,4}` }}
{{- $groups := printf `(%s(:%s)*)?` $group $group }}
{{- $address := printf `%s(\.%s){3}|\[(%s(:%s){7}|%s::%s)\]` $byte $byte $group $group $groups $groups }}

{{- with .Values }}
{{- $_ := include "dogwatch.check.duration" (list "ring.leaseDuration" (dig "leaseDuration" "15s" .ring | toString) "5s" "5m") }}
{{- $_ := include "dogwatch.check.duration" (list "ring.auditPeriod" (dig "auditPeriod" "5m" .ring | toString) "1s" "36500d") }}
{{- include "dogwatch.check.period" (list "culling.probeTimeout" .culling.probeTimeout) }}
{{- include "dogwatch.check.form" (list "scope.namespaceSelector" .scope.namespaceSelector (printf "%s(,%s)*" $requirement $requirement) "a label selector such as team=data or tier in (a,b)") }}
{{- include "dogwatch.check.form" (list "clusterDomain" (include "dogwatch.text" .clusterDomain) $host "a DNS name") }}
{{- include "dogwatch.check.form" (list "applyEdits" (include "dogwatch.word" .applyEdits) "default|next-start" "default or next-start") }}
{{- include "dogwatch.check.form" (list "log.format" .log.format "(?i:json|text)" "json or text") }}
{{- include "dogwatch.check.form" (list "log.level" .log.level (printf "%s(,%s)*" $level $level) "error, warn, info, debug, trace or off, with any MODULE=LEVEL after commas") }}
{{- include "dogwatch.check.form" (list "admin.host" .admin.host $address "an address such as 0.0.0.0 or [::]") }}
{{- end }}

{{- with .Values.notebook }}{{ if .enabled }}
{{- include "dogwatch.check.form" (list "notebook.routing.mode" (include "dogwatch.word" .routing.mode) "none|istio|gateway-api" "none, istio or gateway-api") }}
{{- include "dogwatch.check.form" (list "notebook.routing.gateway" (include "dogwatch.text" .routing.gateway) (printf "%s(/%s)?" $object $object) "NAMESPACE/NAME") }}
{{- include "dogwatch.check.form" (list "notebook.routing.host" (include "dogwatch.text" .routing.host) (printf `\*|(\*\.)*%s` $host) "a host name or *") }}
{{- range $name, $period := pick .culling "checkPeriod" "idleTimeMin" "warningTime" }}
{{- include "dogwatch.check.period" (list (print "notebook.culling." $name) $period) }}
{{- end }}
{{- $culling := merge (deepCopy .culling) (hasKey .culling "idleTime" | ternary (dict) (dict "idleTime" "24h")) }}
{{- if not (include "dogwatch.text" $culling.idleTime) }}
{{- fail "notebook.culling.idleTime is empty, which the replicas would take for 24h: give a duration, or never" }}
{{- end }}
{{- $limits := dict }}
{{- range $name := list "failedTime" "idleTime" "idleTimeGpu" "idleTimeMax" "unreachableTime" }}
{{- $_ := set $limits $name (include "dogwatch.check.limit" (list (print "notebook.culling." $name) (get $culling $name)) | atoi) }}
{{- end }}
{{- if and $limits.idleTimeMax (lt $limits.idleTimeMax $limits.idleTime) }}
{{- fail (printf "notebook.culling.idleTimeMax: %v is below the idleTime of %v" $culling.idleTimeMax $culling.idleTime) }}
{{- end }}
{{- include "dogwatch.check.cpu" (list "notebook.culling.cpuThreshold" .culling.cpuThreshold) }}
{{- end }}{{ end }}

{{- with .Values.jupyterServer }}{{ if .enabled }}
{{- range $name, $period := dict "retryPeriod" .retryPeriod "idleCheckPeriod" .idleCheckPeriod "resourceUsage.period" .resourceUsage.period }}
{{- include "dogwatch.check.period" (list (print "jupyterServer." $name) $period) }}
{{- end }}
{{- range $name, $image := pick . "oauth2ProxyImage" "proxyImage" }}
{{- include "dogwatch.check.form" (list (print "jupyterServer." $name) (include "dogwatch.text" $image) `\S+` "an image") }}
{{- end }}
{{- include "dogwatch.check.form" (list "jupyterServer.schedulerName" (include "dogwatch.text" .schedulerName) $host "a DNS name") }}
{{- include "dogwatch.check.cpu" (list "jupyterServer.cpuThreshold" .cpuThreshold) }}
{{- $taken := list "" "le" "status_from" "status_to" }}
{{- range .metricsLabels }}
{{- $label := regexReplaceAll `^[0-9]|[^a-zA-Z0-9]` . "_" }}
{{- if has $label $taken }}{{ fail (printf "jupyterServer.metricsLabels: %q would be a label that is empty or already taken" .) }}{{ end }}
{{- $taken = append $taken $label }}
{{- end }}
{{- end }}{{ end }}
