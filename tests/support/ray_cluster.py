"""Run a Ray cluster of two nodes that talks to loopback alone: print its address, and stop when standard input ends."""

import os
import secrets
import sys

ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this makes Ray bind to loopback and not look for its IP
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
}


def serve():
    os.environ.update(ENVIRONMENT | {"RAY_AUTH_TOKEN": os.environ["RAY_AUTH_TOKEN"]})
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    # Even with the dashboard and usage statistics off, this process asks cloud metadata services and reports home.
    assert Node.start_api_server
    Node.start_api_server = lambda *args, **kwargs: None
    cluster = Cluster()
    for _ in range(2):
        # A stated count of TPUs stops the detection that would ask Google's metadata service.
        cluster.add_node(node_ip_address="127.0.0.1", include_dashboard=False, no_monitor=True, resources={"TPU": 0})
    print(cluster.address, flush=True)
    sys.stdin.read()
    cluster.shutdown()


if __name__ == "__main__":
    serve()
