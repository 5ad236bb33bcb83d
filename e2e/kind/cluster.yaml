# `provider` replaces the words in capitals, and appends the workers.
apiVersion: kind.x-k8s.io/v1alpha4
kind: Cluster
nodes:
  - role: control-plane
    image: &image kindest/node:v1.34.3
    extraMounts:
      - { hostPath: "POLICY_FILE", containerPath: /audit/policy.yaml, readOnly: true }
      - { hostPath: "LOG_FOLDER", containerPath: /audit/logs }
    kubeadmConfigPatches:
      - |
        kind: ClusterConfiguration
        # A node's /tmp is in memory. On a slow disk, etcd would add to the times that the suite measures.
        etcd:
          local: { dataDir: /tmp/etcd }
        apiServer:
          extraArgs:
            audit-log-path: /audit/logs/audit.log
            audit-policy-file: /audit/policy.yaml
            enable-admission-plugins: NodeRestriction,OwnerReferencesPermissionEnforcement
          extraVolumes:
            - { name: audit, hostPath: /audit, mountPath: /audit }
