"""The vision towers, one record for each. To add one, write its record in this folder and list it here."""

from quantkit.architectures.towers.gemma4 import Gemma4Tower, Gemma4UnifiedTower
from quantkit.architectures.towers.pixtral import PixtralTower
from quantkit.architectures.towers.qwen import Qwen2Tower, Qwen3Tower, Qwen25Tower
from quantkit.architectures.towers.siglip import Gemma3Tower, Idefics3Tower
from quantkit.architectures.towers.tower import Tower

_RECORDS = (
    *(Idefics3Tower, Gemma3Tower, Gemma4Tower, Gemma4UnifiedTower),
    *(Qwen2Tower, Qwen25Tower, Qwen3Tower, PixtralTower),
)
TOWERS: dict[str, type[Tower]] = {kind: record for record in _RECORDS for kind in record.model_types.split()}
"""The record for each `model_type` of a whole multimodal model."""
