"""Select the weights to quantize, and list the other modules in names that vLLM, SGLang and transformers all match."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from quantkit.architectures.config import model_type
from quantkit.architectures.experts import PROJECTIONS, ExpertStacks, find_stacks
from quantkit.architectures.fusion import FusedGroup, expert_layer, fused_groups
from quantkit.architectures.record import Quirks
from quantkit.architectures.reference import compare_with_transformers
from quantkit.architectures.reference.comparison import TOWER
from quantkit.architectures.registry import missing_prefix, quirks_of, server_name
from quantkit.architectures.roles import HEADS, Role, is_matrix, role_of, tower_of
from quantkit.core.checkpoint import Checkpoint, Weight
from quantkit.core.dtypes import FLOATS
from quantkit.core.engines import SERVERS
from quantkit.core.errors import CheckpointError
from quantkit.formats.patterns import match_patterns

_TEXT_MODEL = re.compile(r"^(language_model\.model|model)\.(?=layers\.)")
_SKIPPED = "matched by --skip"
_UNQUANTIZED_IN_SOURCE = "the source leaves it unquantized"
_STACKED = "no engine is known to load this model's stacked experts quantized"
_UNKNOWN = "not known to be a linear layer that engines quantize"
NO_STACKS = "this model's experts load only as stacks, which no engine takes in this format"
EXPERTS_ONLY = "this format quantizes only the experts"
CHOSEN = "chosen by --size, --recipe, -o types or calibration"
_ASKED = (_SKIPPED, _UNQUANTIZED_IN_SOURCE, EXPERTS_ONLY, CHOSEN)
_IN_LAYER = re.compile(r"\.\d+\.")
_REASON_BY_ROLE = {
    Role.HEAD: "output head",
    Role.EMBEDDING: "embedding",
    Role.ROUTER: "router",
    Role.TOWER: TOWER,
    Role.AUXILIARY: "engines build it unquantized",
}
EXPECTED_REASONS = frozenset({*_ASKED, *_REASON_BY_ROLE.values()})
"""The reasons that users expect. Any other reason gets a warning."""
_OVERRIDABLE = (_UNKNOWN, _UNQUANTIZED_IN_SOURCE, _REASON_BY_ROLE[Role.AUXILIARY], _REASON_BY_ROLE[Role.HEAD])
"""The reasons that `--include` overrides. Under any other, some engine would surely misread the module."""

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
    linears: Mapping[str, Collection[str]] = {}
    """The stored weights of each linear layer that transformers builds, by its name in memory."""
    quantizable_parameters: int = 0
    """The parameters of the language model's linear layers and experts, without the head and the routers."""
    unasked: Mapping[str, str] = {}
    """The `reasons` of the linear layers and experts that stay unquantized although nobody asked for that."""
    remedies: Mapping[str, str] = {}
    """For some of the `reasons`, the advice that an error gives."""
    forced: Sequence[str] = ()
    """The modules that are quantized only because of `--include`, and that engines are not known to quantize."""
    server_name: Callable[[str, str], str] = lambda engine, module: module
    """Gives the name under which vLLM or SGLang looks a module up in the skip list."""
    types: Mapping[str, str] = {}
    """The recipe, in a format that can mix types."""

    @property
    def quantized_heads(self) -> list[str]:
        """The output heads that `--include` has quantized."""
        return [each.module for each in self.quantized if each.module in self.forced and role_of(each) == Role.HEAD]


