"""Build the list of unquantized modules, in names that vLLM, SGLang and transformers all match."""

import re

from quantkit.architectures.experts import PROJECTIONS
from quantkit.architectures.family import Family
from quantkit.architectures.fusion import expert_layer
from quantkit.architectures.roles import HEADS, tower_of
from quantkit.formats.hf.selection import Selection

_TEXT_MODEL = re.compile(r"^(language_model\.model|model)\.(?=layers\.)")


def exact_names(selection: Selection) -> list[str]:
    """Return the unquantized modules' full names, as vLLM's `fp8` takes no patterns. Unused names are harmless."""
    # A list replaces transformers' default, so the head is named even when it is tied and has no tensor.
    names = {"lm_head", *selection.reasons}
    for group in selection.groups:
        if group.modules[0] in selection.reasons and not expert_layer(group.modules[0]):
            names.update(group.names)  # some of the engines' model classes do not declare their fused modules
    for layer in filter(None, map(expert_layer, selection.reasons)):
        # transformers looks up the layer. vLLM and SGLang look up expert 0 by these names, whatever the files use.
        names.update([layer, *(f"{layer}.0.{projection}" for projection in PROJECTIONS)])
    return sorted(names | {with_prefix(name, selection.prefix) for name in names})


def with_prefix(name: str, prefix: str) -> str:
    """Return a base model's module name as the class with a head has it. The head itself takes no prefix."""
    return name if name in HEADS else prefix + name


def in_memory_names(name: str, family: Family, multimodal: bool) -> list[str]:
    """Return the other names that transformers may give a module after loading it."""
    names = [name.replace(stored, loaded) for stored, loaded in family.renames]
    if multimodal:
        names += [_TEXT_MODEL.sub("model.language_model.", name), *([f"model.{name}"] * (tower_of(name) == name))]
    return [each for each in names if each != name]


def with_in_memory_names(names: list[str], family: Family) -> list[str]:
    """Add transformers' in-memory names to an ignore list. transformers renames the entries only under `fp8`."""
    towers = {tower for name in names if (tower := tower_of(name))}
    known = {each for name in names for each in (name, *in_memory_names(name, family, bool(towers)))}
    if towers:
        towers.update(("vision_tower", "multi_modal_projector"))  # transformers' names for most towers
    return [*sorted(known), *(rf"re:.*{tower}\..*" for tower in sorted(towers))]
