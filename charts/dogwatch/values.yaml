# Durations carry a unit: 30s, 15m, 1.5h. A limit that is empty here is off.

# Replicas share the namespaces and stand in for each other. Run at least two.
replicaCount: 3

image:
  repository: localhost/dogwatch
  # Defaults to the chart's appVersion.
  tag: ""
  # sha256:..., which wins over the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Replaces "dogwatch" in names and in the label app.kubernetes.io/name. It cannot be changed later.
nameOverride: ""
# The name of the release's objects. Defaults to RELEASE-dogwatch, or to the release's name if
# that contains "dogwatch".
fullnameOverride: ""
# Added to every object, and to the pods.
commonLabels: {}
# Further objects. One that is given as a string is a template.
extraObjects: []

# With neither of these set, every namespace is served, through a ClusterRole.
scope:
  # Serve only these, through a Role in each. They must exist.
  namespaces: []
  # Serve only the namespaces whose labels match, such as "tier in (research)".
  namespaceSelector: ""

ring:
  # The prefix of the Leases. Defaults to the name of the release's objects.
  name: ""
  # The ring changes to this count once every replica asks for it. Replicas beyond it hold none.
  shards: 12
  # The longest that a faulty replica keeps a shard from a healthy one: 5s to 5m.
  leaseDuration: 15s
  # How many other replicas keep each shard cached: 0, 1 or 2. Unset, it is 1.
  standbys: null
  # An emptyDir by which a restarted container knows that its former process has ended.
  stateVolume: true
  # How often each cache is compared with a consistent list.
  auditPeriod: 5m
  # NAMESPACE/NAME of the old controller's leader Lease. dogwatch waits for it, then holds it.
  predecessorLease: ""

crds:
  # Install the CRDs of the enabled kinds. Neither uninstalling nor a sync deletes them.
  enabled: false
  # CRDs that come from elsewhere, such as notebooks.kubeflow.org. Helm and Flux find that out by
  # themselves; Argo CD and "helm template" must be told.
  except: []

clusterDomain: cluster.local

# With next-start, an edit of a running session waits for its next start or restart.
applyEdits: default

# Culling settings that apply to every kind.
culling:
  # Report what would be stopped or deleted, and leave it running.
  dryRun: false
  # For each replica.
  maxStopsPerMinute: 60
  probeTimeout: 10s

# Kubeflow's Notebook.
notebook:
  enabled: true
  # Give pods that have no security context fsGroup 100.
  addFsGroup: true
  routing:
    # none, istio or gateway-api.
    mode: none
    gateway: kubeflow/kubeflow-gateway
    host: "*"
  culling:
    enabled: false
    # Or "never".
    idleTime: 24h
    # A shorter limit for notebooks that hold a GPU.
    idleTimeGpu: ""
    # Bounds on the limit that an annotation may ask for. With no maximum it can only shorten;
    # "never" lets users opt out.
    idleTimeMin: 5m
    idleTimeMax: ""
    checkPeriod: 1m
    # How long before a stop an Event warns of it.
    warningTime: 15m
    # CPU use above this, such as 100m, counts as activity. Needs the metrics API.
    cpuThreshold: ""
    # Stop a notebook that has answered no probe, or whose pod has been failing, for this long.
    unreachableTime: ""
    failedTime: ""