def select(
    checkpoint: Checkpoint,
    skip: Iterable[str],
    obstacle: Obstacle,
    keep_stacks_whole: bool,
    include: Collection[str] = (),
) -> Selection:
    quirks = quirks_of(checkpoint.config)
    if quirks.conv1d:
        raise CheckpointError(
            f"{model_type(checkpoint.config)} stores its projections transposed (Conv1D), and engines would "
            "misread their scales. Convert it to bf16, fp16 or fp32."
        )
    comparison = compare_with_transformers(checkpoint, always=bool(include))
    comparison = comparison if comparison and not comparison.missing else None
    unquantizable = comparison.unquantizable if comparison else {}
    linears = {name for names in comparison.linears.values() for name in names} if comparison else None
    weights, stacks, skipped, included = _split_and_match(checkpoint, skip, include)

    matrices = {weight.module: weight for weight in weights.values() if is_matrix(weight)}
    groups = fused_groups(matrices)
    fused = {module for group in groups for module in group.modules}
    wanted = set().union(*included.values()) - skipped

    def obstacle_to(weight: Weight) -> str | None:
        found = _not_floats(weight) or obstacle(weight, weight.module in fused)
        return found or (None if weight.encoding.quantized else unquantizable.get(weight.name))

    reasons, forced = _own_reasons(matrices, quirks, skipped, wanted, obstacle_to)
    asked = {module: reason for module, reason in reasons.items() if reason in _ASKED}
    _propagate_reasons(reasons, matrices, groups)
    _propagate_reasons(asked, matrices, groups)
    for pattern, names in included.items():
        _check_included(pattern, [each.module for each in matrices.values() if each.name in names], reasons)

    quantized = [weight for module, weight in matrices.items() if module not in reasons]
    for stack in stacks if keep_stacks_whole else ():
        _restack_if_unquantized(stack, weights, reasons, asked)
    in_decoder = (each for each in weights.values() if unquantizable.get(each.name) != TOWER)
    quantizable = [each for each in in_decoder if _is_quantizable(each, linears)]
    for weight in quantized:
        del weights[weight.name]
    names = {weight.name for weight in quantized}
    left = (each.module for each in quantizable if each.name not in names and each.module not in asked)
    return Selection(
        quantized,
        list(weights.values()),
        reasons,
        groups,
        missing_prefix(checkpoint.config, matrices),
        comparison.linears if comparison else {},
        sum(each.parameters for each in {each.name: each for each in (*quantizable, *quantized)}.values()),
        {module: reasons.get(module, _STACKED) for module in left},
        _remedies(quirks),
        [module for module in forced if module not in reasons],
        partial(server_name, checkpoint.config),
    )


def _split_and_match(
    checkpoint: Checkpoint, skip: Iterable[str], include: Iterable[str]
) -> tuple[dict[str, Weight], list[ExpertStacks], set[str], dict[str, set[str]]]:
    """Split the stacks that can be quantized, and match the patterns with the stacks' names and the experts'.

    Return the weights, the stacks that were split, the skipped names, and the names that each `--include` matches.
    """
    quirks, weights = quirks_of(checkpoint.config), dict(checkpoint.weights)
    stacks = find_stacks(weights) if quirks.loads_split_experts or quirks.quantized_stacks else []
    experts = [stack.split_in(weights) for stack in stacks]

    def matched(patterns: Iterable[str], flag: str) -> set[str]:
        found = match_patterns(patterns, (checkpoint.weights | weights).values(), flag)
        for stack, names in zip(stacks, experts, strict=True):
            found.update(names if any(each.name in found for each in stack.weights) else ())
        return found

    return weights, stacks, matched(skip, "--skip"), {each: matched([each], "--include") for each in include}


def _own_reasons(
    matrices: Mapping[str, Weight],
    quirks: Quirks,
    skipped: set[str],
    wanted: set[str],
    obstacle: Callable[[Weight], str | None],
) -> tuple[dict[str, str], list[str]]:
    """Return why each module stays unquantized, apart from its group, and the modules that `--include` has forced."""
    requantizing = any(weight.encoding.quantized for weight in matrices.values())
    reasons, forced = {}, []
    for module, weight in matrices.items():
        reason = _reason_to_skip(weight, quirks, skipped, requantizing)
        if reason in _OVERRIDABLE and weight.name in wanted:
            if _reason_to_skip(weight, quirks, skipped, requantizing=False):
                forced.append(module)
            reason = None
        if reason := reason or obstacle(weight):
            reasons[module] = reason
    return reasons, forced


def _restack_if_unquantized(
    stack: ExpertStacks, weights: dict[str, Weight], reasons: dict[str, str], asked: dict[str, str]
) -> None:
    """Replace a layer's split experts by their stacks, in all three tables."""
    if reason := reasons.get(first := f"{stack.layer}.0.down_proj"):
        for expert in stack.split():
            del weights[expert.name]
            reasons.pop(expert.module, None)
        weights |= {whole.name: whole for whole in stack.weights}
        whole_reasons = {whole.module: reason for whole in stack.weights if len(whole.shape) == 3}
        reasons |= whole_reasons
        asked |= whole_reasons if first in asked else {}


def _reason_to_skip(weight: Weight, quirks: Quirks, skipped: set[str], requantizing: bool) -> str | None:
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
    known = role in (Role.PROJECTION, Role.EXPERT) or weight.module.rpartition(".")[2] in quirks.projections.split()
    return None if known else _UNKNOWN


