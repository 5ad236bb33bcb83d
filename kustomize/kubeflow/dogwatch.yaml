# Generated from the chart by kustomize/generate.py. Patch it; do not edit it.
---
# Source: dogwatch/templates/poddisruptionbudget.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: "dogwatch"
  namespace: "kubeflow"
  labels:
    app.kubernetes.io/component: controller
    app.kubernetes.io/instance: dogwatch
    app.kubernetes.io/managed-by: kustomize
    app.kubernetes.io/name: dogwatch
    app.kubernetes.io/version: 0.2.0
    helm.sh/chart: dogwatch-0.2.0
spec:
  maxUnavailable: 1
  # A replica that is not ready serves nothing, so it must not hold up a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: "dogwatch"
      app.kubernetes.io/instance: "dogwatch"
      app.kubernetes.io/component: controller

---
# Source: dogwatch/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    app.kubernetes.io/component: controller
    app.kubernetes.io/instance: dogwatch
    app.kubernetes.io/managed-by: kustomize
    app.kubernetes.io/name: dogwatch
    app.kubernetes.io/version: 0.2.0
    helm.sh/chart: dogwatch-0.2.0
  name: dogwatch-sessions
rules:
  - {apiGroups: [""], resources: [namespaces], verbs: [get]}
  - {apiGroups: [kubeflow.org], resources: [notebooks], verbs: [list, watch, patch]}
  - {apiGroups: [kubeflow.org], resources: [notebooks/status], verbs: [patch]}
  - {apiGroups: [kubeflow.org], resources: [notebooks/finalizers], verbs: [update]}
  - {apiGroups: [apps], resources: [statefulsets], verbs: [list, watch, create, patch]}
  - {apiGroups: [""], resources: [services], verbs: [list, watch, create, patch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, delete]}
  - {apiGroups: [""], resources: [events], verbs: [get, list, watch, create, patch]}
  - {apiGroups: [networking.istio.io], resources: [virtualservices], verbs: [list, watch, create, patch]}
---
# Source: dogwatch/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  labels:
    app.kubernetes.io/component: controller
    app.kubernetes.io/instance: dogwatch
    app.kubernetes.io/managed-by: kustomize
    app.kubernetes.io/name: dogwatch
    app.kubernetes.io/version: 0.2.0
    helm.sh/chart: dogwatch-0.2.0
  name: dogwatch-sessions
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: dogwatch-sessions}
subjects:
  - kind: ServiceAccount
    name: "notebook-controller-service-account"
    namespace: "kubeflow"
---
# Source: dogwatch/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  labels:
    app.kubernetes.io/component: controller
    app.kubernetes.io/instance: dogwatch
    app.kubernetes.io/managed-by: kustomize
    app.kubernetes.io/name: dogwatch
    app.kubernetes.io/version: 0.2.0
    helm.sh/chart: dogwatch-0.2.0
  name: dogwatch-ring
  namespace: kubeflow
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, create, update, delete]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
# Source: dogwatch/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  labels:
    app.kubernetes.io/component: controller
    app.kubernetes.io/instance: dogwatch
    app.kubernetes.io/managed-by: kustomize
    app.kubernetes.io/name: dogwatch
    app.kubernetes.io/version: 0.2.0
    helm.sh/chart: dogwatch-0.2.0
  name: dogwatch-predecessor
  namespace: kubeflow
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: ["kubeflow-notebook-controller"], verbs: [get, update]}
  # RBAC cannot limit a create to one name.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
---
# Source: dogwatch/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  labels:
    app.kubernetes.io/component: controller
    app.kubernetes.io/instance: dogwatch
    app.kubernetes.io/managed-by: kustomize
    app.kubernetes.io/name: dogwatch
    app.kubernetes.io/version: 0.2.0
    helm.sh/chart: dogwatch-0.2.0
  name: dogwatch-ring
  namespace: kubeflow
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: dogwatch-ring}
subjects:
  - kind: ServiceAccount
    name: "notebook-controller-service-account"
    namespace: "kubeflow"
---
# Source: dogwatch/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  labels:
    app.kubernetes.io/component: controller
    app.kubernetes.io/instance: dogwatch
    app.kubernetes.io/managed-by: kustomize
    app.kubernetes.io/name: dogwatch
    app.kubernetes.io/version: 0.2.0
    helm.sh/chart: dogwatch-0.2.0
  name: dogwatch-predecessor
  namespace: kubeflow
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: dogwatch-predecessor}
subjects:
  - kind: ServiceAccount
    name: "notebook-controller-service-account"
    namespace: "kubeflow"

---
# Source: dogwatch/templates/deployment.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: "dogwatch"
  namespace: "kubeflow"
  labels:
    app.kubernetes.io/component: controller
    app.kubernetes.io/instance: dogwatch
    app.kubernetes.io/managed-by: kustomize
    app.kubernetes.io/name: dogwatch
    app.kubernetes.io/version: 0.2.0
    helm.sh/chart: dogwatch-0.2.0
