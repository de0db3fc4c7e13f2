"""The list of unquantized modules, spelled so that vLLM, SGLang and transformers read it alike."""

import re

from quantkit.architectures.experts import PROJECTIONS
from quantkit.architectures.family import Family
from quantkit.architectures.fusion import expert_layer
from quantkit.architectures.roles import HEADS, tower_of
from quantkit.formats.hf.selection import Selection

_TEXT_MODEL = re.compile(r"^(language_model\.model|model)\.(?=layers\.)")


def exact_names(selection: Selection) -> list[str]:
    """Full names only: under `quant_method: fp8`, vLLM knows no patterns. One that names nothing is harmless."""
    # A list replaces transformers' default, so the head is named even when it is tied and has no tensor.
    names = {"lm_head", *selection.reasons}
    for group in selection.groups:
        if group.modules[0] in selection.reasons and not expert_layer(group.modules[0]):
            names.update(group.names)  # not every model tells the engine which shards it fuses
    for layer in filter(None, map(expert_layer, selection.reasons)):
        # transformers asks about the layer. Engines probe expert 0, under these names even if it has others.
        names.update([layer, *(f"{layer}.0.{projection}" for projection in PROJECTIONS)])
    return sorted(names | {with_prefix(name, selection.prefix) for name in names})


def with_prefix(name: str, prefix: str) -> str:
    """A module's name under the class that has a head, which is no part of the base model."""
    return name if name in HEADS else prefix + name


def in_memory_names(name: str, family: Family, multimodal: bool) -> list[str]:
    """What else transformers may call a module once it is loaded."""
    names = [name.replace(stored, loaded) for stored, loaded in family.renames]
    if multimodal:
        names += [_TEXT_MODEL.sub("model.language_model.", name), *([f"model.{name}"] * (tower_of(name) == name))]
    return [each for each in names if each != name]


def with_in_memory_names(names: list[str], family: Family) -> list[str]:
    """transformers renames `fp8` entries as it does the modules, but no others."""
    towers = {tower for name in names if (tower := tower_of(name))}
    known = {each for name in names for each in (name, *in_memory_names(name, family, bool(towers)))}
    if towers:
        towers.update(("vision_tower", "multi_modal_projector"))  # what it renames most others to
    return [*sorted(known), *(rf"re:.*{tower}\..*" for tower in sorted(towers))]
