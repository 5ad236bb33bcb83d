"""The daemons and their settings."""

from pathlib import Path

from . import API_SERVICE_IP, CONTROL_PLANE_IP, PAUSE_IMAGE, POD_CIDR, SERVICE_CIDR
from .credentials import Authority, write_json
from .supervisor import Supervisor

AUDIT_POLICY = Path(__file__).resolve().parent.parent / "audit-policy.yaml"
ETCD = "http://127.0.0.1:2379"
# Each node has its own.
STATE = Path("/run/node")


def start_containerd(node: Supervisor, pod_cidr: str) -> None:
    bridge = {
        "type": "bridge",
        "isDefaultGateway": True,
        "hairpinMode": True,
        "ipam": {"type": "host-local", "subnet": pod_cidr},
    }
    network = {"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]}
    write_json(STATE / "cni/pods.conflist", network)
    config = STATE / "containerd.toml"
    config.write_text(f"""
        version = 2
        # This plugin would make a folder in the machine's /opt.
        disabled_plugins = ["io.containerd.internal.v1.opt"]
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{PAUSE_IMAGE}"
        # Works without CAP_SYS_RESOURCE.
        restrict_oom_score_adj = true
        cni = {{ bin_dir = "/usr/lib/cni", conf_dir = "{STATE}/cni" }}
    """)
    node.start("containerd", {"config": config})


def start_api_server(node: Supervisor, authority: Authority) -> None:
    names = (f"IP:{CONTROL_PLANE_IP}", f"IP:{API_SERVICE_IP}", "DNS:kubernetes.default.svc")
    serving = authority.issue("api-server", "/CN=kube-apiserver", *names)
    to_kubelet = authority.issue("to-kubelet", "/O=system:masters/CN=kube-apiserver")
    tokens = authority.issue("tokens", "/CN=service-accounts")
    node.start(
        "etcd",
        {"data-dir": "/var/lib/etcd", "listen-client-urls": ETCD, "advertise-client-urls": ETCD},
    )
    node.start(
        "kube-apiserver",
        {
            "advertise-address": CONTROL_PLANE_IP,
            "audit-log-path": node.logs / "audit.log",
            "audit-policy-file": AUDIT_POLICY,
            "authorization-mode": "Node,RBAC",
            "client-ca-file": authority.root.certificate,
            # As on OpenShift: setting blockOwnerDeletion then takes a right of its own.
            "enable-admission-plugins": "OwnerReferencesPermissionEnforcement",
            "etcd-servers": ETCD,
            "kubelet-client-certificate": to_kubelet.certificate,
            "kubelet-client-key": to_kubelet.key,
            "kubelet-preferred-address-types": "InternalIP",
            "service-account-issuer": "https://kubernetes.default.svc",
            "service-account-key-file": tokens.certificate,
            "service-account-signing-key-file": tokens.key,
            "service-cluster-ip-range": SERVICE_CIDR,
            "tls-cert-file": serving.certificate,
            "tls-private-key-file": serving.key,
        },
    )


def start_controllers(node: Supervisor, authority: Authority) -> None:
    alone: dict[str, object] = {"leader-elect": "false", "secure-port": 0}
    node.start(
        "kube-controller-manager",
        {
            **alone,
            "kubeconfig": authority.kubeconfig("manager", "/CN=system:kube-controller-manager"),
            "flex-volume-plugin-dir": STATE / "volume-plugins",
            "root-ca-file": authority.root.certificate,
            "use-service-account-credentials": "true",
        },
    )
    scheduler = authority.kubeconfig("scheduler", "/CN=system:kube-scheduler")
    node.start("kube-scheduler", {**alone, "kubeconfig": scheduler})


def start_kubelet(node: Supervisor, credentials: Path, address: str) -> None:
    config = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"x509": {"clientCAFile": credentials / "ca.crt"}},
        "clusterDNS": [CONTROL_PLANE_IP],
        "clusterDomain": "cluster.local",
        "volumePluginDir": STATE / "volume-plugins",
        # The machine is not the kubelet's to judge, and no image could be pulled again.
        "evictionHard": {"memory.available": "100Mi"},
        "failCgroupV1": False,
        "failSwapOn": False,
        "imageGCHighThresholdPercent": 100,
        "oomScoreAdj": 0,
    }
    node.start(
        "kubelet",
        {
            "config": write_json(STATE / "kubelet.json", config),
            "kubeconfig": credentials / "kubelet.kubeconfig",
            "node-ip": address,
        },
    )


def start_proxy(node: Supervisor, kubeconfig: Path, node_name: str) -> None:
    node.start(
        "kube-proxy",
        {
            "cluster-cidr": POD_CIDR,
            "hostname-override": node_name,
            "kubeconfig": kubeconfig,
            # Zero leaves these machine-wide settings as they are.
            "conntrack-max-per-core": 0,
            "oom-score-adj": 0,
        },
    )


def start_dns(node: Supervisor, admin: Path) -> None:
    corefile = STATE / "Corefile"
    corefile.write_text(f"""
        . {{
            bind {CONTROL_PLANE_IP}
            kubernetes cluster.local {{
                kubeconfig {admin} local
            }}
        }}
    """)
    node.start("coredns", {"conf": corefile})
