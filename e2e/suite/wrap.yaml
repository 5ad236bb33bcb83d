# A kopf operator as it would be deployed without dogwatch.
apiVersion: v1
kind: ServiceAccount
metadata: {name: operator}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: dogwatch-e2e-wrap}
rules:
  - {apiGroups: [example.com], resources: [widgets], verbs: [list, watch, patch]}
  - {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: [list, watch]}
  - {apiGroups: [""], resources: [namespaces], verbs: [list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [""], resources: [pods, pods/log, pods/exec, pods/portforward], verbs: [get, create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: dogwatch-e2e-wrap}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: dogwatch-e2e-wrap}
subjects: [{kind: ServiceAccount, namespace: dogwatch-e2e-wrap, name: operator}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: widgets}
spec:
  replicas: 1
  selector: {matchLabels: {app: widgets}}
  template:
    metadata: {labels: {app: widgets}}
    spec:
      serviceAccountName: operator
      securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: operator
          image: localhost/kopf:e2e
          command: [/opt/kopf/bin/python, -m, kopf]
          args: [run, -A, "--liveness=http://0.0.0.0:8080/healthz", /operator/widgets.py]
          livenessProbe: {httpGet: {path: /healthz, port: 8080}}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
          volumeMounts: [{name: operator, mountPath: /operator}]
      volumes: [{name: operator, configMap: {name: operator}}]
