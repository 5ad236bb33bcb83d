# Lays dogwatch over Kubeflow's own manifests, in place of their notebook controller. Name it under
# `components` in the kustomization that lists those. See docs/migrate-kubeflow.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - dogwatch.yaml
# The old controller's manifests must stay: they hold the CRD, the users' roles and our ServiceAccount.
replicas:
  - {name: notebook-controller-deployment, count: 0}
