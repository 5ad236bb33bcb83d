apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: notebooks.kubeflow.org
  # Deleting a CRD deletes every session of its kind.
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    helm.sh/resource-policy: keep
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  group: kubeflow.org
  scope: Namespaced
  names:
    kind: Notebook
    listKind: NotebookList
    plural: notebooks
    singular: notebook
  versions:
    - name: v1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Ready, type: integer, jsonPath: .status.readyReplicas}
        - {name: Stopped, type: string, jsonPath: .metadata.annotations.kubeflow-resource-stopped}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: A Notebook runs one pod for interactive work.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [template]
              properties:
                template:
                  type: object
                  required: [spec]
                  properties:
                    spec:
                      description: A PodSpec, passed to the StatefulSet whole. The first container is the server.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      required: [containers]
                      properties:
                        containers:
                          type: array
                          minItems: 1
                          items:
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                            required: [name, image]
                            properties:
                              name: {type: string}
                              image: {type: string}
            status:
              type: object
              required: [conditions, containerState, readyReplicas]
              properties:
                readyReplicas:
                  description: 1 while the pod is ready, else 0.
                  type: integer
                  format: int32
                containerState:
                  description: The state of the server's container.
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                conditions:
                  description: The pod's conditions.
                  type: array
                  items:
                    type: object
                    required: [type, status]
                    properties:
                      type: {type: string}
                      status: {type: string}
                      reason: {type: string}
                      message: {type: string}
                      lastProbeTime: {type: string, format: date-time}
                      lastTransitionTime: {type: string, format: date-time}
    - name: v1beta1
      served: true
      storage: false
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Ready, type: integer, jsonPath: .status.readyReplicas}
        - {name: Stopped, type: string, jsonPath: .metadata.annotations.kubeflow-resource-stopped}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: A Notebook runs one pod for interactive work.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [template]
              properties:
                template:
                  type: object
                  required: [spec]
                  properties:
                    spec:
                      description: A PodSpec, passed to the StatefulSet whole. The first container is the server.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      required: [containers]
                      properties:
                        containers:
                          type: array
                          minItems: 1
                          items:
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                            required: [name, image]
                            properties:
                              name: {type: string}
                              image: {type: string}
            status:
              type: object
              required: [conditions, containerState, readyReplicas]
              properties:
                readyReplicas:
                  description: 1 while the pod is ready, else 0.
                  type: integer
                  format: int32
                containerState:
                  description: The state of the server's container.
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                conditions:
                  description: The pod's conditions.
                  type: array
                  items:
                    type: object
                    required: [type, status]
                    properties:
                      type: {type: string}
                      status: {type: string}
                      reason: {type: string}
                      message: {type: string}
                      lastProbeTime: {type: string, format: date-time}
                      lastTransitionTime: {type: string, format: date-time}
    - name: v1alpha1
      served: true
      storage: false
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Ready, type: integer, jsonPath: .status.readyReplicas}
        - {name: Stopped, type: string, jsonPath: .metadata.annotations.kubeflow-resource-stopped}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: A Notebook runs one pod for interactive work.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [template]
              properties:
                template:
                  type: object
                  required: [spec]
                  properties:
                    spec:
                      description: A PodSpec, passed to the StatefulSet whole. The first container is the server.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      required: [containers]
                      properties:
                        containers:
                          type: array
                          minItems: 1
                          items:
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                            required: [name, image]
                            properties:
                              name: {type: string}
                              image: {type: string}
            status:
              type: object
              required: [conditions, containerState, readyReplicas]
              properties:
                readyReplicas:
                  description: 1 while the pod is ready, else 0.
                  type: integer
                  format: int32
                containerState:
                  description: The state of the server's container.
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                conditions:
                  description: The pod's conditions.
                  type: array
                  items:
                    type: object
                    required: [type, status]
                    properties:
                      type: {type: string}
                      status: {type: string}
                      reason: {type: string}
                      message: {type: string}
                      lastProbeTime: {type: string, format: date-time}
                      lastTransitionTime: {type: string, format: date-time}
