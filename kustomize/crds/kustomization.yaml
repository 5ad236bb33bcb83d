# The Notebook CRD. Deleting it deletes every Notebook, so it is not part of ../base.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - dogwatch.yaml
