"""Joining a cluster, seeing what it has, and checking its nodes."""

import logging
import os
import re
import signal
import socket
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any, NamedTuple

from quantkit.core.errors import DeviceError, UsageError
from quantkit.executor.ray.compatibility import NodeRequirements, find_mismatches, name_node

LOCAL = "local"
_MODEL = "accelerator_type:"
_CONNECT_SECONDS = 20
_MOST_CORES = 8  # for one worker, whose threads share Python's lock
_CORES_IN_USE = 0.85


class Capacity(NamedTuple):
    """Workers are all of one shape, so that any can take the place of one that is lost."""

    device: str
    workers: int
    cores: int
    """Of each worker."""
    nodes: list[dict[str, Any]]
    """Those that can hold one, as Ray describes them."""
    warnings: list[str]

    @property
    def gpu_models(self) -> set[str]:
        """As far as Ray knows them."""
        keys = (key for node in self.nodes for key in node["Resources"] if self.device == "cuda")
        return {key.removeprefix(_MODEL) for key in keys if key.startswith(_MODEL)}

    @property
    def resources(self) -> dict[str, int]:
        return {"num_cpus": self.cores, "num_gpus": int(self.device == "cuda")}


@contextmanager
def connected(address: str) -> Iterator[None]:
    """A connection that the caller has made already is used, and left open."""
    if address == LOCAL:  # Ray reads these as it is imported
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on any system, its switch for loopback
    import ray

    if ray.is_initialized():
        if address not in ("auto", joined := ray.get_runtime_context().gcs_address):
            raise UsageError(f"This process has joined the Ray cluster at {joined}. Give that address, or auto.")
        yield
        return
    with redirect_stdout(sys.stderr), _joined(address):  # Ray prints its news of nodes where the report belongs
        yield


@contextmanager
def _joined(address: str) -> Iterator[None]:
    import ray

    on_termination = signal.getsignal(signal.SIGTERM)
    try:
        try:
            if match := re.fullmatch(r"\[?([^/]+?)\]?:(\d+)", address):  # Ray would try a wrong one for minutes
                socket.create_connection((match[1], int(match[2])), _CONNECT_SECONDS).close()
            settings = {"include_dashboard": False} if address == LOCAL else {}
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **settings)
        except Exception as error:
            raise DeviceError(
                f"Cannot {'start Ray' if address == LOCAL else f'join the Ray cluster at {address}'}: "
                f"{last_line(error)}. `ray status` shows whether a cluster runs, and `--ray local` starts one here."
            ) from None
        finally:
            if on_termination is not None and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, on_termination)  # Ray's own handler exits without a word
        yield
    finally:
        ray.shutdown()


def live_nodes() -> list[dict[str, Any]]:
    import ray

    return [node for node in ray.nodes() if node["Alive"]]


def find_capacity(nodes: Sequence[dict[str, Any]], device: str) -> Capacity:
    gpus, cores = ([int(node["Resources"].get(kind, 0)) for node in nodes] for kind in ("GPU", "CPU"))
    if device == "cuda" or (device == "auto" and any(gpus)):
        if not any(gpus):
            raise DeviceError("No node of the Ray cluster has a GPU. Add some, or use --device cpu.")
        idle = sum(1 for count, others in zip(gpus, cores, strict=True) if others and not count)
        warnings = [f"Only the cluster's GPUs were used, so {idle} of its {len(nodes)} nodes did no work."]
        able = [node for node, count in zip(nodes, gpus, strict=True) if count]
        return Capacity("cuda", sum(gpus), 0, able, warnings if idle and device == "auto" else [])
    if not any(cores):
        raise DeviceError("No node of the Ray cluster offers a core. Start its workers first.")
    sizes = range(_MOST_CORES, 0, -1)
    size = next(n for n in sizes if sum(count // n * n for count in cores) >= _CORES_IN_USE * sum(cores))
    able = [node for node, count in zip(nodes, cores, strict=True) if count >= size]
    return Capacity("cpu", sum(count // size for count in cores), size, able, [])


def check_nodes(nodes: Sequence[dict[str, Any]], requirements: NodeRequirements) -> None:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    ask = ray.remote(num_cpus=0)(find_mismatches)
    on = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
    answers = [ask.options(scheduling_strategy=each).remote(requirements) for each in on]
    faults = []
    for node, answer in zip(nodes, answers, strict=True):
        try:
            found = ray.get(answer)
        except ray.exceptions.RayError as error:
            if all(each["NodeID"] != node["NodeID"] for each in live_nodes()):
                continue
            found = [f"cannot run quantkit {requirements.packages['quantkit']}: {last_line(error)}. Install it there."]
        faults += [f"{name_node(node['NodeID'], node['NodeManagerHostname'])} {found[0]}"] if found else []
    if faults:
        raise DeviceError(f"{faults[0]} {len(faults)} of {len(nodes)} nodes failed the check, and no work was begun.")


def last_line(error: BaseException) -> str:
    """Ray's messages hold whole tracebacks."""
    return (str(error).strip().splitlines() or [type(error).__name__])[-1].strip().rstrip(".")
