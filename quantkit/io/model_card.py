"""Read and write a model card: Markdown after a block of YAML metadata.

huggingface_hub's `ModelCard` takes a third of a second to import, which a plain conversion cannot spare.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from quantkit.core.errors import CheckpointError
from quantkit.io.files import CARD, read_whole

if TYPE_CHECKING:
    from yaml import Node

_METADATA = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$\n?", re.DOTALL | re.MULTILINE)
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_TAG = "tag:yaml.org,2002:"


class Card(NamedTuple):
    nodes: Mapping[str, Node]
    """The metadata as it is written. As Python values, the language `no` would be False, and version 1.10 be 1.1."""
    body: str
    warning: str | None = None
    """Why the file could not be read, in which case the card is empty."""

    def texts(self, key: str) -> list[str]:
        """Return the text of a key's value, or of each of its values if it has a list."""
        if not (node := self.nodes.get(key)):
            return []
        values = (
            each.value for each in (node.value if node.tag == f"{_TAG}seq" else [node]) if each.tag != f"{_TAG}null"
        )
        return [value for value in values if isinstance(value, str) and value.isprintable()]

    def hub_ids(self, key: str) -> list[str]:
        """Training tools write local paths under `base_model` and `datasets` too, which are left out."""
        return list(filter(is_hub_id, self.texts(key)))

    def original(self, hub_id: str | None) -> str | None:
        """Return the unquantized model's id, given the id of this card's model, which may be a quantized copy."""
        is_copy = self.texts("base_model_relation") == ["quantized"]
        return next(iter(self.hub_ids("base_model")), hub_id) if is_copy else hub_id

    def with_texts(self, texts: Mapping[str, str | list[str]]) -> Card:
        return self._replace(nodes={**self.nodes, **{key: _node(value) for key, value in texts.items()}})

    def dump(self) -> bytes:
        import yaml

        if not self.nodes:
            return self.body.encode()
        mapping = yaml.MappingNode(f"{_TAG}map", [(_node(key), node) for key, node in self.nodes.items()])
        return f"---\n{yaml.serialize(mapping, allow_unicode=True)}---\n{self.body}".encode()


def _node(value: str | list[str]) -> Node:
    import yaml

    if isinstance(value, str):
        return yaml.ScalarNode(f"{_TAG}str", value)
    return yaml.SequenceNode(f"{_TAG}seq", list(map(_node, value)))


def is_hub_id(text: str) -> bool:
    return bool(_HUB_ID.fullmatch(text))


def read_card(file: Path | bytes | None) -> Card:
    """A card that cannot be read stops no conversion, since the model does not need it."""
    if file is None:
        return Card({}, "")
    import yaml

    try:
        text = read_whole(file).decode("utf-8-sig").replace("\r\n", "\n")
        root = yaml.compose(match[1], yaml.SafeLoader) if (match := _METADATA.match(text)) else None
    except (CheckpointError, ValueError, RecursionError, yaml.YAMLError) as error:
        return Card({}, "", f"The source's {CARD} cannot be read: {' '.join(str(error).split()):.160}.")
    if not (match and root):
        return Card({}, text)
    if not (isinstance(root, yaml.MappingNode) and all(isinstance(key.value, str) for key, _ in root.value)):
        return Card({}, "", f"The source's {CARD} cannot be read: its metadata is not a YAML mapping of names.")
    return Card({key.value: node for key, node in root.value}, text[match.end() :])
