"""A temporary folder of placeholder files, through which the local readers can open a checkpoint on the hub.

Placeholders for weights are empty, so code that bypasses `remote` reads nothing rather than zeros.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from quantkit.core import limits
from quantkit.io.hub.address import Address, Selection, select
from quantkit.io.remote import RemoteFile, in_parallel, open_repository, register_files

_POINTER_BYTES = 1024  # a Git LFS pointer is smaller
_CONFIG_BYTES = 64 << 10
_CHUNK_BYTES = 32 << 20


@contextmanager
def mirrored(address: Address, token: str | None, all_side_files: bool) -> Iterator[tuple[Path, Path, str, Selection]]:
    """Yield the temporary root, the folder OWNER/MODEL@COMMIT inside it, the full commit and the selected files.

    `all_side_files` fetches every side file at once. Otherwise large side files are fetched only if they are read.
    """
    repository, sizes = open_repository(address.repo_id, address.revision, token)
    with TemporaryDirectory(prefix="quantkit-", ignore_cleanup_errors=True) as temporary:
        root = Path(temporary).resolve()
        folder = root / f"{address.repo_id}@{repository.commit[:12]}"

        def remote_file(name: str) -> RemoteFile:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            size = sizes[name]
            return RemoteFile(repository, name, repository.fetch_size(name) if size is None else size)

        def fetch_text(name: str) -> Path:
            limits.TEXT_BYTES.check((file := remote_file(name)).size, name)
            return _download(file, folder)

        selection = select(address, sizes, fetch_text)
        weights = set(selection.weights)

        def create(name: str) -> RemoteFile | None:
            file = remote_file(name)
            if name not in weights and (all_side_files or _should_prefetch(file)):
                _download(file, folder)
                return None
            (folder / name).touch()
            os.truncate(folder / name, 0 if name in weights else file.size)  # layouts stat side files
            return file

        names = [name for name in (*selection.others, *selection.weights) if not (folder / name).exists()]
        with register_files({str(folder / file.name): file for file in in_parallel(create, names) if file}):
            yield root, folder, repository.commit, selection


def _should_prefetch(file: RemoteFile) -> bool:
    is_config = file.name.endswith(".json") and "/" not in file.name
    is_config = is_config and (file.size <= _CONFIG_BYTES or file.name.startswith(("config.", "tokenizer")))
    return (is_config and file.size <= limits.TEXT_BYTES.max) or file.size < _POINTER_BYTES


def _download(file: RemoteFile, folder: Path) -> Path:
    with (path := folder / file.name).open("wb") as handle:
        for start in range(0, file.size, _CHUNK_BYTES):
            handle.write(file.fetch(start, min(start + _CHUNK_BYTES, file.size)))
    return path
