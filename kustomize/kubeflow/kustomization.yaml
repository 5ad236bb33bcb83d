# Lays dogwatch over Kubeflow's own manifests, in place of their notebook controller. Name it under
# `components` in the kustomization that lists those. See docs/migrate-kubeflow.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - dogwatch.yaml
# The old controller's manifests must stay: they hold the CRD, the users' roles and our ServiceAccount.
replicas:
  - {name: notebook-controller-deployment, count: 0}
# Each profile's policy admits only api/kernels, which hides work in a terminal or an editor. Kubeflow's
# mesh-wide `global-deny-all` is an ALLOW policy with no rules, so one rule in it admits the other two
# signals everywhere. A policy of our own would shut out all other traffic in a mesh that lacks that one.
# The test fails the build if someone has given it rules of their own, which this would replace.
patches:
  - target: {group: security.istio.io, kind: AuthorizationPolicy, name: global-deny-all}
    patch: |
      - {op: test, path: /spec, value: {}}
      - op: add
        path: /spec/rules
        value:
          - from:
              - source:
                  principals: [cluster.local/ns/kubeflow/sa/notebook-controller-service-account]
            to:
              - operation:
                  methods: [GET]
                  paths: ["*/api/terminals", "*/api/status"]
