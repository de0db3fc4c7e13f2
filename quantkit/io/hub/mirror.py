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
from quantkit.io.remote import RemoteFile, in_parallel, register_files
from quantkit.io.remote.receipts import HashPass
from quantkit.io.remote.repository import Listing

_POINTER_BYTES = 1024  # a Git LFS pointer is smaller
_CONFIG_BYTES = 64 << 10
_CHUNK_BYTES = 32 << 20


@contextmanager
def mirrored(address: Address, listing: Listing, for_conversion: bool) -> Iterator[tuple[Path, Path, Selection]]:
    """Yield the temporary root, the folder OWNER/MODEL@COMMIT inside it, and the selected files.

    `for_conversion` fetches every side file at once, and keeps receipts for the weights, which the executor verifies.
    Otherwise large side files are fetched only if they are read.
    """
    repository, files = listing
    with TemporaryDirectory(prefix="quantkit-", ignore_cleanup_errors=True) as temporary:
        root = Path(temporary).resolve()
        folder = root / f"{address.repo_id}@{repository.commit[:12]}"

        def remote_file(name: str) -> RemoteFile:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            size, hash = repository.describe(name) if files[name].size is None else files[name]
            return RemoteFile(repository, name, size or 0, hash if for_conversion else None)

        def fetch_text(name: str) -> Path:
            limits.TEXT_BYTES.check((file := remote_file(name)).size, name)
            return _download(file, folder)

        selection = select(address, files, fetch_text)
        weights = set(selection.weights)

        def create(name: str) -> RemoteFile | None:
            file = remote_file(name)
            if name not in weights and (for_conversion or _should_prefetch(file)):
                _download(file, folder)
                return None
            (folder / name).touch()
            os.truncate(folder / name, 0 if name in weights else file.size)  # layouts stat side files
            return file

        names = [name for name in (*selection.others, *selection.weights) if not (folder / name).exists()]
        with register_files({str(folder / file.name): file for file in in_parallel(create, names) if file}):
            yield root, folder, selection


def _should_prefetch(file: RemoteFile) -> bool:
    is_config = file.name.endswith(".json") and "/" not in file.name
    is_config = is_config and (file.size <= _CONFIG_BYTES or file.name.startswith(("config.", "tokenizer")))
    return (is_config and file.size <= limits.TEXT_BYTES.max) or file.size < _POINTER_BYTES


def _download(file: RemoteFile, folder: Path) -> Path:
    verification = file.receipts and HashPass(file.receipts)
    with (path := folder / file.name).open("wb") as handle:
        for start in range(0, file.size, _CHUNK_BYTES):
            handle.write(data := file.fetch(start, min(start + _CHUNK_BYTES, file.size)))
            if verification:
                verification.update(data)
    return path
