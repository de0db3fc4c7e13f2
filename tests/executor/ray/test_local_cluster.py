"""`--ray local` with a user's defaults, inside a network namespace from which nothing can leave."""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from ipaddress import ip_address

import pytest

from quantkit.executor.ray.session import security_warnings
from tests.support import tiny

pytestmark = [
    pytest.mark.skipif(not find_spec("ray"), reason="needs Ray: pip install 'quantkit[ray]'"),
    pytest.mark.slow,
]
ONLY_LOOPBACK = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
STRACE = ["strace", "-f", "-qq", "--seccomp-bpf", "-e", "trace=connect,sendto,sendmsg,sendmmsg"]
SOCKET_CALL = re.compile(r"_port=htons\((\d+)\).*?\"([\da-f.:]+)\"")

# Before the cluster stops, this notes what it listens on, who may enter its folder, and whether it asks for a token.
DRIVER = """
import json, os, subprocess, sys
import psutil, quantkit, ray

found = {}
STRANGER = "import ray, sys; ray.init(sys.argv[1])"

def look_around(done, total):
    if done == total and not found:
        found["listening"] = [each.laddr.ip for each in psutil.net_connections("tcp") if each.status == "LISTEN"]
        folder = ray._private.worker._global_node.get_temp_dir_path()
        found["mode"] = os.stat(os.path.dirname(folder)).st_mode & 0o777
        command = [sys.executable, "-c", STRANGER, ray.get_runtime_context().gcs_address]
        other = os.environ | {"RAY_AUTH_TOKEN": "another"}
        found["stranger"] = subprocess.run(command, env=other, capture_output=True, text=True).stderr

report = quantkit.convert(*sys.argv[1:], "bf16", ray="local", device="cpu", progress=look_around)
print(json.dumps(found | {"warnings": report.warnings}))
"""


@pytest.fixture
def isolated(tmp_path):
    """Runs a command in the namespace, and returns its JSON output and the addresses that its processes sent to."""
    if not all(map(shutil.which, ("unshare", "ip", "strace"))):
        pytest.skip("needs unshare, ip and strace")
    if subprocess.run([*ONLY_LOOPBACK, *STRACE, "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no network namespaces, or no tracing in them")

    def run(*command, **settings):
        defaults = {name: value for name, value in os.environ.items() if not re.match("RAY_|.*_proxy$", name, re.I)}
        result = subprocess.run(
            [*ONLY_LOOPBACK, *STRACE, "-o", tmp_path / "trace", sys.executable, *command],
            env=defaults | {"HOME": str(tmp_path)} | settings,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert result.returncode == 0, result.stderr
        calls = SOCKET_CALL.findall((tmp_path / "trace").read_text(errors="replace"))
        return json.loads(result.stdout), {(host, int(port)) for port, host in calls}

    return run


def is_loopback(host):
    return ip_address(host.removeprefix("::ffff:")).is_loopback


def assert_nothing_left_the_machine(peers):
    """A name server on loopback would pass its question on."""
    assert peers and not [(host, port) for host, port in peers if port == 53 or not is_loopback(host)]


def test_the_command_contacts_only_loopback(isolated, llama, tmp_path, convert):
    command = ["-m", "quantkit", "convert", llama, tmp_path / "dst", "--to", "int8:w8a16", "--json", "--device", "cpu"]
    report, peers = isolated(*command, "--ray", "local", RAY_AUTH_MODE="disabled")
    assert_nothing_left_the_machine(peers)
    assert report["cluster"]["nodes"] == 1
    assert ["other users of this machine" in each for each in report["warnings"]] == [True]
    assert tiny.files_of(tmp_path / "dst") == tiny.files_of(convert(llama, "int8:w8a16")[0])


def test_the_cluster_is_closed_to_others_even_if_ray_was_imported_first(isolated, llama, tmp_path):
    found, peers = isolated("-c", DRIVER, llama, tmp_path / "dst")
    assert_nothing_left_the_machine(peers)
    assert found["listening"] and all(map(is_loopback, found["listening"]))
    assert "AuthenticationError" in found["stranger"]
    assert (found["mode"], found["warnings"]) == (0o700, [])
    assert (tmp_path / ".ray/auth_token").stat().st_mode & 0o077 == 0


def test_a_token_file_that_others_can_read_gives_a_warning(tmp_path, monkeypatch):
    """Ray 2.59 creates it so."""
    for name in ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".ray").mkdir()
    (file := tmp_path / ".ray/auth_token").touch(0o600)
    assert security_warnings("local") == []
    file.chmod(0o644)
    assert "chmod 600 ~/.ray/auth_token" in security_warnings("local")[0]