# Amalthea's JupyterServer. Enabling it gives dogwatch the served namespaces' Secrets.
jupyterServer:
  enabled: false
  # The proxy beside each new session: without OIDC, and with it.
  proxyImage: traefik:v2.5
  oauth2ProxyImage: quay.io/oauth2-proxy/oauth2-proxy:v7.6.0
  # Labels for new children and pods. When replacing Amalthea, use its release's
  # app.kubernetes.io/name and app.kubernetes.io/instance.
  selectorLabels: {}
  schedulerName: ""
  # Further resources that spec.patches may create, such as {name: jobs, group: batch}.
  # Whoever can create a JupyterServer can then create these.
  extraChildResources: []
  # The longest wait before a refused write is tried again.
  retryPeriod: 1m
  idleCheckPeriod: 5m
  # CPU use above this counts as activity. Without the metrics API no session is ever idle
  # unless this is empty.
  cpuThreshold: 200m
  resourceUsage:
    # Report CPU, memory and disk use in the status. Needs the metrics API, and grants pods/exec.
    enabled: false
    period: 30s
  # Restarts after which a crashing container counts as failed.
  restartLimit: 3
  initRestartLimit: 1
  # Let the starting and failed thresholds also delete a session that has run before, with its
  # claim, as Amalthea does. Otherwise it is hibernated.
  deleteUsedSessions: false
  # Let patches give a pod hostNetwork, which no NetworkPolicy covers. Needs networkPolicy.enabled: false.
  allowHostNetwork: false
  # Labels or annotations of a session to put on the sessions_* metrics.
  metricsLabels: []
  # Sessions accept traffic only through their proxy, and reach only DNS and the internet.
  networkPolicy:
    enabled: true
    # Defaults to scope.namespaces. Required when that is empty.
    namespaces: []
    blockedRanges: [10.0.0.0/8, 100.64.0.0/10, 169.254.0.0/16, 172.16.0.0/12, 192.168.0.0/16]
    # Further NetworkPolicy egress rules.
    extraEgress: []

log:
  # json or text.
  format: json
  level: info

tracing:
  # An OTLP collector, such as http://collector.monitoring:4318. Other OTEL_* go in extraEnv.
  endpoint: ""
  # http/protobuf or grpc.
  protocol: http/protobuf

# Serves /livez, /readyz, /metrics and /shards.
admin:
  # Use "[::]" on an IPv6 cluster.
  host: 0.0.0.0
  port: 8080

serviceAccount:
  create: true
  # Defaults to the name of the release's objects. Required when create is false.
  name: ""
  annotations: {}

rbac:
  # Grant the account what the enabled features need, and nothing else.
  create: true

# Gives Lease requests the API server's leader-election priority.
flowSchema:
  # A FlowSchema is cluster-scoped, so "auto" makes one only when scope.namespaces is empty.
  enabled: auto
  matchingPrecedence: 1000

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

# For dogwatch's own pods: only the admin port is open.
networkPolicy:
  enabled: false
  # NetworkPolicy peers that may reach it. Empty is everyone.
  adminFrom: []
  # NetworkPolicy egress rules. Empty is unrestricted. Allow DNS, the API server, the sessions
  # and the trace collector.
  egress: []

# These need the Prometheus operator's CRDs.
prometheus:
  podMonitor:
    enabled: false
    interval: 30s
    # Whatever labels your Prometheus selects by.
    labels: {}
  rules:
    enabled: false
    # The job label of dogwatch's series. Defaults to the PodMonitor's.
    job: ""
    labels: {}

grafana:
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"

# For up to 5,000 Notebooks, even when one replica holds or stands by for every shard. 20,000 need a
# request of 320Mi; docs/performance.md has other sizes. There is no CPU limit, because throttling
# delays Lease renewals.
resources:
  requests:
    cpu: 100m
    memory: 128Mi
  limits:
    memory: 1Gi

# How long a new replica must be ready before a rolling update takes the next old one.
minReadySeconds: 5

# /livez fails only when a restart would help: never for a 403 or an API outage.
livenessProbe:
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 3
readinessProbe:
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: 3

# Together these meet the "restricted" Pod Security level.
securityContext:
  runAsNonRoot: true
  seccompProfile:
    type: RuntimeDefault
containerSecurityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]

# A constraint without a labelSelector applies to this release's pods. Add one by zone only if every
# node has a zone: the scheduler applies no soft constraint on a node that lacks the key of one.
topologySpreadConstraints:
  - {maxSkew: 1, topologyKey: kubernetes.io/hostname, whenUnsatisfiable: ScheduleAnyway}
nodeSelector:
  kubernetes.io/os: linux
# Unless this has a podAntiAffinity, the chart adds one that prefers other nodes and other zones.
affinity: {}
# Unless these tolerate a node that is not ready or unreachable, the chart does so for 30 s.
tolerations: []
priorityClassName: ""

# Added to the pod or to the dogwatch container as written.
podLabels: {}
podAnnotations: {}
extraArgs: []
extraEnv: []
initContainers: []
extraContainers: []
volumes: []
volumeMounts: []
