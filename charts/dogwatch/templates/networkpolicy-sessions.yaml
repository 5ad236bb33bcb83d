{{- $sessions := .Values.jupyterServer }}
{{- if and $sessions.enabled $sessions.networkPolicy.enabled }}
{{- range $sessions.networkPolicy.namespaces | default .Values.scope.namespaces }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "dogwatch.fullname" $ }}-jupyterservers
  namespace: {{ quote . }}
  labels:
    {{- include "dogwatch.labels" $ | nindent 4 }}
  annotations:
    # Sessions outlive the release, and must not be left open.
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    helm.sh/resource-policy: keep
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  podSelector:
    matchLabels:
      {{- merge (dict "app.kubernetes.io/component" "jupyterserver") $sessions.selectorLabels | toYaml | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    # Jupyter's own port would bypass the authenticating proxy.
    - ports: [{protocol: TCP, port: 4180}]
  egress:
    - ports: [{protocol: UDP, port: 53}, {protocol: TCP, port: 53}]
    - to:
        - ipBlock:
            cidr: 0.0.0.0/0
            except: {{ toJson $sessions.networkPolicy.blockedRanges }}
    {{- with $sessions.networkPolicy.extraEgress }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}
{{- end }}
