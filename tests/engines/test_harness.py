"""The harness that runs the engines stays on this machine."""

import pytest

from tests.support.engines.offline import refuse_outside_hosts


@pytest.mark.parametrize("event", ["socket.connect", "socket.sendto"])
def test_only_loopback_is_allowed(event):
    """The hook is called as Python would call it, so no socket is opened."""
    refuse_outside_hosts(event, (None, ("127.0.0.1", 80)))
    refuse_outside_hosts(event, (None, "/tmp/a-unix-socket"))
    with pytest.raises(PermissionError, match="only loopback"):
        refuse_outside_hosts(event, (None, ("host.invalid", 80)))


def test_other_names_are_not_looked_up():
    refuse_outside_hosts("socket.getaddrinfo", ("localhost", 80))
    with pytest.raises(PermissionError, match=r"host\.invalid"):
        refuse_outside_hosts("socket.getaddrinfo", ("host.invalid", 80))
