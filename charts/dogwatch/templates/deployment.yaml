{{- $state := dict "volumes" list "volumeMounts" list }}
{{- if .Values.ring.stateVolume }}
{{- $_ := set $state "volumes" (list (dict "name" "dogwatch-state" "emptyDir" (dict "medium" "Memory" "sizeLimit" "1Mi"))) }}
{{- $_ := set $state "volumeMounts" (list (dict "name" "dogwatch-state" "mountPath" "/run/dogwatch")) }}
{{- end }}
{{- $volumes := concat (default list .Values.volumes) $state.volumes }}
{{- $volumeMounts := concat (default list .Values.volumeMounts) $state.volumeMounts -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "dogwatch.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicaCount }}
  # An old replica goes only once its successor is ready, which it is when every shard has a
  # standby. The old one hands its shards over as it goes.
  minReadySeconds: {{ .Values.minReadySeconds }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      {{- include "dogwatch.selectorLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (dict) .Values.podLabels (include "dogwatch.labels" . | fromYaml) | toYaml | nindent 8 }}
      annotations:
        {{- merge (dict) .Values.podAnnotations (dict "kubectl.kubernetes.io/default-container" "dogwatch") | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ include "dogwatch.serviceAccountName" . | quote }}
      automountServiceAccountToken: true
      # A Service named dogwatch-something would otherwise set DOGWATCH_* variables.
      enableServiceLinks: false
      containers:
        - name: dogwatch
          image: {{ include "dogwatch.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: {{ prepend .Values.extraArgs "run" | toJson }}
          env:
            - name: DOGWATCH_IDENTITY
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: DOGWATCH_NODE
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            # Empty unless the cluster copies this label from the node.
            - name: DOGWATCH_ZONE
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['topology.kubernetes.io/zone']"}
            {{- range $state.volumeMounts }}
            - name: DOGWATCH_STATE_DIR
              value: {{ .mountPath }}
            {{- end }}
            {{- range $name, $value := include "dogwatch.settings" . | fromYaml }}
            - name: {{ $name }}
              value: {{ toJson $value }}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: admin, containerPort: {{ .Values.admin.port }}}
          livenessProbe:
            httpGet: {path: /livez, port: admin}
            {{- toYaml .Values.livenessProbe | nindent 12 }}
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            {{- toYaml .Values.readinessProbe | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          {{- range $field, $value := dict "resources" .Values.resources "securityContext" .Values.containerSecurityContext "volumeMounts" $volumeMounts }}
          {{- with $value }}
          {{ $field }}:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          {{- end }}
        {{- with .Values.extraContainers }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with .Values.topologySpreadConstraints }}
      {{- $ours := include "dogwatch.peers" $ | fromYaml }}
      topologySpreadConstraints:
        {{- range . }}
        - {{ hasKey . "labelSelector" | ternary . (merge (dict) . $ours) | toYaml | nindent 10 | trim }}
        {{- end }}
      {{- end }}
      affinity:
        {{- include "dogwatch.affinity" . | nindent 8 }}
      tolerations:
        {{- include "dogwatch.tolerations" . | nindent 8 }}
      {{- range $field, $value := set (pick .Values "imagePullSecrets" "initContainers" "nodeSelector" "priorityClassName" "securityContext") "volumes" $volumes }}
      {{- with $value }}
      {{ $field }}:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
