"""Select the weights to quantize, and list the other modules in names that vLLM, SGLang and transformers all match."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from quantkit.architectures.config import model_type
from quantkit.architectures.experts import PROJECTIONS, find_stacks
from quantkit.architectures.fusion import FusedGroup, expert_layer, fused_groups
from quantkit.architectures.record import Quirks
from quantkit.architectures.reference import compare_with_transformers
from quantkit.architectures.reference.comparison import TOWER
from quantkit.architectures.registry import missing_prefix, quirks_of
from quantkit.architectures.roles import HEADS, Role, is_matrix, role_of, tower_of
from quantkit.core.checkpoint import Checkpoint, Weight
from quantkit.core.dtypes import FLOATS
from quantkit.core.errors import CheckpointError
from quantkit.formats.patterns import match_skips

_TEXT_MODEL = re.compile(r"^(language_model\.model|model)\.(?=layers\.)")
_SKIPPED = "matched by --skip"
_UNQUANTIZED_IN_SOURCE = "the source leaves it unquantized"
_STACKED = "no loader is known to take this model's experts one by one"
_REASON_BY_ROLE = {
    Role.HEAD: "output head",
    Role.EMBEDDING: "embedding",
    Role.ROUTER: "router",
    Role.TOWER: TOWER,
    Role.AUXILIARY: "engines build it unquantized",
}
EXPECTED_REASONS = frozenset({_SKIPPED, _UNQUANTIZED_IN_SOURCE, *_REASON_BY_ROLE.values()})
"""The reasons that users expect. Any other reason gets a warning."""

Obstacle = Callable[[Weight, bool], str | None]
"""Takes a projection and whether engines fuse it. Returns why the format cannot quantize it, or None."""


class Selection(NamedTuple):
    quantized: list[Weight]
    """The matrices to quantize, with expert stacks split into one matrix per expert and projection."""
    others: list[Weight]
    """Every other weight."""
    reasons: dict[str, str]
    """Why each matrix or stack in `others` stays unquantized, by module name."""
    groups: list[FusedGroup]
    prefix: str
    """The prefix that loaders add to the module names of a base model, such as `model.`."""
    unquantized_linears: Collection[str] = ()
    """The in-memory names of the linear layers that transformers builds and that stay unquantized, tied ones too."""


def select(checkpoint: Checkpoint, skip: Iterable[str], obstacle: Obstacle, keep_stacks_whole: bool) -> Selection:
    quirks = quirks_of(checkpoint.config)
    if quirks.conv1d:
        raise CheckpointError(
            f"{model_type(checkpoint.config)} stores its projections transposed (Conv1D), and engines would "
            "misread their scales. Convert it to bf16, fp16 or fp32."
        )
    weights = dict(checkpoint.weights)
    skipped = match_skips(skip, weights.values())
    comparison = compare_with_transformers(checkpoint)
    comparison = comparison if comparison and not comparison.missing else None
    unquantizable = comparison.unquantizable if comparison else {}
    stacks = find_stacks(weights) if quirks.loads_split_experts else []
    for stack in stacks:
        experts = stack.split_in(weights)
        if skipped & {stack.gate_up.name, stack.down.name}:
            skipped.update(experts)

    matrices = {weight.module: weight for weight in weights.values() if is_matrix(weight)}
    groups = fused_groups(matrices)
    fused = {module for group in groups for module in group.modules}
    requantizing = any(weight.encoding.quantized for weight in matrices.values())
    reasons = {}
    for module, weight in matrices.items():
        reason = _reason_to_skip(weight, skipped, requantizing) or obstacle(weight, module in fused)
        if reason := reason or (None if weight.encoding.quantized else unquantizable.get(weight.name)):
            reasons[module] = reason
    _propagate_reasons(reasons, matrices, groups)

    quantized = [weight for module, weight in matrices.items() if module not in reasons]
    if not quantized:
        raise CheckpointError(_nothing_to_quantize(reasons))
    for weight in quantized:
        del weights[weight.name]
    for stack in stacks if keep_stacks_whole else ():
        if reason := reasons.get(f"{stack.layer}.0.down_proj"):
            for expert in stack.split():
                del weights[expert.name], reasons[expert.module]
            for whole in (stack.gate_up, stack.down):
                weights[whole.name], reasons[whole.module] = whole, reason
    prefix, names = missing_prefix(checkpoint.config, matrices), {weight.name for weight in quantized}
    linears = [path for path, stored in comparison.linears.items() if names.isdisjoint(stored)] if comparison else []
    return Selection(quantized, list(weights.values()), reasons, groups, prefix, linears)


def _reason_to_skip(weight: Weight, skipped: set[str], requantizing: bool) -> str | None:
    role = role_of(weight)
    if role in _REASON_BY_ROLE:
        return _REASON_BY_ROLE[role]
    if weight.name in skipped:
        return _SKIPPED
    if len(weight.shape) == 3:
        return _STACKED
    if weight.encoding.quantized:
        return None  # whatever its name, the source shows that it is a linear layer
    if requantizing:
        return _UNQUANTIZED_IN_SOURCE
    if role not in (Role.PROJECTION, Role.EXPERT):
        return "not known to be a linear layer"
    if not weight.parameters or any(part.dtype not in FLOATS for part in weight.parts.values()):
        return "not a matrix of bf16, fp16 or fp32"
    return None


def _propagate_reasons(reasons: dict[str, str], modules: Collection[str], groups: list[FusedGroup]) -> None:
    """Extend `reasons` to fused groups, to a layer's experts, and to modules that a skip entry would also match."""
    layers: dict[str | None, list[str]] = defaultdict(list)
    for module in modules:
        layers[expert_layer(module)].append(module)
    units = [(members, "its layer's experts share one scheme") for layer, members in layers.items() if layer]
    units += [(list(group.modules), "fused with a module that stays unquantized") for group in groups]

    count = 0
    while count < len(reasons):
        count = len(reasons)
        for members, reason in units:
            if any(module in reasons for module in members):
                for module in members:
                    reasons.setdefault(module, reason)
        # SGLang strips `model.` from a skip entry and matches it as a dotted suffix, so it matches under `mtp.` too.
        entries = {module.removeprefix("model.") for module in reasons}
        for module in modules:
            tail = module
            while module not in reasons and tail:
                if tail in entries:
                    reasons[module] = "engines would match it with another module's skip entry"
                tail = tail.partition(".")[2]


