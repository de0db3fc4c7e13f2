"""Join a Ray cluster, or start one that stays on this machine and serves only this user."""

import logging
import os
import re
import signal
import socket
import stat
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

from quantkit.core.errors import DeviceError, QuantkitError, UsageError

LOCAL = "local"
_CONNECT_SECONDS = 20
_TOKEN_FILE = "~/.ray/auth_token"
_LOCAL_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any OS, this keeps Ray on loopback
}


@contextmanager
def connected(address: str) -> Iterator[None]:
    """Connect to the cluster. If the caller is already connected, use that connection and leave it open."""
    import ray

    if ray.is_initialized():
        if address not in ("auto", joined := ray.get_runtime_context().gcs_address):
            raise UsageError(f"This process has joined the Ray cluster at {joined}. Give that address, or auto.")
        yield
        return
    _check_token_file()
    with redirect_stdout(sys.stderr), ExitStack() as stack:  # Ray's node events would mix with the report
        settings = stack.enter_context(_private_cluster()) if address == LOCAL else {}
        stack.callback(ray.shutdown)
        _init(address, settings)
        yield


def security_warnings(address: str) -> list[str]:
    """By default a local cluster asks for a token, which Ray generates and keeps in ~/.ray/auth_token."""
    if address != LOCAL:
        return []
    risk = "so other users of this machine could run code in the local Ray cluster"
    if _is_authentication_disabled():
        return [f"RAY_AUTH_MODE is disabled, {risk}."]
    if _token_origin() == _TOKEN_FILE and Path(_TOKEN_FILE).expanduser().stat().st_mode & stat.S_IROTH:
        return [f"{_TOKEN_FILE} is readable by everyone, {risk}. Run `chmod 600 {_TOKEN_FILE}`."]
    return []


def result_of(call: Any) -> Any:
    """Wait for a remote call, and raise its error as a local run would."""
    import ray

    try:
        return ray.get(call)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, QuantkitError):
            raise error.cause from None
        raise
    except ray.exceptions.RayError as error:
        cause = last_line(error).partition(". ")[0]
        raise DeviceError(
            f"Ray gave up on a worker: {cause}. If nodes run out of memory, set a lower --max-memory."
        ) from None


def last_line(error: BaseException) -> str:
    """Return the last line of an error, since Ray's messages contain whole tracebacks."""
    return (str(error).strip().splitlines() or [type(error).__name__])[-1].strip().rstrip(".")


@contextmanager
def _private_cluster() -> Iterator[dict[str, Any]]:
    """Yield the arguments of `ray.init` for a cluster that contacts nothing outside this machine.

    Even with the dashboard and usage statistics off, Ray starts a server that only reports usage, and that asks the
    clouds' metadata addresses where it runs. No setting turns it off, so it is patched out. If Ray renames what is
    patched here, this fails before anything has started.
    """
    parent = os.environ.get("RAY_TMPDIR", "/tmp")  # not TMPDIR, because the path of a socket must be short
    os.makedirs(parent, exist_ok=True)
    with (
        mock.patch.dict(os.environ, _LOCAL_ENVIRONMENT),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),  # this process read the variable earlier
        mock.patch("ray._private.node.Node.start_api_server"),
        TemporaryDirectory(prefix="ray-", dir=parent, ignore_cleanup_errors=True) as private,
    ):
        # Ray opens its folder of sockets and logs to everyone, so it goes inside one that others cannot enter.
        # On a machine with TPUs, Ray would ask Google's metadata address about them.
        yield {"include_dashboard": False, "resources": {"TPU": 0}, "_temp_dir": f"{private}/ray"}


def _init(address: str, settings: dict[str, Any]) -> None:
    import ray

    sigterm_handler = signal.getsignal(signal.SIGTERM)
    try:
        if match := re.fullmatch(r"\[?([^/]+?)\]?:(\d+)", address):  # Ray retries a bad address for minutes
            socket.create_connection((match[1], int(match[2])), _CONNECT_SECONDS).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **settings)
    except ray.exceptions.AuthenticationError:
        raise DeviceError(f"Cannot join the Ray cluster at {address}: {_explain_authentication()}") from None
    except Exception as error:
        raise DeviceError(
            f"Cannot {'start Ray' if address == LOCAL else f'join the Ray cluster at {address}'}: "
            f"{last_line(error)}. `ray status` shows whether a cluster runs, and `--ray local` starts one here."
        ) from None
    finally:
        if sigterm_handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, sigterm_handler)  # Ray's own handler exits silently


def _is_authentication_disabled() -> bool:
    return os.environ.get("RAY_AUTH_MODE", "").lower() == "disabled"


def _token_origin() -> str | None:
    """Name the first place that has a token, in the order in which Ray looks."""
    variables = [name for name in ("RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH") if os.environ.get(name)]
    return variables[0] if variables else _TOKEN_FILE if os.path.exists(os.path.expanduser(_TOKEN_FILE)) else None


def _check_token_file() -> None:
    """Ray aborts the whole process if RAY_AUTH_TOKEN_PATH names no token."""
    if _token_origin() == "RAY_AUTH_TOKEN_PATH":
        path = os.environ["RAY_AUTH_TOKEN_PATH"]
        if not (os.path.isfile(path) and os.access(path, os.R_OK) and Path(path).read_bytes().strip()):
            raise DeviceError(f"RAY_AUTH_TOKEN_PATH names {path}, which is missing, unreadable or empty. Correct it.")


def _explain_authentication() -> str:
    fix = "Set RAY_AUTH_MODE=token, and set RAY_AUTH_TOKEN to what `ray get-auth-token` prints on the head node."
    if _is_authentication_disabled():
        return f"it needs a token, and RAY_AUTH_MODE is disabled here. {fix}"
    origin = _token_origin()
    fault = f"it does not accept the token in {origin}" if origin else "this machine has no Ray token"
    return f"{fault}. {fix} If the cluster runs without authentication, set RAY_AUTH_MODE=disabled."
