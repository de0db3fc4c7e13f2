"""Size a Ray cluster's workers, and check that each node is compatible with the driver."""

import hashlib
import os
import socket
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

from quantkit.core import plugins
from quantkit.core.errors import DeviceError
from quantkit.core.names import some_of
from quantkit.core.version import __version__
from quantkit.executor.prefetch import remote_files
from quantkit.executor.ray.session import last_line
from quantkit.executor.tasks import Job

_GPU_MODEL_PREFIX = "accelerator_type:"
_MAX_CORES = 8  # for one worker, whose threads share the GIL
_MIN_CORE_UTILIZATION = 0.85


class Capacity(NamedTuple):
    """The workers that fit on a cluster. All have the same resources, so that any can replace a lost one."""

    device: str
    workers: int
    cores: int
    """The cores of each worker."""
    nodes: list[dict[str, Any]]
    """The nodes that can host a worker, as `ray.nodes()` describes them."""
    warnings: list[str]

    @property
    def resources(self) -> dict[str, int]:
        """What one worker reserves, as options of `ray.remote`."""
        return {"num_cpus": self.cores, "num_gpus": int(self.device == "cuda")}

    @property
    def gpu_models(self) -> set[str]:
        """The GPU models of these nodes, as far as Ray detects them."""
        keys = (key for node in self.nodes for key in node["Resources"] if self.device == "cuda")
        return {key.removeprefix(_GPU_MODEL_PREFIX) for key in keys if key.startswith(_GPU_MODEL_PREFIX)}


class NodeRequirements(NamedTuple):
    packages: dict[str, str]
    inputs: dict[str, tuple[int, int] | None]
    """The size and mtime, in seconds, of each file that the jobs read."""
    folder: Path | None
    """The folder for attempts. Its name is new in each run, so a node that sees it shares the driver's storage."""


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
        eligible = [node for node, count in zip(nodes, gpus, strict=True) if count]
        return Capacity("cuda", sum(gpus), 0, eligible, warnings if idle and device == "auto" else [])
    if not any(cores):
        raise DeviceError("No node of the Ray cluster offers a core. Start its workers first.")
    sizes = range(_MAX_CORES, 0, -1)
    size = next(n for n in sizes if sum(count // n * n for count in cores) >= _MIN_CORE_UTILIZATION * sum(cores))
    eligible = [node for node, count in zip(nodes, cores, strict=True) if count >= size]
    return Capacity("cpu", sum(count // size for count in cores), size, eligible, [])


def check_nodes(nodes: Sequence[dict[str, Any]], requirements: NodeRequirements) -> None:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    remote_check = ray.remote(num_cpus=0)(find_mismatch)
    placements = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
    answers = [remote_check.options(scheduling_strategy=each).remote(requirements) for each in placements]
    failures = []
    for node, answer in zip(nodes, answers, strict=True):
        try:
            found = ray.get(answer)
        except ray.exceptions.RayError as error:
            if all(each["NodeID"] != node["NodeID"] for each in live_nodes()):
                continue
            found = f"cannot run quantkit {requirements.packages['quantkit']}: {last_line(error)}. Install it there."
        if found:
            failures.append(f"{name_node(node['NodeID'], node['NodeManagerHostname'])} {found}")
    if failures:
        raise DeviceError(
            f"{failures[0]} {len(failures)} of {len(nodes)} nodes failed the check, and no work was begun."
        )


def requirements_for_jobs(jobs: Sequence[Job], folder: Path) -> NodeRequirements:
    tensors = [part for job in jobs for part in job.source.parts.values()]
    tensors += [job.importance.tensor for job in jobs if job.importance]
    paths = {tensor.path for tensor in tensors} - remote_files(jobs).keys()
    return NodeRequirements(_packages(), {path: _stamp(path) for path in sorted(paths)}, folder)


def requirements_for_download(probe: Path) -> NodeRequirements:
    """Return the requirements that can be checked before a download. `probe` is a new file in the hub cache."""
    return NodeRequirements(_packages(), {str(probe): _stamp(str(probe))}, None)


def find_mismatch(requirements: NodeRequirements) -> str | None:
    """Return the first requirement that this node fails, with the fix, as a phrase to follow the node's name."""
    here, driver = _packages(), requirements.packages
    for name in sorted(here.keys() | driver.keys()):
        if here.get(name) != driver.get(name):
            found, wanted = (f"{name} {each[name]}" if name in each else f"no {name}" for each in (here, driver))
            return f"has {found}, and the driver has {wanted}. Install the same quantkit and plugins on every node."

    stamps = {path: _stamp(path) for path in requirements.inputs}
    fix = "Put the source where every node mounts it at the same path. For a hub id, set HF_HOME or use --stream."
    if unreadable := [path for path, stamp in stamps.items() if stamp is None]:
        return f"cannot read {some_of(unreadable)}. {fix}"
    if different := [path for path, stamp in stamps.items() if stamp != requirements.inputs[path]]:
        return f"sees {some_of(different)} with another size or time than the driver does. {fix}"

    try:
        if requirements.folder:
            TemporaryFile(dir=requirements.folder).close()
    except OSError as error:
        fix = "Put the destination on storage that every node mounts at the same path, and may write."
        return f"cannot write {requirements.folder}: {error.strerror}. {fix}"
    return None


def name_node(node_id: str, host: str | None = None) -> str:
    return f"{host or socket.gethostname()} (node {node_id[:8]})"


def _packages() -> dict[str, str]:
    """Return the package versions. quantkit's includes a hash of its code, since commits can share a version."""
    digest = hashlib.sha256()
    for file in sorted(Path(__file__).parents[2].rglob("*.py")):
        digest.update(file.read_bytes())
    return plugins.packages() | {"quantkit": f"{__version__} ({digest.hexdigest()[:8]})"}


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        with open(path, "rb") as file:  # opening also refreshes NFS's attribute cache
            found = os.fstat(file.fileno())
    except OSError:
        return None
    return found.st_size, int(found.st_mtime)
