# One of these operators as its authors would deploy it. Its liveness and readiness probes have the default times.
# The tests fill in the words in capitals.
apiVersion: v1
kind: Service
metadata: {name: widgets}
spec:
  selector: {app: widgets}
  ports: [{port: 80, targetPort: http}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: widgets, namespace: default}
spec:
  replicas: REPLICAS
  selector: {matchLabels: {app: widgets}}
  template:
    metadata: {labels: {app: widgets}}
    spec:
      containers:
        - name: operator
          image: none
          command: COMMAND
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: HTTP_ADDR, value: "$(POD_IP):8080"}
          ports: [{name: http, containerPort: 8080}]
          startupProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 1, failureThreshold: 120}
          livenessProbe: {httpGet: {path: /healthz, port: http}}
          readinessProbe: {httpGet: {path: /healthz, port: http}}
