# The least that runs an operator on the library in the namespace `operators`, if its `main` calls
# `Settings::from_env` and `serve_admin`. Add a ClusterRole with `ring.rules().cluster` and with what
# your reconcilers write.
apiVersion: v1
kind: ServiceAccount
metadata: {name: my-operator, namespace: operators}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: my-operator, namespace: operators}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, watch, create, update, delete]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: my-operator, namespace: operators}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: my-operator}
subjects:
  - {kind: ServiceAccount, name: my-operator, namespace: operators}
---
# Without this, a Lease renewal waits in the same queue as the account's own large LISTs.
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata: {name: my-operator-leases}
spec:
  matchingPrecedence: 200
  priorityLevelConfiguration: {name: leader-election}
  distinguisherMethod: {type: ByUser}
  rules:
    - subjects:
        - kind: ServiceAccount
          serviceAccount: {name: my-operator, namespace: operators}
      resourceRules:
        - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: ["*"], namespaces: ["*"]}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: my-operator, namespace: operators}
spec:
  replicas: 3
  # An old replica goes only once every shard has a standby again.
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: my-operator}
  template:
    metadata:
      labels: {app: my-operator}
    spec:
      serviceAccountName: my-operator
      containers:
        - name: operator
          image: registry.example.com/my-operator:1
          env:
            - name: DOGWATCH_NODE
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - {name: DOGWATCH_STATE_DIR, value: /run/ring}
          ports:
            - {name: admin, containerPort: 8080}
          livenessProbe:
            httpGet: {path: /livez, port: admin}
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
          volumeMounts:
            - {name: ring, mountPath: /run/ring}
      volumes:
        - name: ring
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
