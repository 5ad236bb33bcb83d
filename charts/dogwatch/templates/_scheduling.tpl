{{/*
The pod's affinity. Unless the values have a podAntiAffinity, each replica prefers a node and a zone that have no other.
A spread constraint cannot do this for zones: the scheduler leaves a node that lacks the key of one soft constraint out of
all of them. Only the pods of one version count, or during a rollout every node would look taken.
*/}}
{{- define "dogwatch.affinity" -}}
{{- $affinity := deepCopy (default dict .Values.affinity) }}
{{- if not (hasKey $affinity "podAntiAffinity") }}
{{- $preferred := list }}
{{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
{{- $term := set (include "dogwatch.peers" $ | fromYaml) "topologyKey" . }}
{{- $preferred = append $preferred (dict "weight" 100 "podAffinityTerm" $term) }}
{{- end }}
{{- $_ := set $affinity "podAntiAffinity" (dict "preferredDuringSchedulingIgnoredDuringExecution" $preferred) }}
{{- end }}
{{- toYaml $affinity }}
{{- end -}}

{{/* Selects the replicas that run the same version as the pod that is being scheduled. */}}
{{- define "dogwatch.peers" -}}
labelSelector:
  matchLabels:
    {{- include "dogwatch.selectorLabels" . | nindent 4 }}
matchLabelKeys: [pod-template-hash]
{{- end -}}

{{/*
The pod's tolerations. Kubernetes waits 300 s before it replaces a pod on a lost node, and all that time the ring lacks a
replica and the disruption budget blocks drains. So the wait is 30 s, unless the values tolerate that taint themselves.
*/}}
{{- define "dogwatch.tolerations" -}}
{{- $all := default list .Values.tolerations }}
{{- range $taint := list "node.kubernetes.io/not-ready" "node.kubernetes.io/unreachable" }}
{{- $isTolerated := false }}
{{- range $all }}
{{- $isTolerated = or $isTolerated (and (eq (default $taint .key) $taint) (eq (default "NoExecute" .effect) "NoExecute")) }}
{{- end }}
{{- if not $isTolerated }}
{{- $all = append $all (dict "key" $taint "operator" "Exists" "effect" "NoExecute" "tolerationSeconds" 30) }}
{{- end }}
{{- end }}
{{- toYaml $all }}
{{- end -}}
