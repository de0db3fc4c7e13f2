"""The layers against config.json and against each other."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from quantkit.architectures import shapes
from quantkit.architectures.config import integer
from quantkit.architectures.fusion import is_later_expert
from quantkit.architectures.layer_parts import called_for
from quantkit.architectures.roles import Role, role_of, tower_of
from quantkit.core.checkpoint import Json, Weight
from quantkit.core.errors import Finding
from quantkit.core.names import without_wrappers

UNEVEN_LAYERS = "uneven-layers"
MISSING_EVERYWHERE = "missing-everywhere"

_LAYER = re.compile(r"(.*?(?:^|\.)(?:layers|h)\.)(\d{1,9})\.(.+)")
_EXPERT = re.compile(r"(.*\bexperts\.)(\d{1,9})(\..+)")
_ONE_EXPERT = re.compile(r"\w+\.(experts(\.0)?|shared_experts?)")  # or a stack of all
_FETCH = "Fetch or export the model again, and check that config.json belongs to it."
_IN_EVERY_LAYER = re.compile(
    r"(\w+_layernorm|self_attn\.(\w+norm|[qkvo]_proj)|mlp\.(shared_experts?\.)?(gate|up|down)_proj|mlp\.shared_expert_gate"
    r"|\w+\.experts\.0\.\w+)\.(weight|bias)|mlp\.gate\.e_score_correction_bias"
)
_ONLY_IN_SOME_LAYERS = ("num_kv_shared_layers", "attention_k_eq_v", "block_configs")

Layer = dict[str, Weight]
"""By name within the layer."""
Outline = frozenset[str]
"""A layer's names, less those of every expert but the first."""


def check_layers(settings: Json, prefix: str, layers: dict[int, Layer], known: bool) -> Iterator[Finding]:
    """`known` says that the tables of `shapes` apply."""
    count = layer_count(settings)
    main = {number: layer for number, layer in layers.items() if not count or number < count}
    outlines = {number: _outline(layer) for number, layer in main.items()}
    findings = [
        *(_count(settings, prefix, layers, count) if count and (layers or known) else ()),
        *(() if any(map(settings.get, _ONLY_IN_SOME_LAYERS)) else _holes(prefix, outlines, known)),
        *(each for number in main for each in _experts(f"{prefix}{number}.", main[number], settings, known)),
    ]
    # In a model type that the tables do not know, what looks like a fault may be its design.
    yield from (each if known else each._replace(severity="warning") for each in findings)
    if known and main:
        yield from _projections(prefix, outlines, settings.get("model_type") == "mixtral")
        yield from _everywhere(settings, prefix, outlines)
        yield from _shapes(settings, main)


def layer_count(settings: Json) -> int | None:
    return integer(settings, "num_hidden_layers", "n_layer")


def missing(name: str, why: str) -> Finding:
    return Finding("missing-tensor", name, f"{name} is missing, {why}.", _FETCH)


def find_layers(weights: Mapping[str, Weight]) -> tuple[str, dict[int, Layer]]:
    """The longest stack of layers outside the towers, and what its names start with."""
    stacks: dict[str, dict[int, Layer]] = defaultdict(lambda: defaultdict(dict))
    for name, weight in weights.items():
        if match := _LAYER.fullmatch(name):
            stacks[match[1]][int(match[2])][match[3]] = weight
    language = [prefix for prefix in stacks if not tower_of(prefix) and "mtp" not in prefix]
    prefix = max(
        language, key=lambda each: (without_wrappers(each) == "layers.", len(stacks[each])), default="model.layers."
    )
    return prefix, dict(sorted(stacks[prefix].items()))


def _count(settings: Json, prefix: str, layers: dict[int, Layer], count: int) -> Iterator[Finding]:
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


def _outline(layer: Layer) -> Outline:
    return frozenset(name for name in layer if not is_later_expert(name))


def _holes(prefix: str, outlines: dict[int, Outline], known: bool) -> Iterator[Finding]:
    """What a layer lacks, although others like it have it."""
    kinds = set(outlines.values())
    wanted = {names: _alike(names, kinds, known) for names in kinds}
    for number, names in outlines.items():
        for name in sorted(wanted[names] - names):
            # In other model types, whole blocks come and go from layer to layer.
            module, _, leaf = name.rpartition(".")
            parent = module.rpartition(".")[0]
            if leaf != "weight" and f"{module}.weight" not in names:
                continue
            if _IN_EVERY_LAYER.fullmatch(name) and (known or (parent and any(n.startswith(parent) for n in names))):
                yield missing(f"{prefix}{number}.{name}", "which other layers have")


def _alike(names: Outline, kinds: Collection[Outline], known: bool) -> Outline:
    """What the layers like this one hold between them. Those of a known type differ only in having experts or not."""
    if not known:
        return max((other for other in kinds if names < other), key=len, default=names)
    sparse = _is_sparse(names)
    same = (other if _is_sparse(other) == sparse else _without_mlp(other) for other in kinds)
    return names.union(*same)


def _is_sparse(names: Outline) -> bool:
    return any("expert" in name or ".gate." in name for name in names)


