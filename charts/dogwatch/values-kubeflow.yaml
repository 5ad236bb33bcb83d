# Replaces Kubeflow's notebook controller. Install into the `kubeflow` namespace, following
# docs/migrate-kubeflow.md, and copy your culling settings into notebook.culling.

# Each profile's AuthorizationPolicy lets only this account probe a notebook.
serviceAccount:
  create: false
  name: notebook-controller-service-account

ring:
  predecessorLease: kubeflow/kubeflow-notebook-controller

notebook:
  routing:
    mode: istio

# Probes need the sidecar, which proves that identity. Unless Istio runs its CNI plugin, the
# injected istio-init container needs NET_ADMIN and NET_RAW, and so a `privileged` namespace.
podLabels:
  sidecar.istio.io/inject: "true"
podAnnotations:
  # The API server is reached directly, so that Envoy cannot stall a watch or a Lease renewal.
  traffic.sidecar.istio.io/excludeOutboundPorts: "443"
  # Lets Prometheus scrape from outside the mesh.
  traffic.sidecar.istio.io/excludeInboundPorts: "8080"
  # Envoy starts before dogwatch, and outlives the 5 s in which dogwatch hands over.
  proxy.istio.io/config: |
    holdApplicationUntilProxyStarts: true
    terminationDrainDuration: 15s

# Each profile's policy admits only api/kernels, which hides work in a terminal or an editor. This admits
# the other two signals, in every profile. In a mesh that has no ALLOW policy, the first one shuts out all
# that it does not name, so it is made only where Helm finds Kubeflow's own mesh-wide `global-deny-all`.
extraObjects:
  - |
    {{- if .Capabilities.APIVersions.Has "security.istio.io/v1beta1" }}
    {{- $denyAll := lookup "security.istio.io/v1beta1" "AuthorizationPolicy" "istio-system" "global-deny-all" }}
    {{- if and $denyAll (not $denyAll.spec) }}
    apiVersion: security.istio.io/v1beta1
    kind: AuthorizationPolicy
    metadata:
      name: {{ .Release.Name }}-notebook-probes
      namespace: istio-system
      labels: {{- include "dogwatch.labels" . | nindent 4 }}
    spec:
      action: ALLOW
      rules:
        - from:
            - source:
                principals: [cluster.local/ns/{{ .Release.Namespace }}/sa/{{ .Values.serviceAccount.name }}]
          to:
            - operation:
                methods: [GET]
                paths: ["*/api/terminals", "*/api/status"]
    {{- end }}
    {{- end }}
