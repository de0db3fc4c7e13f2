"""Check the layers against config.json and against each other."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cache, partial

from quantkit.architectures.config import integer
from quantkit.architectures.fusion import is_later_expert
from quantkit.architectures.roles import Role, role_of, tower_of
from quantkit.architectures.shapes import ATTENTIONS, EXPERTS, MLPS, UNKNOWN, ExpectedTensors
from quantkit.core.checkpoint import Json, Weight
from quantkit.core.errors import Finding
from quantkit.core.names import without_wrappers
from quantkit.core.stored_tensor import Shape

UNEVEN_LAYERS = "uneven-layers"
MISSING_EVERYWHERE = "missing-everywhere"

_LAYER = re.compile(r"(.*?(?:^|\.)(?:layers|h)\.)(\d{1,9})\.(.+)")
_EXPERT = re.compile(r"(.*\bexperts\.)(\d{1,9})(\..+)")
_ONE_EXPERT = re.compile(r"\w+\.(experts(\.0)?|shared_experts?)")  # or the stack of all the experts
FETCH = "Fetch or export the model again, and check that config.json belongs to it."
_IN_EVERY_LAYER = re.compile(
    r"(\w+_layernorm|self_attn\.(\w+norm|[qkvo]_proj)|mlp\.(shared_experts?\.)?(gate|up|down)_proj|mlp\.shared_expert_gate"
    r"|\w+\.experts\.0\.\w+)\.(weight|bias)|mlp\.gate\.e_score_correction_bias"
)
_NEVER_ABSENT = re.compile(r"\.(q|o|up|down)_proj\.weight$|\.experts\.\d+\.")
_ONLY_IN_SOME_LAYERS = ("num_kv_shared_layers", "attention_k_eq_v", "block_configs")

Layer = dict[str, Weight]
"""A layer's weights, by their names within the layer."""
LayerNames = frozenset[str]
"""The names of a layer's tensors, with the first routed expert standing for all."""


def check_layers(
    settings: Json, prefix: str, layers: dict[int, Layer], expected: ExpectedTensors | None
) -> Iterator[Finding]:
    """`expected` is None if no record describes the model. The layers are then only compared with each other."""
    count, known = layer_count(settings), expected is not None
    main = {number: layer for number, layer in layers.items() if not count or number < count}
    layer_names = {number: frozenset(name for name in main[number] if not is_later_expert(name)) for number in main}
    findings = [
        *(_check_layer_count(settings, prefix, layers, count) if count and (layers or known) else ()),
        *(() if any(map(settings.get, _ONLY_IN_SOME_LAYERS)) else _check_against_peers(prefix, layer_names, known)),
        *(each for number in main for each in _check_expert_count(f"{prefix}{number}.", main[number], expected)),
    ]
    # In an unknown model type, what looks like a fault may be by design, unless it is a gap that no design has.
    gaps = (f"{prefix}{number}" for number in range(len(main)) if number not in main)
    certain = {*gaps, *(each.subject for each in findings if _NEVER_ABSENT.search(each.subject))}
    yield from (each if known or each.subject in certain else each._replace(severity="warning") for each in findings)
    if expected and main:
        for number, names in layer_names.items():
            yield from _check_projections(f"{prefix}{number}.", names, expected.slots(number))
        yield from _check_required_parts(prefix, layer_names, expected)
        yield from _check_shapes(main, expected)


def layer_count(settings: Json) -> int | None:
    return integer(settings, "num_hidden_layers", "n_layer")


def missing(name: str, why: str) -> Finding:
    return Finding("missing-tensor", name, f"{name} is missing, {why}.", FETCH)


def find_layers(weights: Mapping[str, Weight]) -> tuple[str, dict[int, Layer]]:
    """Find the language model's layers: the longest stack outside the towers. Return the names' prefix too."""
    stacks: dict[str, dict[int, Layer]] = defaultdict(lambda: defaultdict(dict))
    for name, weight in weights.items():
        if match := _LAYER.fullmatch(name):
            stacks[match[1]][int(match[2])][match[3]] = weight
    language = [prefix for prefix in stacks if not tower_of(prefix) and "mtp" not in prefix]
    prefix = max(
        language, key=lambda each: (without_wrappers(each) == "layers.", len(stacks[each])), default="model.layers."
    )
    return prefix, dict(sorted(stacks[prefix].items()))