def _not_floats(weight: Weight) -> str | None:
    is_float = weight.parameters and all(part.dtype in FLOATS for part in weight.parts.values())
    return None if is_float or weight.encoding.quantized else "not a matrix of bf16, fp16 or fp32"


def _is_quantizable(weight: Weight, linears: Collection[str] | None) -> bool:
    """`linears` has the weights of transformers' linear layers. Without it, an unknown matrix in a layer counts."""
    role = role_of(weight)
    if role == Role.UNKNOWN:
        return bool(_IN_LAYER.search(weight.name)) if linears is None else weight.name in linears
    is_flat_stack = role == Role.OTHER and len(weight.shape) == 2 and bool(expert_layer(weight.name))  # as in DBRX
    return is_flat_stack or role in (Role.PROJECTION, Role.EXPERT)


def _check_included(pattern: str, modules: list[str], reasons: Mapping[str, str]) -> None:
    if not modules:
        raise CheckpointError(f"--include {pattern!r} matches no linear layer with a weight of its own. Leave it out.")
    if all(reasons.get(module, CHOSEN) != CHOSEN for module in modules):
        raise CheckpointError(
            f"--include {pattern!r} would change nothing, as {modules[0]} stays unquantized: {reasons[modules[0]]}. "
            "It takes the head and the decoder's linear layers, if their shapes suit the format, in whole fused groups."
        )


def _remedies(quirks: Quirks) -> dict[str, str]:
    return {
        _UNKNOWN: "If your engine quantizes those modules, name them with --include.",
        _STACKED: "Keep the model in bf16, or leave the experts out with --skip.",
        NO_STACKS: f"Convert to one of {', '.join(quirks.quantized_stacks)}.",
    }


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


def skip_list(selection: Selection) -> list[str]:
    """Return the unquantized modules' full names, as vLLM's `fp8` takes no patterns. Unused names are harmless."""
    # A list replaces transformers' default, so the head is named even when it is tied and has no tensor.
    names = {*selection.reasons, *(() if selection.quantized_heads else ["lm_head"])}
    for group in selection.groups:
        if group.modules[0] in selection.reasons and not expert_layer(group.modules[0]):
            names.update(group.names)  # some of the engines' model classes do not declare their fused modules
    matrices = (each.name for each in selection.others if len(each.shape) > 1 and not each.name.endswith("bias"))
    for layer in set(filter(None, map(expert_layer, matrices))):
        # transformers looks up the layer. vLLM and SGLang look up expert 0 by these names, whatever the files use.
        names.update([layer, *(f"{layer}.0.{projection}" for projection in PROJECTIONS)])
    quantized = {weight.name for weight in selection.quantized}
    in_memory = {path for path, stored in selection.linears.items() if quantized.isdisjoint(stored)}
    return sorted(with_server_names(names, selection) | in_memory)


def with_server_names(names: set[str], selection: Selection) -> set[str]:
    names = names | {selection.server_name(engine, name) for name in names for engine in SERVERS}
    return names | {with_prefix(name, selection.prefix) for name in names}


def with_prefix(name: str, prefix: str) -> str:
    """Add the prefix, such as `model.`, that a ForCausalLM class gives a base model's module. The head has none."""
    return name if name in HEADS else prefix + name


def in_memory_names(name: str, quirks: Quirks, multimodal: bool) -> list[str]:
    """Return the other names that transformers may give a module after loading it."""
    names = [name.replace(stored, loaded) for stored, loaded in quirks.renames]
    if multimodal:
        names.append(_TEXT_MODEL.sub("model.language_model.", name))
    if multimodal and tower_of(name) == name:
        names.append(f"model.{name}")
    return [each for each in names if each != name]


def with_in_memory_names(names: list[str], quirks: Quirks) -> list[str]:
    """Add transformers' in-memory names to an ignore list. transformers renames the entries only under `fp8`."""
    towers = {tower for name in names if (tower := tower_of(name))}
    known = {each for name in names for each in (name, *in_memory_names(name, quirks, bool(towers)))}
    if towers:
        towers.update(("vision_tower", "multi_modal_projector"))  # transformers' names for most towers
    return [*sorted(known), *(rf"re:(.*\.)?{tower}\..*" for tower in sorted(towers))]
