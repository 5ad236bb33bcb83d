apiVersion: v1
kind: Namespace
metadata:
  name: dogwatch
  labels:
    pod-security.kubernetes.io/enforce: restricted