spec:
  replicas: 3
  # An old replica goes only once its successor is ready, which it is when every shard has a
  # standby. The old one hands its shards over as it goes.
  minReadySeconds: 5
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      app.kubernetes.io/name: "dogwatch"
      app.kubernetes.io/instance: "dogwatch"
      app.kubernetes.io/component: controller
  template:
    metadata:
      labels:
        app.kubernetes.io/component: controller
        app.kubernetes.io/instance: dogwatch
        app.kubernetes.io/managed-by: kustomize
        app.kubernetes.io/name: dogwatch
        app.kubernetes.io/version: 0.2.0
        helm.sh/chart: dogwatch-0.2.0
        sidecar.istio.io/inject: "true"
      annotations:
        kubectl.kubernetes.io/default-container: dogwatch
        proxy.istio.io/config: |
          holdApplicationUntilProxyStarts: true
          terminationDrainDuration: 15s
        traffic.sidecar.istio.io/excludeInboundPorts: "8080"
        traffic.sidecar.istio.io/excludeOutboundPorts: "443"
    spec:
      serviceAccountName: "notebook-controller-service-account"
      automountServiceAccountToken: true
      # A Service named dogwatch-something would otherwise set DOGWATCH_* variables.
      enableServiceLinks: false
      containers:
        - name: dogwatch
          image: "localhost/dogwatch:0.2.0"
          imagePullPolicy: IfNotPresent
          args: ["run"]
          env:
            - name: DOGWATCH_IDENTITY
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: DOGWATCH_NODE
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            # Empty unless the cluster copies this label from the node.
            - name: DOGWATCH_ZONE
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['topology.kubernetes.io/zone']"}
            - name: DOGWATCH_STATE_DIR
              value: /run/dogwatch
            - name: DOGWATCH_ADD_FSGROUP
              value: "true"
            - name: DOGWATCH_ADMIN_ADDR
              value: "0.0.0.0:8080"
            - name: DOGWATCH_APPLY_EDITS
              value: "default"
            - name: DOGWATCH_AUDIT_PERIOD
              value: "5m"
            - name: DOGWATCH_CLUSTER_DOMAIN
              value: "cluster.local"
            - name: DOGWATCH_CULL_DRY_RUN
              value: "false"
            - name: DOGWATCH_CULL_IDLE_TIME
              value: "24h"
            - name: DOGWATCH_CULL_IDLE_TIME_MIN
              value: "5m"
            - name: DOGWATCH_CULL_MAX_STOPS_PER_MINUTE
              value: "60"
            - name: DOGWATCH_CULL_WARNING_TIME
              value: "15m"
            - name: DOGWATCH_ENABLE_CULLING
              value: "false"
            - name: DOGWATCH_GATEWAY
              value: "kubeflow/kubeflow-gateway"
            - name: DOGWATCH_GATEWAY_HOST
              value: "*"
            - name: DOGWATCH_IDLENESS_CHECK_PERIOD
              value: "1m"
            - name: DOGWATCH_KINDS
              value: "notebook"
            - name: DOGWATCH_LEASE_DURATION
              value: "15s"
            - name: DOGWATCH_LEASE_NAMESPACE
              value: "kubeflow"
            - name: DOGWATCH_LOG_FORMAT
              value: "json"
            - name: DOGWATCH_LOG_LEVEL
              value: "info"
            - name: DOGWATCH_PREDECESSOR_LEASE
              value: "kubeflow/kubeflow-notebook-controller"
            - name: DOGWATCH_PROBE_TIMEOUT
              value: "10s"
            - name: DOGWATCH_RING
              value: "dogwatch"
            - name: DOGWATCH_ROUTING
              value: "istio"
            - name: DOGWATCH_SHARDS
              value: "12"
          ports:
            - {name: admin, containerPort: 8080}
          livenessProbe:
            httpGet: {path: /livez, port: admin}
            failureThreshold: 3
            periodSeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            failureThreshold: 3
            periodSeconds: 2
            timeoutSeconds: 2
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            limits:
              memory: 1Gi
            requests:
              cpu: 100m
              memory: 128Mi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            readOnlyRootFilesystem: true
          volumeMounts:
            - mountPath: /run/dogwatch
              name: dogwatch-state
      topologySpreadConstraints:
        - labelSelector:
            matchLabels:
              app.kubernetes.io/component: controller
              app.kubernetes.io/instance: dogwatch
              app.kubernetes.io/name: dogwatch
          matchLabelKeys:
          - pod-template-hash
          maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
          - podAffinityTerm:
              labelSelector:
                matchLabels:
                  app.kubernetes.io/component: controller
                  app.kubernetes.io/instance: dogwatch
                  app.kubernetes.io/name: dogwatch
              matchLabelKeys:
              - pod-template-hash
              topologyKey: kubernetes.io/hostname
            weight: 100
          - podAffinityTerm:
              labelSelector:
                matchLabels:
                  app.kubernetes.io/component: controller
                  app.kubernetes.io/instance: dogwatch
                  app.kubernetes.io/name: dogwatch
              matchLabelKeys:
              - pod-template-hash
              topologyKey: topology.kubernetes.io/zone
            weight: 100
      tolerations:
        - effect: NoExecute
          key: node.kubernetes.io/not-ready
          operator: Exists
          tolerationSeconds: 30
        - effect: NoExecute
          key: node.kubernetes.io/unreachable
          operator: Exists
          tolerationSeconds: 30
      nodeSelector:
        kubernetes.io/os: linux
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      volumes:
        - emptyDir:
            medium: Memory
            sizeLimit: 1Mi
          name: dogwatch-state

---
# Source: dogwatch/templates/flowschema.yaml
# Without this, a Lease renewal waits in the same queue as the account's own large LISTs.
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: dogwatch-leases
  labels:
    app.kubernetes.io/component: controller
    app.kubernetes.io/instance: dogwatch
    app.kubernetes.io/managed-by: kustomize
    app.kubernetes.io/name: dogwatch
    app.kubernetes.io/version: 0.2.0
    helm.sh/chart: dogwatch-0.2.0
spec:
  matchingPrecedence: 1000
  priorityLevelConfiguration: {name: leader-election}
  distinguisherMethod: {type: ByUser}
  rules:
    - subjects:
        - kind: ServiceAccount
          serviceAccount:
            name: "notebook-controller-service-account"
            namespace: "kubeflow"
      resourceRules:
        - apiGroups: [coordination.k8s.io]
          resources: [leases]
          verbs: ["*"]
          namespaces: ["*"]
