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


class Terms(NamedTuple):
    packages: dict[str, str]
    inputs: dict[str, tuple[int, int] | None]
    """The size of each file that jobs read, and its time of modification in seconds."""
    on_hub: dict[str, RemoteFile]
    folder: Path | None
    """Where attempts are written. Its name is new in each run, so a node that has it shares the storage."""


def draw_up(jobs: Sequence[Job], folder: Path) -> Terms:
    on_hub = remote_files(jobs)
    tensors = (tensor for job in jobs for tensor in (*job.source.parts.values(), job.importance) if tensor)
    paths = {tensor.path for tensor in tensors} - on_hub.keys()
    return Terms(_packages(), {path: _stamp(path) for path in sorted(paths)}, on_hub, folder)


def for_download(probe: Path) -> Terms:
    """What can be checked before a source is downloaded. `probe` is a new file in the cache."""
    return Terms(_packages(), {str(probe): _stamp(str(probe))}, {}, None)


def breaches(terms: Terms) -> list[str]:
    """How this node differs. Each goes on from the node's name, and ends with the way out."""
    return [*_of_packages(terms), *_of_inputs(terms), *_of_folder(terms)]


def name_node(node_id: str, host: str | None = None) -> str:
    return f"{host or socket.gethostname()} (node {node_id[:8]})"


def _of_packages(terms: Terms) -> Iterator[str]:
    here = _packages()
    for name in sorted(here.keys() | terms.packages.keys()):
        if here.get(name) != terms.packages.get(name):
            found, wanted = (
                f"{name} {each[name]}" if name in each else f"no {name}" for each in (here, terms.packages)
            )
            yield f"has {found}, and the driver has {wanted}. Install the same quantkit and plugins on every node."


def _of_inputs(terms: Terms) -> Iterator[str]:
    found = {path: _stamp(path) for path in terms.inputs}
    way_out = "Put the source where every node mounts it at the same path. For a hub id, set HF_HOME or use --stream."
    if unseen := [path for path, stamp in found.items() if stamp is None]:
        yield f"cannot read {some_of(unseen)}. {way_out}"
    elif others := [path for path, stamp in found.items() if stamp != terms.inputs[path]]:
        yield f"sees {some_of(others)} with another size or time than the driver does. {way_out}"


def _of_folder(terms: Terms) -> Iterator[str]:
    try:
        if terms.folder:
            TemporaryFile(dir=terms.folder).close()
    except OSError as error:
        yield (
            f"cannot write {terms.folder}: {error.strerror}. "
            "Put the destination on storage that every node mounts at the same path, and may write."
        )


def _packages() -> dict[str, str]:
    """Clones of different commits have one version, so quantkit's is given with a digest of its code."""
    digest = hashlib.sha256()
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(file.read_bytes())
    return plugins.packages() | {"quantkit": f"{__version__} ({digest.hexdigest()[:8]})"}


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        with open(path, "rb") as file:  # opening also makes NFS look again
            found = os.fstat(file.fileno())
    except OSError:
        return None
    return found.st_size, int(found.st_mtime)
