"""Downloading a model into huggingface_hub's cache, and finding it there when offline."""

import secrets
import shutil
from contextlib import suppress
from pathlib import Path

from quantkit.core.errors import CheckpointError
from quantkit.core.sizes import format_size
from quantkit.io.hub.address import Address, Selection, select
from quantkit.io.remote import in_parallel
from quantkit.io.remote.repository import Listing

_FILES_AT_ONCE = 8  # huggingface_hub uses several connections for each


def is_offline() -> bool:
    from huggingface_hub import constants

    return bool(constants.HF_HUB_OFFLINE)


def root() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).absolute()


def cached_snapshot(address: Address) -> Path | None:
    """Return the cached snapshot of the commit that the revision pointed to when it was last fetched."""
    with suppress(OSError):  # an unreadable cache holds nothing
        reference = _repo_folder(address.repo_id) / "refs" / address.revision
        commit = reference.read_text().strip() if reference.is_file() else address.revision
        if commit and (folder := _repo_folder(address.repo_id) / "snapshots" / commit).is_dir():
            return folder
    return None


def download(address: Address, listing: Listing) -> tuple[Path, Selection]:
    """Download the checkpoint's files. Return the snapshot folder, which is named for its commit, and the files."""
    from huggingface_hub import hf_hub_download

    repository, files = listing
    folder = _repo_folder(address.repo_id) / "snapshots" / repository.commit

    def fetch(name: str) -> Path:
        with repository.translate_errors(name):
            hf_hub_download(address.repo_id, name, revision=repository.commit, token=repository.token or False)
        return folder / name

    selection = select(address, files, fetch)
    absent = [name for name in (*selection.others, *selection.weights) if not (folder / name).exists()]
    _check_free_space(address.repo_id, folder, sum(files[name].size or 0 for name in absent))
    in_parallel(fetch, absent, _FILES_AT_ONCE)
    # huggingface_hub updates refs/ only for downloads by branch name, and these were by commit.
    reference = _repo_folder(address.repo_id) / "refs" / address.revision
    recorded = reference.read_text() if reference.is_file() else address.revision
    if recorded != repository.commit:
        with suppress(OSError):  # a shared cache may be read-only
            reference.parent.mkdir(parents=True, exist_ok=True)
            (temporary := reference.with_name(f".{secrets.token_hex(8)}")).write_text(repository.commit)
            temporary.replace(reference)
    return folder, selection


def _repo_folder(repo_id: str) -> Path:
    from huggingface_hub.file_download import repo_folder_name

    return root() / repo_folder_name(repo_id=repo_id, repo_type="model")


def _check_free_space(repo_id: str, folder: Path, needed: int) -> None:
    existing = next(parent for parent in folder.parents if parent.exists())
    if needed > (free := shutil.disk_usage(existing).free):
        raise CheckpointError(
            f"Downloading {repo_id} takes {format_size(needed)}, and the disk of {existing} has "
            f"{format_size(free)} free. Set HF_HOME to another disk, or use `convert --stream`, which stores no source."
        )
