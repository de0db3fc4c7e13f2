"""The tensors against config.json: what is missing, misshapen or left over."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

from quantkit.architectures import shapes
from quantkit.architectures.config import integer, language_settings
from quantkit.architectures.embeddings import find_embedding, find_head, lacks_head
from quantkit.architectures.roles import Role, role_of, tower_of
from quantkit.checkpoint import Checkpoint, Json, Weight
from quantkit.findings import Finding
from quantkit.inventory import CONFIG
from quantkit.names import without_wrappers

NOT_A_MODEL = "not-a-model"
UNEVEN_LAYERS = "uneven-layers"

_LAYER = re.compile(r"(.*?(?:^|\.)(?:layers|h)\.)(\d{1,9})\.(.+)")
_EXPERT = re.compile(r"(.*\bexperts\.)(\d{1,9})(\..+)")
_FETCH = "Fetch or export the model again, and check that config.json belongs to it."
_IN_EVERY_LAYER = re.compile(
    r"(\w+_layernorm|self_attn\.(\w+norm|[qkvo]_proj)|mlp\.(shared_experts?\.)?(gate|up|down)_proj|mlp\.shared_expert_gate"
    r"|\w+\.experts\.0\.\w+)\.(weight|bias)|mlp\.gate\.e_score_correction_bias"
)
_ONLY_IN_SOME_LAYERS = ("num_kv_shared_layers", "attention_k_eq_v", "block_configs")

Layer = dict[str, Weight]
"""By name within the layer."""


def check_tensors(checkpoint: Checkpoint) -> Iterator[Finding]:
    config, weights = checkpoint.config, checkpoint.weights
    if not config:
        message = "There is no config.json, so no engine can load this as a model."
        yield Finding(NOT_A_MODEL, CONFIG, message, "Put the model's config.json beside the weights.")
        return
    embedding, head = find_embedding(weights), find_head(weights)
    known = shapes.is_known(config, weights)
    if not (embedding or head) and (shapes.is_known(config, ()) or lacks_head(config, weights)):
        message = "There is neither an embedding nor a head, so this is only a part of the model in config.json."
        yield Finding(NOT_A_MODEL, CONFIG, message, "To serve it, start from the whole model's folder.")
        return
    if lacks_head(config, weights):
        yield Finding(
            "missing-head",
            "lm_head.weight",
            "config.json does not tie the embeddings, yet there is no lm_head.weight: loaders would make one up.",
            "Restore it, or set tie_word_embeddings to true if the model shares them.",
        )
    settings = language_settings(config)
    prefix, layers = _find_layers(weights)
    count = integer(settings, "num_hidden_layers", "n_layer")
    main = {number: layer for number, layer in layers.items() if not count or number < count}
    findings = [
        *(_layer_count(settings, prefix, layers, count) if count and (layers or known) else ()),
        *(() if any(map(settings.get, _ONLY_IN_SOME_LAYERS)) else _holes(prefix, main, known)),
        *(each for number in main for each in _experts(f"{prefix}{number}.", main[number], settings, known)),
    ]
    # In a model type that the tables do not know, what looks like a fault may be its design.
    yield from (each if known else each._replace(severity="warning") for each in findings)
    if known:
        if not any(f".{name}".endswith(".norm.weight") and not name.startswith(prefix) for name in weights):
            yield _missing(prefix.removesuffix("layers.") + "norm.weight", "which this model type always has")
        yield from _ends(settings, embedding, head)
        yield from _projections(prefix, main)
        yield from _shapes(settings, main)


def _missing(name: str, why: str) -> Finding:
    return Finding("missing-tensor", name, f"{name} is missing, {why}.", _FETCH)


def _find_layers(weights: Mapping[str, Weight]) -> tuple[str, dict[int, Layer]]:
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


def _layer_count(settings: Json, prefix: str, layers: dict[int, Layer], count: int) -> Iterator[Finding]:
    if (first := next(number for number in range(len(layers) + 1) if number not in layers)) < count:
        present = sum(number < count for number in layers)
        why = f"as config.json calls for {count:,} layers and {present:,} are stored"
        yield _missing(f"{prefix}{first}", why)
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


def _holes(prefix: str, layers: dict[int, Layer], known: bool) -> Iterator[Finding]:
    """What a layer lacks, although another has it beside all the same tensors."""
    contents = {
        number: frozenset(name for name in layer if ".experts." not in name or ".experts.0." in name)
        for number, layer in layers.items()
    }
    kinds = set(contents.values())
    for number, names in contents.items():
        fuller = max((other for other in kinds if names < other), key=len, default=names)
        for name in sorted(fuller - names):
            # In other model types, whole blocks come and go from layer to layer.
            module, _, leaf = name.rpartition(".")
            parent = module.rpartition(".")[0]
            if leaf != "weight" and f"{module}.weight" not in names:
                continue
            if _IN_EVERY_LAYER.fullmatch(name) and (known or (parent and any(n.startswith(parent) for n in names))):
                yield _missing(f"{prefix}{number}.{name}", "which other layers have")


def _experts(prefix: str, layer: Layer, settings: Json, known: bool) -> Iterator[Finding]:
    numbers: dict[tuple[str, str], set[int]] = defaultdict(set)
    for match in filter(None, map(_EXPERT.fullmatch, layer)):
        numbers[match[1], match[3]].add(int(match[2]))
    stored = max(map(max, numbers.values()), default=-1) + 1
    count = (shapes.expert_count(settings) if known else None) or stored
    for (parent, leaf), found in numbers.items():
        if (first := next(number for number in range(len(found) + 1) if number not in found)) < count:
            yield _missing(f"{prefix}{parent}{first}{leaf}", f"as the layer should have {count:,} experts")
    if stored > count:
        name = f"{prefix}{next(iter(numbers))[0]}{stored - 1}"
        yield Finding("unexpected-tensor", name, f"{name} is stored, but config.json has {count:,} experts.", _FETCH)
    for name, weight in layer.items() if known and not numbers and count else ():
        if len(weight.shape) == 3 and role_of(weight) == Role.EXPERT:
            yield from _compare(layer[name], (count, None, None))


def _ends(settings: Json, embedding: Weight | None, head: Weight | None) -> Iterator[Finding]:
    if embedding is None and not settings.get("tie_word_embeddings"):
        yield _missing("model.embed_tokens.weight", "and the head cannot stand in for it")
    for weight in filter(None, (embedding, head)):
        yield from _compare(weight, (integer(settings, "vocab_size"), integer(settings, "hidden_size")))


def _projections(prefix: str, layers: dict[int, Layer]) -> Iterator[Finding]:
    for number, layer in layers.items():
        children = defaultdict(set)
        for name in layer:
            parent, leaf, *_ = *name.split(".", 2), ""
            if leaf == "experts" or name == f"{parent}.{leaf}.weight":
                children[parent].add(leaf)
        mlp = "block_sparse_moe" if "block_sparse_moe" in children else "mlp"
        for parent, choices in (("self_attn", shapes.ATTENTIONS), (mlp, shapes.MLPS)):
            found = children[parent]
            nearest = min(choices, key=lambda leaves: (not found.issuperset(leaves), -len(found.intersection(leaves))))
            for leaf in (leaf for leaf in nearest if leaf not in found):
                name = f"{prefix}{number}.{parent}.{leaf}" + ".weight" * (leaf != "experts")
                yield _missing(name, "which config.json calls for")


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
            if (sizes := by_name[name]) and sizes != weight.shape and (found := list(_compare(weight, sizes))):
                wrong.append((name, found[0]))
            else:
                fitting.add(name)
    # Where other layers fit, the config does belong to these weights. Pruning leaves models so.
    remedy = "Only the model's own code can load layers of different sizes. If it has none, export it again."
    for name, finding in wrong:
        yield finding._replace(code=UNEVEN_LAYERS, remedy=remedy) if name in fitting else finding


def _compare(weight: Weight, sizes: shapes.Sizes) -> Iterator[Finding]:
    if len(sizes) != len(weight.shape) or any(a not in (None, b) for a, b in zip(sizes, weight.shape, strict=True)):
        wanted = ", ".join("any" if size is None else str(size) for size in sizes)
        message = f"{weight.name} is {list(weight.shape)}, where config.json calls for [{wanted}]."
        yield Finding("wrong-shape", weight.name, message, _FETCH)
