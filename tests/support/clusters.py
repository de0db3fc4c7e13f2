"""Ray clusters of several nodes on this machine, which reach nothing beyond the loopback interface."""

import os
import secrets
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

RAY_TOKEN = secrets.token_hex(16)
_STORE_BYTES = 80 << 20  # the least that Ray takes
_FAST_HEALTH_CHECKS = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 4,
}


@contextmanager
def quiet_ray():
    """Keep Ray off the network, and have it ask for a token. Enter this context before Ray is imported.

    Even with its statistics off, Ray asks the clouds' metadata addresses where it runs, unless it finds a cluster's
    config in the home folder.
    """
    with TemporaryDirectory(prefix="ray-", dir="/tmp") as home:  # the path of a socket must be short
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        settings = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "nowhere",  # or it reports that they are off
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": RAY_TOKEN,
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        with mock.patch.dict(os.environ, settings):
            yield


@contextmanager
def local_cluster(nodes, **resources):
    """Start a head node that does no work, and `nodes` worker nodes."""
    from ray.cluster_utils import Cluster

    head = {"num_cpus": 0, "num_gpus": 0, "include_dashboard": False, "_system_config": _FAST_HEALTH_CHECKS}
    cluster = Cluster(initialize_head=True, head_node_args=head | {"object_store_memory": _STORE_BYTES})
    try:
        for _ in range(nodes):
            add_node(cluster, **resources)
        yield cluster
    finally:
        cluster.shutdown()


def add_node(cluster, **resources):
    return cluster.add_node(**{"num_cpus": 1, "num_gpus": 0, "object_store_memory": _STORE_BYTES} | resources)