def _without_mlp(names: Outline) -> Outline:
    return frozenset(name for name in names if not name.startswith(("mlp.", "block_sparse_moe.")))


def _everywhere(settings: Json, prefix: str, outlines: dict[int, Outline]) -> Iterator[Finding]:
    stored = frozenset[str]().union(*outlines.values())
    for part in called_for(settings, outlines, stored):
        if not any(f"{name}.".startswith(f"{part}.") for name in stored):
            message = f"No layer has {part}, which config.json calls for."
            remedy = "Only the model's own code can load it so. If it has none, fetch or export it again."
            yield Finding(MISSING_EVERYWHERE, f"{prefix}*.{part}", message, remedy)


def _experts(prefix: str, layer: Layer, settings: Json, known: bool) -> Iterator[Finding]:
    numbers: dict[tuple[str, str], set[int]] = defaultdict(set)
    for match in filter(None, map(_EXPERT.fullmatch, layer)):
        numbers[match[1], match[3]].add(int(match[2]))
    stored = max(map(max, numbers.values()), default=-1) + 1
    count = (shapes.expert_count(settings) if known else None) or stored
    for (parent, leaf), found in numbers.items():
        if (first := next(number for number in range(len(found) + 1) if number not in found)) < count:
            yield missing(f"{prefix}{parent}{first}{leaf}", f"as the layer should have {count:,} experts")
    if stored > count:
        name = f"{prefix}{next(iter(numbers))[0]}{stored - 1}"
        yield Finding("unexpected-tensor", name, f"{name} is stored, but config.json has {count:,} experts.", _FETCH)
    for name, weight in layer.items() if known and not numbers and count else ():
        if len(weight.shape) == 3 and role_of(weight) == Role.EXPERT:
            yield from compare(layer[name], (count, None, None))


def _projections(prefix: str, outlines: dict[int, Outline], mixtral: bool) -> Iterator[Finding]:
    for number, names in outlines.items():
        children = defaultdict(set)
        for name in names:
            parent, _, leaf = name.removesuffix(".weight").rpartition(".")
            children[parent].add(leaf)
            if ".experts." in name:
                children[name.partition(".")[0]].add("experts")
        mlp = "block_sparse_moe" if "block_sparse_moe" in children else "mlp"
        blocks = [("self_attn", shapes.ATTENTIONS), (mlp, shapes.MLPS)]
        for parent in sorted(filter(_ONE_EXPERT.fullmatch, children)):
            stacked = parent.endswith(".experts")  # then gate and up are fused as a rule, which settles a tie
            blocks.append((parent, tuple(sorted(shapes.EXPERTS, key=len)) if stacked else shapes.EXPERTS))
        if "block_sparse_moe.experts.0.gate_proj.weight" in names and mixtral:
            name = f"{prefix}{number}.block_sparse_moe.experts.0.gate_proj.weight"
            message = f"{name} is stored, but loaders know Mixtral's experts only as w1, w3 and w2."
            yield Finding("unexpected-tensor", name, message, "Rename them, or export the model again.")
        for parent, choices in blocks:
            found = children[parent]
            nearest = min(choices, key=lambda leaves: (not found.issuperset(leaves), -len(found.intersection(leaves))))
            for leaf in (leaf for leaf in nearest if leaf not in found):
                name = f"{prefix}{number}.{parent}.{leaf}"
                is_module = leaf == "experts" or parent.endswith(".experts")
                yield missing(name if is_module else f"{name}.weight", "which config.json calls for")


def _shapes(settings: Json, layers: dict[int, Layer]) -> Iterator[Finding]:
    table = shapes.layer_shapes(settings)
    by_name: dict[str, shapes.Sizes | None] = {}
    wrong: list[tuple[str, Finding]] = []
    fitting = set()
    for layer in layers.values():
        for name, weight in layer.items():
            if name not in by_name:
                module, _, leaf = _EXPERT.sub(r"\1*\3", name).rpartition(".")
                sizes = table.get(module) if leaf in ("weight", "bias") else None
                by_name[name] = sizes[:1] if sizes and leaf == "bias" else sizes
            if (sizes := by_name[name]) and sizes != weight.shape and (found := list(compare(weight, sizes))):
                wrong.append((name, found[0]))
            else:
                fitting.add(name)
    # Where other layers fit, the config does belong to these weights. Pruning leaves models so.
    remedy = "Only the model's own code can load layers of different sizes. If it has none, export it again."
    for name, finding in wrong:
        yield finding._replace(code=UNEVEN_LAYERS, remedy=remedy) if name in fitting else finding


def compare(weight: Weight, sizes: shapes.Sizes) -> Iterator[Finding]:
    if len(sizes) != len(weight.shape) or any(a not in (None, b) for a, b in zip(sizes, weight.shape, strict=True)):
        wanted = ", ".join("any" if size is None else str(size) for size in sizes)
        message = f"{weight.name} is {list(weight.shape)}, where config.json calls for [{wanted}]."
        yield Finding("wrong-shape", weight.name, message, _FETCH)
