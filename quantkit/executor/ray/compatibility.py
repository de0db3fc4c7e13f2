"""What a node must have in common with the driver. Checked before any work, and again by each worker."""

import hashlib
import os
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

from quantkit.core import plugins
from quantkit.core.names import some_of
from quantkit.core.version import __version__
from quantkit.executor.prefetch import remote_files
from quantkit.executor.tasks import Job
from quantkit.io.remote import RemoteFile


class NodeRequirements(NamedTuple):
    packages: dict[str, str]
    inputs: dict[str, tuple[int, int] | None]
    """The size of each file that jobs read, and its time of modification in seconds."""
    on_hub: dict[str, RemoteFile]
    folder: Path | None
    """Where attempts are written. Its name is new in each run, so a node that has it shares the storage."""


def requirements_for_jobs(jobs: Sequence[Job], folder: Path) -> NodeRequirements:
    on_hub = remote_files(jobs)
    tensors = (tensor for job in jobs for tensor in (*job.source.parts.values(), job.importance) if tensor)
    paths = {tensor.path for tensor in tensors} - on_hub.keys()
    return NodeRequirements(_packages(), {path: _stamp(path) for path in sorted(paths)}, on_hub, folder)


def requirements_for_download(probe: Path) -> NodeRequirements:
    """What can be checked before a source is downloaded. `probe` is a new file in the cache."""
    return NodeRequirements(_packages(), {str(probe): _stamp(str(probe))}, {}, None)


def find_mismatches(requirements: NodeRequirements) -> list[str]:
    """How this node differs. Each goes on from the node's name, and ends with the way out."""
    return [*_of_packages(requirements), *_of_inputs(requirements), *_of_folder(requirements)]


def name_node(node_id: str, host: str | None = None) -> str:
    return f"{host or socket.gethostname()} (node {node_id[:8]})"


def _of_packages(requirements: NodeRequirements) -> Iterator[str]:
    here = _packages()
    for name in sorted(here.keys() | requirements.packages.keys()):
        if here.get(name) != requirements.packages.get(name):
            found, wanted = (
                f"{name} {each[name]}" if name in each else f"no {name}" for each in (here, requirements.packages)
            )
            yield f"has {found}, and the driver has {wanted}. Install the same quantkit and plugins on every node."


def _of_inputs(requirements: NodeRequirements) -> Iterator[str]:
    found = {path: _stamp(path) for path in requirements.inputs}
    way_out = "Put the source where every node mounts it at the same path. For a hub id, set HF_HOME or use --stream."
    if unseen := [path for path, stamp in found.items() if stamp is None]:
        yield f"cannot read {some_of(unseen)}. {way_out}"
    elif others := [path for path, stamp in found.items() if stamp != requirements.inputs[path]]:
        yield f"sees {some_of(others)} with another size or time than the driver does. {way_out}"


def _of_folder(requirements: NodeRequirements) -> Iterator[str]:
    try:
        if requirements.folder:
            TemporaryFile(dir=requirements.folder).close()
    except OSError as error:
        yield (
            f"cannot write {requirements.folder}: {error.strerror}. "
            "Put the destination on storage that every node mounts at the same path, and may write."
        )


def _packages() -> dict[str, str]:
    """Clones of different commits have one version, so quantkit's is given with a digest of its code."""
    digest = hashlib.sha256()
    for file in sorted(Path(__file__).parents[2].rglob("*.py")):
        digest.update(file.read_bytes())
    return plugins.packages() | {"quantkit": f"{__version__} ({digest.hexdigest()[:8]})"}


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        with open(path, "rb") as file:  # opening also makes NFS look again
            found = os.fstat(file.fileno())
    except OSError:
        return None
    return found.st_size, int(found.st_mtime)