def _check_layer_count(settings: Json, prefix: str, layers: dict[int, Layer], count: int) -> Iterator[Finding]:
    if (first := next(number for number in range(len(layers) + 1) if number not in layers)) < count:
        present = sum(number < count for number in layers)
        why = f"as config.json calls for {count:,} layers and {present:,} are stored"
        yield missing(f"{prefix}{first}", why)
    expected = count + (integer(settings, "num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers") or 0)
    for number, layer in layers.items():
        if number >= expected and not any(name.startswith(("eh_proj", "enorm")) for name in layer):
            whole = layer.keys() == layers.get(count - 1, {}).keys()
            yield Finding(
                "unexpected-tensor",
                f"{prefix}{number}",
                f"{prefix}{number} is stored, but config.json ends the model at {count:,} layers.",
                "Correct num_hidden_layers, or remove the layer.",
                "error" if whole else "warning",
            )


def _check_against_peers(prefix: str, layer_names: dict[int, LayerNames], known: bool) -> Iterator[Finding]:
    """Report the tensors that a layer lacks although similar layers have them."""
    kinds = set(layer_names.values())
    wanted = {names: _names_in_peers(names, kinds, known) for names in kinds}
    for number, names in layer_names.items():
        for name in sorted(wanted[names] - names):
            # In an unknown model type, layers may have different submodules, as in hybrid models.
            module, _, leaf = name.rpartition(".")
            parent = module.rpartition(".")[0]
            if leaf != "weight" and f"{module}.weight" not in names:
                continue
            if _IN_EVERY_LAYER.fullmatch(name) and (known or (parent and any(n.startswith(parent) for n in names))):
                yield missing(f"{prefix}{number}.{name}", "which other layers have")


def _names_in_peers(names: LayerNames, kinds: Collection[LayerNames], known: bool) -> LayerNames:
    """Collect the names in similar layers. In a known model type, layers differ only in having experts or not."""
    if not known:
        return max((other for other in sorted(kinds, key=sorted) if names < other), key=len, default=names)
    sparse = _is_sparse(names)
    same = (other if _is_sparse(other) == sparse else _without_mlp(other) for other in kinds)
    return names.union(*same)


def _is_sparse(names: LayerNames) -> bool:
    return any("expert" in name or ".gate." in name for name in names)


def _without_mlp(names: LayerNames) -> LayerNames:
    return frozenset(name for name in names if not name.startswith(("mlp.", "block_sparse_moe.")))


def _check_required_parts(
    prefix: str, layer_names: dict[int, LayerNames], expected: ExpectedTensors
) -> Iterator[Finding]:
    stored = frozenset[str]().union(*layer_names.values())
    for part in expected.required_parts(layer_names, stored):
        if not any(f"{name}.".startswith(f"{part}.") for name in stored):
            message = f"No layer has {part}, which config.json calls for."
            remedy = "Only the model's own code can load it like this. If it has none, fetch or export it again."
            yield Finding(MISSING_EVERYWHERE, f"{prefix}*.{part}", message, remedy)


def _check_expert_count(prefix: str, layer: Layer, expected: ExpectedTensors | None) -> Iterator[Finding]:
    numbers: dict[tuple[str, str], set[int]] = defaultdict(set)
    for match in filter(None, map(_EXPERT.fullmatch, layer)):
        numbers[match[1], match[3]].add(int(match[2]))
    stored = max(map(max, numbers.values()), default=-1) + 1
    count = (expected and expected.experts) or stored
    for (parent, leaf), found in numbers.items():
        if (first := next(number for number in range(len(found) + 1) if number not in found)) < count:
            yield missing(f"{prefix}{parent}{first}{leaf}", f"as the layer should have {count:,} experts")
    if stored > count:
        name = f"{prefix}{next(iter(numbers))[0]}{stored - 1}"
        yield Finding("unexpected-tensor", name, f"{name} is stored, but config.json has {count:,} experts.", FETCH)
    for name, weight in layer.items() if expected and not numbers and count else ():
        if len(weight.shape) == 3 and role_of(weight) == Role.EXPERT:
            yield from check_shape(layer[name], (count, UNKNOWN, UNKNOWN))


