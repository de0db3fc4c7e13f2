"""Which files of a repository are the checkpoint."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from quantkit.io.files import CONFIG
from quantkit.io.hub.address import Address, choose_gguf
from quantkit.io.inventory import Inventory, is_hidden, take_inventory
from quantkit.io.unreadable import no_weights


class Selection(NamedTuple):
    inventory: Inventory
    weights: list[str]
    """The shards or GGUF parts that the repository has."""
    others: list[str]
    """The config, the index and the side files."""
    entry: str = ""
    """The GGUF file to open, or nothing for the whole folder."""


def select(address: Address, names: Collection[str], fetch: Callable[[str], Path]) -> Selection:
    """One set of weights with its side files, or else one GGUF model."""
    visible = set(filter(_is_visible, names))
    inventory = Inventory([], None, [], []) if address.file else take_inventory(visible, fetch)
    if inventory.shards:
        others = [name for name in (CONFIG, inventory.index_file, *inventory.side_files) if name and name in visible]
        return Selection(inventory, [name for name in inventory.shards if name in visible], others)
    if parts := choose_gguf(address, visible):
        return Selection(Inventory([], None, [], []), parts, [], parts[0])
    raise no_weights(address.repo_id, inventory, is_hub_id=True)


def _is_visible(name: str) -> bool:
    *folders, file = name.split("/")
    return not (is_hidden(file, False) or any(is_hidden(folder, True) for folder in folders))
