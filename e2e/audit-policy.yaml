# Every request by dogwatch and by wrapped operators, reads and watches included, and nobody else's.
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules:
  # The body says who holds the Lease.
  - level: Request
    userGroups: &ours ["system:serviceaccounts:dogwatch-e2e", "system:serviceaccounts:dogwatch-e2e-wrap"]
    verbs: [create, update]
    resources: [{group: coordination.k8s.io, resources: [leases]}]
  - level: Metadata
    userGroups: *ours
