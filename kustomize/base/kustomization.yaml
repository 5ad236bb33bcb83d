# dogwatch and the Notebook CRD, for a cluster without Kubeflow. See docs/install.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - dogwatch.yaml
