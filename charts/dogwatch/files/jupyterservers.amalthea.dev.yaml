apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: jupyterservers.amalthea.dev
  # Deleting a CRD deletes every session of its kind.
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    helm.sh/resource-policy: keep
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  group: amalthea.dev
  scope: Namespaced
  names:
    kind: JupyterServer
    plural: jupyterservers
    singular: jupyterserver
    shortNames: [js]
  versions:
    # No status subresource: Amalthea has none, and its clients write the status with the object.
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Image, type: string, jsonPath: .spec.jupyterServer.image}
        - {name: URL, type: string, jsonPath: .status.create_fn.fullServerURL}
        - {name: Pod Status, type: string, jsonPath: .status.mainPod.status.phase}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: State, type: string, jsonPath: .status.state, priority: 1}
        - {name: Error, type: string, jsonPath: .status.error, priority: 1}
      schema:
        openAPIV3Schema:
          description: One user's Jupyter session, with its route, credentials and storage.
          type: object
          properties:
            spec:
              description: >-
                Once the session exists, only jupyterServer.hibernated, jupyterServer.resources
                and culling take effect at once. Other edits are named in status.pendingEdits.
              type: object
              properties:
                jupyterServer:
                  description: The container that runs Jupyter.
                  type: object
                  default: {}
                  properties:
                    image:
                      description: Its entry point must start Jupyter, and work as user 1000.
                      type: string
                      default: jupyter/minimal-notebook:latest
                    defaultUrl:
                      description: Where Jupyter sends a browser that opens the session's URL.
                      type: string
                      default: /lab
                    rootDir:
                      description: The folder that Jupyter shows. Keep it within storage.pvc.mountPath.
                      type: string
                      default: /home/jovyan/work
                    resources:
                      description: The container's requests and limits. Changing them restarts the pod.
                      type: object
                      default: {}
                      x-kubernetes-preserve-unknown-fields: true
                    hibernated:
                      description: True removes the pod and keeps everything else. Only files on a claim survive.
                      type: boolean
                      default: false
                routing:
                  description: The session's Ingress.
                  type: object
                  default: {}
                  properties:
                    host:
                      description: A host name without scheme or port. No session is created without one.
                      type: string
                    path:
                      description: The URL prefix on that host.
                      type: string
                      default: /
                    ingressAnnotations:
                      description: Copied to the Ingress.
                      type: object
                      default: {}
                      x-kubernetes-preserve-unknown-fields: true
                    tls:
                      description: HTTPS, terminated at the Ingress.
                      type: object
                      default: {}
                      properties:
                        enabled: {type: boolean, default: false}
                        secretName:
                          description: The Secret that holds the host's certificate.
                          type: string
                auth:
                  description: Who may use the session.
                  type: object
                  default: {}
                  properties:
                    token:
                      description: >-
                        Jupyter's token. Absent: a random one is stored in the session's Secret as
                        jupyterServerAppToken. Empty: Jupyter asks for none, which suits OIDC.
                      type: string
                    oidc:
                      description: Puts oauth2-proxy in front of Jupyter.
                      type: object
                      default: {}
                      properties:
                        enabled: {type: boolean, default: false}
                        issuerUrl: {type: string}
                        clientId: {type: string}
                        clientSecret:
                          description: Either the value, or a key of a Secret in this namespace.
                          type: object
                          oneOf:
                            - required: [value]
                            - required: [secretKeyRef]
                          properties:
                            value: {type: string}
                            secretKeyRef:
                              type: object
                              properties:
                                name: {type: string}
                                key: {type: string}
                        authorizedEmails:
                          description: Accepted values of the email claim.
                          type: array
                          default: []
                          items: {type: string}
                        authorizedGroups:
                          description: Accepted values of the groups claim.
                          type: array
                          default: []
                          items: {type: string}
                storage:
                  description: The workspace, a claim or an emptyDir.
                  type: object
                  default: {}
                  properties:
                    size:
                      description: The claim's request, or the emptyDir's limit.
                      default: 100Mi
                      x-kubernetes-int-or-string: true
                    pvc:
                      type: object
                      default: {}
                      properties:
                        enabled:
                          description: True keeps the workspace on a claim, which is deleted with the session.
                          type: boolean
                          default: false
                        storageClassName: {type: string}
                        mountPath:
                          description: Where the workspace is mounted, with or without a claim.
                          type: string
                          default: /home/jovyan/work
                culling:
                  description: Limits in seconds. Zero turns a limit off.
                  type: object
                  default: {}
                  properties:
                    idleSecondsThreshold:
                      description: Hibernate the session when it has been idle this long.
                      type: integer
                      minimum: 0
                      default: 0
                    maxAgeSecondsThreshold:
                      description: Hibernate the session when it has run this long, even while in use.
                      type: integer
                      minimum: 0
                      default: 0
                    startingSecondsThreshold:
                      description: After starting this long, hibernate the session, or delete it and its claim if it never ran.
                      type: integer
                      minimum: 0
                      default: 0
                    failedSecondsThreshold:
                      description: After failing this long, hibernate the session, or delete it and its claim if it never ran.
                      type: integer
                      minimum: 0
                      default: 0
                    hibernatedSecondsThreshold:
                      description: Delete the session and its claim when it has been hibernated this long.
                      type: integer
                      minimum: 0
                      default: 0
                patches:
                  description: >-
                    Applied in order, before the children are created, to one object that holds them under
                    the keys service, ingress, statefulset, configmap, secret and pvc.
                  type: array
                  default: []
                  items:
                    type: object
                    properties:
                      type:
                        type: string
                        enum: [application/json-patch+json, application/merge-patch+json]
                      patch:
                        description: A list of RFC 6902 operations, or an RFC 7386 object.
                        x-kubernetes-preserve-unknown-fields: true
            status:
              description: Written by the operator.
              type: object
              default: {children: {}, mainPod: {}}
              x-kubernetes-preserve-unknown-fields: true
