"""Checkpoints on the Hugging Face hub."""

import glob
import re
from pathlib import Path

from quantkit.contents import no_weights
from quantkit.errors import CheckpointError
from quantkit.inventory import CONFIG, Inventory, take_inventory

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def is_hub_id(text: str) -> bool:
    """Whether `text` is shaped like a hub id rather than like a mistyped path."""
    owner, slash, _ = text.partition("/")
    looks_local = text.endswith((".safetensors", ".gguf", ".bin")) or (slash and Path(owner).is_dir())
    return _HUB_ID.fullmatch(text) is not None and not looks_local


def offline_snapshot(repo_id: str) -> Path | None:
    """The model's folder in the hub cache, if HF_HUB_OFFLINE is set and it is there."""
    from huggingface_hub import constants, try_to_load_from_cache

    config = try_to_load_from_cache(repo_id, CONFIG) if constants.HF_HUB_OFFLINE else None
    return Path(config).parent if isinstance(config, str) else None


def download(repo_id: str) -> tuple[Path, Inventory]:
    """Fetch one set of weights and the side files into the hub cache. Returns the snapshot's folder."""
    from huggingface_hub import HfApi, hf_hub_download, snapshot_download
    from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError

    try:
        info = HfApi().model_info(repo_id)
        names = [sibling.rfilename for sibling in info.siblings or []]
        inventory = take_inventory(names, lambda name: Path(hf_hub_download(repo_id, name, revision=info.sha)))
        if not inventory.shards:
            raise no_weights(repo_id, inventory, is_hub_id=True)
        needed = [CONFIG, *inventory.shards, *inventory.side_files]
        folder = snapshot_download(repo_id, revision=info.sha, allow_patterns=list(map(glob.escape, needed)))
    except GatedRepoError:
        raise CheckpointError(f"{repo_id} is gated. Accept its terms on the hub, then run `hf auth login`.") from None
    except (RepositoryNotFoundError, HFValidationError):
        raise CheckpointError(
            f"{repo_id} is neither a path here nor a model on the hub. Check the spelling; "
            "for a private model, run `hf auth login`."
        ) from None
    except CheckpointError:
        raise
    except Exception as error:  # transport errors have no common base across huggingface_hub's releases
        raise CheckpointError(
            f"{repo_id} is not a path here, and the hub did not serve it: {' '.join(str(error).split())}. "
            "To work offline, name a local folder, or set HF_HUB_OFFLINE=1 for a model in the cache."
        ) from error
    return Path(folder), inventory
