"""Whole models in huggingface_hub's cache."""

import secrets
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from quantkit.core.errors import CheckpointError
from quantkit.core.sizes import format_size
from quantkit.io.hub.address import Address
from quantkit.io.hub.selection import Selection, select
from quantkit.io.remote import in_parallel
from quantkit.io.transport import Repository, open_repository

_FILES_AT_ONCE = 8  # the library fetches each over several connections


def is_offline() -> bool:
    from huggingface_hub import constants

    return bool(constants.HF_HUB_OFFLINE)


def root() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).absolute()


def cached_snapshot(address: Address) -> Path:
    """The folder of the commit that the revision was when it was last fetched."""
    reference = _home(address.repo_id) / "refs" / address.revision
    commit = reference.read_text().strip() if reference.is_file() else address.revision
    if not (folder := _home(address.repo_id) / "snapshots" / commit).is_dir():
        raise CheckpointError(
            f"{address.repo_id} is not a path here, HF_HUB_OFFLINE is set, and the cache lacks its revision "
            f"{address.revision}. Unset that, or name a local folder."
        )
    return folder


def download(address: Address, token: str | None) -> tuple[Path, Selection]:
    """Fetch the checkpoint's files into the cache. Returns the snapshot's folder, which is named for its commit."""
    from huggingface_hub import hf_hub_download

    repository, sizes = open_repository(address.repo_id, address.revision, token)
    folder = _home(address.repo_id) / "snapshots" / repository.commit

    def fetch(name: str) -> Path:
        with repository.explaining(name):
            hf_hub_download(address.repo_id, name, revision=repository.commit, token=repository.token or False)
        return folder / name

    selection = select(address, sizes, fetch)
    absent = [name for name in (*selection.others, *selection.weights) if not (folder / name).exists()]
    _check_room(repository, folder, {name: sizes[name] for name in absent})
    in_parallel(fetch, absent, _FILES_AT_ONCE)
    # The library notes the commit of a branch only when it is asked for the branch.
    reference = _home(address.repo_id) / "refs" / address.revision
    noted = reference.read_text() if reference.is_file() else address.revision
    if noted != repository.commit:
        with suppress(OSError):  # a cache that others fill
            reference.parent.mkdir(parents=True, exist_ok=True)
            (draft := reference.with_name(f".{secrets.token_hex(8)}")).write_text(repository.commit)
            draft.replace(reference)
    return folder, selection


def _home(repo_id: str) -> Path:
    from huggingface_hub.file_download import repo_folder_name

    return root() / repo_folder_name(repo_id=repo_id, repo_type="model")


def _check_room(repository: Repository, folder: Path, sizes: Mapping[str, int | None]) -> None:
    place = next(parent for parent in folder.parents if parent.exists())
    needed, free = sum(filter(None, sizes.values())), shutil.disk_usage(place).free
    if needed > free:
        raise CheckpointError(
            f"Downloading {repository.repo_id} takes {format_size(needed)}, and the disk of {place} has "
            f"{format_size(free)} free. Set HF_HOME to another disk, or use `convert --stream`, which stores no source."
        )
