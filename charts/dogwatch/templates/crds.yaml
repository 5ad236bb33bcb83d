{{- if .Values.crds.enabled }}
{{- range $kind := include "dogwatch.kinds" . | fromYaml }}
{{- /*
Whether a CRD exists must not decide this, or the render after the first would lack it. Helm itself
refuses to install over a CRD that came from elsewhere, so only such a one is left out.
*/}}
{{- $live := lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" $kind.crd }}
{{- $owner := dig "metadata" "annotations" (dict) $live }}
{{- $ours := and (eq (get $owner "meta.helm.sh/release-name") $.Release.Name) (eq (get $owner "meta.helm.sh/release-namespace") $.Release.Namespace) }}
{{- if and (or $ours (not $live)) (not (has $kind.crd ($.Values.crds.except | default list))) }}
{{- $crd := printf "files/%s.yaml" $kind.crd | $.Files.Get | fromYaml }}
---
{{ merge $crd (dict "metadata" (dict "labels" (include "dogwatch.labels" $ | fromYaml))) | toYaml }}
{{- end }}
{{- end }}
{{- end }}
