"""Read and write a model card: Markdown after a block of YAML metadata.

huggingface_hub's `ModelCard` takes a third of a second to import, which a plain conversion cannot spare.
"""

import re
from pathlib import Path
from typing import NamedTuple

from quantkit.core.checkpoint import Json
from quantkit.core.errors import CheckpointError
from quantkit.io.files import CARD, read_whole

_METADATA = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$\n?", re.DOTALL | re.MULTILINE)
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_MEASURED_ON_THE_ORIGINAL = "model-index", "eval_results", "co2_eq_emissions", "new_version"


class Card(NamedTuple):
    data: Json
    body: str
    warning: str | None = None
    """Why the file could not be read, in which case the card is empty."""

    def texts(self, key: str) -> list[str]:
        """Return the values of a key that holds one string or a list of them."""
        values = value if isinstance(value := self.data.get(key), list) else [value]
        return [each for each in values if isinstance(each, str)]

    @property
    def base_models(self) -> list[str]:
        """Training tools write local paths here too, which are left out."""
        return list(filter(is_hub_id, self.texts("base_model")))

    def derived_data(self, hub_id: str | None) -> Json:
        """Return the metadata for a quantized copy of this card's model, which has `hub_id` if that is known."""
        is_copy = self.data.get("base_model_relation") == "quantized"
        base_model = next(iter(self.base_models), hub_id) if is_copy else hub_id
        dropped = "base_model", "base_model_relation", *_MEASURED_ON_THE_ORIGINAL
        data = {key: value for key, value in self.data.items() if key not in dropped}
        return data | ({"base_model": base_model} if base_model else {}) | {"base_model_relation": "quantized"}

    def dump(self) -> bytes:
        import yaml

        return f"---\n{yaml.safe_dump(self.data, sort_keys=False, allow_unicode=True)}---\n{self.body}".encode()


def is_hub_id(text: str) -> bool:
    return bool(_HUB_ID.fullmatch(text))


def read_card(file: Path | bytes | None) -> Card:
    """A card that cannot be read stops no conversion, since the model does not need it."""
    if file is None:
        return Card({}, "")
    import yaml

    try:
        text = read_whole(file).decode("utf-8-sig").replace("\r\n", "\n")
        match = _METADATA.match(text)
        data = yaml.safe_load(match[1]) or {} if match else {}
    except (CheckpointError, ValueError, RecursionError, yaml.YAMLError) as error:
        return Card({}, "", f"The source's {CARD} cannot be read: {' '.join(str(error).split()):.160}.")
    if not (isinstance(data, dict) and all(isinstance(key, str) for key in data)):
        return Card({}, "", f"The source's {CARD} cannot be read: its metadata is not a YAML mapping of names.")
    return Card(data, text[match.end() :] if match else text)
