"""A Kubernetes cluster of plain processes, which lives as long as one command.

The control plane and the command share one set of namespaces, and each worker has its own. A
bridge in the control plane's network is the switch that joins them.
"""

NETWORK = "10.200.0"
CONTROL_PLANE_IP = f"{NETWORK}.1"
SWITCH = "switch"
POD_CIDR = "10.244.0.0/16"
SERVICE_CIDR = "10.96.0.0/16"
API_SERVICE_IP = "10.96.0.1"
PAUSE_IMAGE = "localhost/pause:e2e"


class NodeError(Exception):
    """The cluster cannot start, or has lost one of its parts."""
