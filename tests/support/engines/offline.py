"""Keep an engine on this machine. Both report usage and look for the machine's outside address as they start."""

import os
import sys

LOOPBACK = "127.0.0.1"
_SETTINGS = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_HOST_IP": LOOPBACK,
    "SGLANG_HOST_IP": LOOPBACK,
    "GLOO_SOCKET_IFNAME": "lo",
}


def refuse_outside_hosts(event, arguments):
    """An audit hook. Python calls it before each lookup, connection or datagram, and gives up if it raises."""
    if event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto", "socket.sendmsg") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in (None, LOOPBACK, "::1", "localhost"):
        raise PermissionError(f"The tests allow only loopback, not {host}.")


def go_offline():
    os.environ.update(_SETTINGS)
    sys.addaudithook(refuse_outside_hosts)