def _children(names: Iterable[str]) -> defaultdict[str, set[str]]:
    """Group the modules of a layer by their parents."""
    children = defaultdict(set)
    for name in names:
        parent, _, leaf = name.removesuffix(".weight").rpartition(".")
        children[parent].add(leaf)
        if ".experts." in name:
            children[name.partition(".")[0]].add("experts")
    return children


def _check_projections(prefix: str, names: LayerNames, expected: Collection[str]) -> Iterator[Finding]:
    """Report the projections that a layer lacks, judging each block by the layout that it comes closest to."""
    children, own = _children(names), _children(expected)
    own["mlp"] = own["block_sparse_moe"] = own["mlp"] | own["block_sparse_moe"]
    mlp = "block_sparse_moe" if "block_sparse_moe" in children else "mlp"
    blocks: list[tuple[str, tuple[tuple[str, ...], ...]]] = [("self_attn", ATTENTIONS), (mlp, MLPS)]
    for parent in sorted(filter(_ONE_EXPERT.fullmatch, children)):
        stacked = parent.endswith(".experts")  # stacks usually fuse gate and up, so that layout wins a tie
        blocks.append((parent, tuple(sorted(EXPERTS, key=len)) if stacked else EXPERTS))
    expert = "block_sparse_moe.experts.0"
    if (name := f"{expert}.gate_proj.weight") in names and "w1" in own[expert]:
        message = f"{prefix}{name} is stored, but loaders know Mixtral's experts only as w1, w3 and w2."
        yield Finding("unexpected-tensor", prefix + name, message, "Rename them, or export the model again.")
    for parent, layouts in blocks:
        if (own[parent] or "." not in parent) and not any(map(own[parent].issuperset, layouts)):
            layouts = (tuple(sorted(own[parent])),)  # the family has a layout of its own
        found = children[parent]
        nearest = min(layouts, key=lambda leaves: (not found.issuperset(leaves), -len(found.intersection(leaves))))
        for leaf in (leaf for leaf in nearest if leaf not in found):
            is_module = leaf == "experts" or parent.endswith(".experts")
            yield missing(f"{prefix}{parent}.{leaf}{'' if is_module else '.weight'}", "which config.json calls for")


def _check_shapes(layers: dict[int, Layer], expected: ExpectedTensors) -> Iterator[Finding]:
    as_first_expert = cache(partial(_EXPERT.sub, r"\g<1>0\3"))  # the same names recur in every layer
    wrong: list[tuple[str, Finding]] = []
    fitting = set()
    for number, layer in layers.items():
        shapes = expected.shapes(number)
        for name, weight in layer.items():
            shape = shapes.get(as_first_expert(name))
            if shape and shape != weight.shape and (found := list(check_shape(weight, shape))):
                wrong.append((name, found[0]))
            else:
                fitting.add(name)
    # If the same tensor fits in another layer, the config does belong to these weights. Pruning gives such models.
    remedy = "Only the model's own code can load layers of different sizes. If it has none, export it again."
    for name, finding in wrong:
        yield finding._replace(code=UNEVEN_LAYERS, remedy=remedy) if name in fitting else finding


def check_shape(weight: Weight, shape: Shape) -> Iterator[Finding]:
    sizes = zip(shape, weight.shape, strict=False)
    if len(shape) != len(weight.shape) or any(size is not UNKNOWN and size != stored for size, stored in sizes):
        wanted = ", ".join("any" if size is UNKNOWN else str(size) for size in shape)
        message = f"{weight.name} is {list(weight.shape)}, where config.json calls for [{wanted}]."
        yield Finding("wrong-shape", weight.name, message, FETCH)
