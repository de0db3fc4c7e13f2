"""A temporary folder that lets the readers of local checkpoints open one on the hub.

Weights have stand-ins that are empty, so whatever goes round `remote` finds no bytes rather than zeros.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from quantkit.core import limits
from quantkit.io.hub.address import Address
from quantkit.io.hub.selection import Selection, select
from quantkit.io.remote import RemoteFile, in_parallel, standing_in
from quantkit.io.transport import open_repository

_POINTER_BYTES = 1024  # a Git LFS pointer is smaller
_CONFIG_BYTES = 64 << 10
_PIECE_BYTES = 32 << 20


class Mirror(NamedTuple):
    root: Path
    """What follows it in a path is the hub id, its commit, and the file's name."""
    folder: Path
    commit: str
    selection: Selection


@contextmanager
def mirrored(address: Address, token: str | None, to_copy: bool) -> Iterator[Mirror]:
    """With `to_copy` all the side files are fetched. Otherwise the larger ones are, if and when they are read."""
    repository, sizes = open_repository(address.repo_id, address.revision, token)
    with TemporaryDirectory(prefix="quantkit-", ignore_cleanup_errors=True) as temporary:
        root = Path(temporary).resolve()
        folder = root / f"{address.repo_id}@{repository.commit[:12]}"

        def on_hub(name: str) -> RemoteFile:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            size = sizes[name]
            return RemoteFile(repository, name, repository.measure(name) if size is None else size)

        def fetch_text(name: str) -> Path:
            limits.TEXT_BYTES.check((file := on_hub(name)).size, name)
            return _store(file, folder)

        selection = select(address, sizes, fetch_text)
        weights = set(selection.weights)

        def place(name: str) -> RemoteFile | None:
            file = on_hub(name)
            if name not in weights and (to_copy or _is_surely_read(file)):
                _store(file, folder)
                return None
            (folder / name).touch()
            os.truncate(folder / name, 0 if name in weights else file.size)  # a layout asks for a side file's size
            return file

        names = [name for name in (*selection.others, *selection.weights) if not (folder / name).exists()]
        with standing_in({str(folder / file.name): file for file in in_parallel(place, names) if file}):
            yield Mirror(root, folder, repository.commit, selection)


def _is_surely_read(file: RemoteFile) -> bool:
    is_config = file.name.endswith(".json") and "/" not in file.name
    is_config = is_config and (file.size <= _CONFIG_BYTES or file.name.startswith(("config.", "tokenizer")))
    return (is_config and file.size <= limits.TEXT_BYTES.most) or file.size < _POINTER_BYTES


def _store(file: RemoteFile, folder: Path) -> Path:
    with (path := folder / file.name).open("wb") as handle:
        for start in range(0, file.size, _PIECE_BYTES):
            handle.write(file.fetch(start, min(start + _PIECE_BYTES, file.size)))
    return path
