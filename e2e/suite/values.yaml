crds: {enabled: true}
image: {pullPolicy: Never}
log: {format: text}
notebook:
  culling: {enabled: true, idleTime: 15s, idleTimeMin: 1s, checkPeriod: 2s}
jupyterServer:
  enabled: true
  proxyImage: localhost/traefik:e2e
  oauth2ProxyImage: localhost/oauth2-proxy:e2e
  networkPolicy:
    # The identity provider is a pod there, and so not on the internet.
    extraEgress: [{to: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: dogwatch-e2e-tools}}}]}]
  cpuThreshold: "" # there is no metrics API
  idleCheckPeriod: 1s
  resourceUsage: {enabled: true, period: 1s}