def _nothing_to_quantize(reasons: dict[str, str]) -> str:
    counts = Counter(reason for reason in reasons.values() if reason not in _REASON_BY_ROLE.values())
    if not counts:
        return "Nothing would be quantized: the source holds no linear layers. Is it a language model?"
    example = {reason: module for module, reason in reversed(reasons.items())}
    causes = "; ".join(f"{reason} ({n}, such as {example[reason]})" for reason, n in counts.most_common(3))
    remedy = "Convert to bf16 instead" if _STACKED in counts else "Try another block size or format, or skip less"
    return f"Nothing would be quantized: {causes}. {remedy}."


def skip_list(selection: Selection) -> list[str]:
    """Return the unquantized modules' full names, as vLLM's `fp8` takes no patterns. Unused names are harmless."""
    # A list replaces transformers' default, so the head is named even when it is tied and has no tensor.
    names = {"lm_head", *selection.reasons}
    for group in selection.groups:
        if group.modules[0] in selection.reasons and not expert_layer(group.modules[0]):
            names.update(group.names)  # some of the engines' model classes do not declare their fused modules
    matrices = (each.name for each in selection.others if len(each.shape) > 1 and not each.name.endswith("bias"))
    for layer in set(filter(None, map(expert_layer, matrices))):
        # transformers looks up the layer. vLLM and SGLang look up expert 0 by these names, whatever the files use.
        names.update([layer, *(f"{layer}.0.{projection}" for projection in PROJECTIONS)])
    return sorted(names | {with_prefix(name, selection.prefix) for name in names} | {*selection.unquantized_linears})


def with_prefix(name: str, prefix: str) -> str:
    """Add the prefix, such as `model.`, that a ForCausalLM class gives a base model's module. The head has none."""
    return name if name in HEADS else prefix + name


def in_memory_names(name: str, quirks: Quirks, multimodal: bool) -> list[str]:
    """Return the other names that transformers may give a module after loading it."""
    names = [name.replace(stored, loaded) for stored, loaded in quirks.renames]
    if multimodal:
        names += [_TEXT_MODEL.sub("model.language_model.", name), *([f"model.{name}"] * (tower_of(name) == name))]
    return [each for each in names if each != name]


def with_in_memory_names(names: list[str], quirks: Quirks) -> list[str]:
    """Add transformers' in-memory names to an ignore list. transformers renames the entries only under `fp8`."""
    towers = {tower for name in names if (tower := tower_of(name))}
    known = {each for name in names for each in (name, *in_memory_names(name, quirks, bool(towers)))}
    if towers:
        towers.update(("vision_tower", "multi_modal_projector"))  # transformers' names for most towers
    return [*sorted(known), *(rf"re:(.*\.)?{tower}\..*" for tower in sorted(towers))]
