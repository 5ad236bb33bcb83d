# What calls the operator of wrap.yaml when it runs wrap_webhook.py too.
apiVersion: v1
kind: Service
metadata: {name: widgets}
spec:
  selector: {app: widgets}
  ports:
    - {name: health, port: 8080}
    - {name: webhook, port: 443, targetPort: 9443}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: dogwatch-e2e-wrap}
webhooks:
  - name: admit.example.com
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    objectSelector: {matchLabels: {admit: "true"}}
    rules: [{apiGroups: [example.com], apiVersions: [v1], resources: [widgets], operations: [CREATE]}]
    clientConfig:
      caBundle: AUTHORITY
      service: {namespace: dogwatch-e2e-wrap, name: widgets, path: /admit}
