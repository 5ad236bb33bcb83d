# dogwatch, for a cluster without Kubeflow. The Notebook CRD is in ../crds. See docs/install.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - dogwatch.yaml
