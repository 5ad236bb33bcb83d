# Generated from the chart by kustomize/generate.py. Patch it; do not edit it.
---
# Source: dogwatch/templates/crds.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    helm.sh/resource-policy: keep
    kustomize.toolkit.fluxcd.io/prune: disabled
  labels:
    app.kubernetes.io/component: controller
    app.kubernetes.io/instance: dogwatch
    app.kubernetes.io/managed-by: kustomize
    app.kubernetes.io/name: dogwatch
    app.kubernetes.io/version: 0.2.0
    helm.sh/chart: dogwatch-0.2.0
  name: notebooks.kubeflow.org
spec:
  group: kubeflow.org
  names:
    kind: Notebook
    listKind: NotebookList
    plural: notebooks
    singular: notebook
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.readyReplicas
      name: Ready
      type: integer
    - jsonPath: .metadata.annotations.kubeflow-resource-stopped
      name: Stopped
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1
    schema:
      openAPIV3Schema:
        description: A Notebook runs one pod for interactive work.
        properties:
          spec:
            properties:
              template:
                properties:
                  spec:
                    description: A PodSpec, passed to the StatefulSet whole. The first
                      container is the server.
                    properties:
                      containers:
                        items:
                          properties:
                            image:
                              type: string
                            name:
                              type: string
                          required:
                          - name
                          - image
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        minItems: 1
                        type: array
                    required:
                    - containers
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                required:
                - spec
                type: object
            required:
            - template
            type: object
          status:
            properties:
              conditions:
                description: The pod's conditions.
                items:
                  properties:
                    lastProbeTime:
                      format: date-time
                      type: string
                    lastTransitionTime:
                      format: date-time
                      type: string
                    message:
                      type: string
                    reason:
                      type: string
                    status:
                      type: string
                    type:
                      type: string
                  required:
                  - type
                  - status
                  type: object
                type: array
              containerState:
                description: The state of the server's container.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              readyReplicas:
                description: 1 while the pod is ready, else 0.
                format: int32
                type: integer
            required:
            - conditions
            - containerState
            - readyReplicas
            type: object
        required:
        - spec
        type: object
    served: true
    storage: true
    subresources:
      status: {}
  - additionalPrinterColumns:
    - jsonPath: .status.readyReplicas
      name: Ready
      type: integer
    - jsonPath: .metadata.annotations.kubeflow-resource-stopped
      name: Stopped
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1beta1
    schema:
      openAPIV3Schema:
        description: A Notebook runs one pod for interactive work.
        properties:
          spec:
            properties:
              template:
                properties:
                  spec:
                    description: A PodSpec, passed to the StatefulSet whole. The first
                      container is the server.
                    properties:
                      containers:
                        items:
                          properties:
                            image:
                              type: string
                            name:
                              type: string
                          required:
                          - name
                          - image
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        minItems: 1
                        type: array
                    required:
                    - containers
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                required:
                - spec
                type: object
            required:
            - template
            type: object
          status:
            properties:
              conditions:
                description: The pod's conditions.
                items:
                  properties:
                    lastProbeTime:
                      format: date-time
                      type: string
                    lastTransitionTime:
                      format: date-time
                      type: string
                    message:
                      type: string
                    reason:
                      type: string
                    status:
                      type: string
                    type:
                      type: string
                  required:
                  - type
                  - status
                  type: object
                type: array
              containerState:
                description: The state of the server's container.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              readyReplicas:
                description: 1 while the pod is ready, else 0.
                format: int32
                type: integer
            required:
            - conditions
            - containerState
            - readyReplicas
            type: object
        required:
        - spec
        type: object
    served: true
    storage: false
    subresources:
      status: {}
  - additionalPrinterColumns:
    - jsonPath: .status.readyReplicas
      name: Ready
      type: integer
    - jsonPath: .metadata.annotations.kubeflow-resource-stopped
      name: Stopped
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A Notebook runs one pod for interactive work.
        properties:
          spec:
            properties:
              template:
                properties:
                  spec:
                    description: A PodSpec, passed to the StatefulSet whole. The first
                      container is the server.
                    properties:
                      containers:
                        items:
                          properties:
                            image:
                              type: string
                            name:
                              type: string
                          required:
                          - name
                          - image
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        minItems: 1
                        type: array
                    required:
                    - containers
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                required:
                - spec
                type: object
            required:
            - template
            type: object
          status:
            properties:
              conditions:
                description: The pod's conditions.
                items:
                  properties:
                    lastProbeTime:
                      format: date-time
                      type: string
                    lastTransitionTime:
                      format: date-time
                      type: string
                    message:
                      type: string
                    reason:
                      type: string
                    status:
                      type: string
                    type:
                      type: string
                  required:
                  - type
                  - status
                  type: object
                type: array
              containerState:
                description: The state of the server's container.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              readyReplicas:
                description: 1 while the pod is ready, else 0.
                format: int32
                type: integer
            required:
            - conditions
            - containerState
            - readyReplicas
            type: object
        required:
        - spec
        type: object
    served: true
    storage: false
    subresources:
      status: {}
