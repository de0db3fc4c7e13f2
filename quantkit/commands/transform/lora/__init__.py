"""Merge a PEFT adapter into its base. The result's weights are views of both, which are added as they are decoded."""

from dataclasses import replace
from typing import TypeVar

from quantkit.architectures.config import with_language_settings
from quantkit.architectures.embeddings import ties_embeddings, with_tie
from quantkit.architectures.experts import separate_experts
from quantkit.architectures.roles import Role, role_of, tower_of
from quantkit.commands.transform.lora.factors import add_factors, shape_error
from quantkit.commands.transform.lora.parameters import Parameters, no_match_error
from quantkit.commands.transform.lora.side_files import merged_side_files
from quantkit.core.checkpoint import Checkpoint, Json, Weight
from quantkit.core.stored_tensor import StoredTensor
from quantkit.encodings.adapted import NEW_ROWS, ReplacedRows
from quantkit.encodings.dense import dense_weight
from quantkit.formats.tied_head import is_copy
from quantkit.io.adapter import COPY, TOKENS, WHOLE, Changes, adapter_refusal, read_changes
from quantkit.io.files import ADAPTER_CONFIG
from quantkit.io.source import Source

_T = TypeVar("_T")
_BY_TOKEN = Role.EMBEDDING, Role.HEAD
_HEAD = "lm_head.weight"  # it is not stored if it is tied


def merge_adapter(base: Checkpoint, source: Source) -> Checkpoint:
    adapter = source.adapter
    assert adapter
    config = adapter.adapter_config
    if not (changes := read_changes(adapter.shards.tensors, config)):
        raise adapter_refusal(adapter.path, "holds no tensors", "Save the adapter again.")
    weights = separate_experts(base.weights) if config.target_parameters else dict(base.weights)
    parameters = Parameters(replace(base, weights=dict(weights)))
    ties = list(parameters.ties()) if _may_change_tied_weights(base, changes, parameters) else []
    _require_saved_modules(base, changes, config.modules_to_save or [], parameters)
    both_ways = [*ties, *(tie[::-1] for tie in ties)]
    weights = {name: weight._replace(name=name) for name, weight in _shared(weights, both_ways).items()}

    settings: Json = {}
    wholes = _shared(_shared(_of_kind(WHOLE, changes, parameters), both_ways), ties)
    for name, (_, tensor) in (wholes | _of_kind(COPY, changes, parameters)).items():
        settings |= _vocabulary_setting(weights[name], tensor)
        weights[name] = dense_weight(name, tensor)
    for name, (module, tensor) in _shared(_of_kind(TOKENS, changes, parameters), ties).items():
        weights[name] = _with_tokens(weights[name], tensor, config.tokens(module))
    add_factors(weights, changes, config, parameters)

    model_config, warnings = with_language_settings(base.config, settings), list(base.warnings)
    if untied := [tie for tie in ties if not is_copy(weights[tie[0]], weights[tie[1]])]:
        model_config = _without_tie(model_config, untied[0], len(ties))
        warnings.append(f"The adapter changes {' and '.join(untied[0])} apart, so the output unties them.")
    else:
        for name in {name for tie in ties for name in tie} - base.weights.keys():
            del weights[name]
    side_files = merged_side_files(replace(base, config=model_config), source, adapter)
    # Without `native`, no format takes the result for its own file and copies that.
    return replace(base, config=model_config, weights=weights, side_files=side_files, warnings=warnings, native=None)


def _may_change_tied_weights(base: Checkpoint, changes: Changes, parameters: Parameters) -> bool:
    if not (ties_embeddings(base.config, base.weights) or base.config.get("is_encoder_decoder")):
        return False
    stored = (base.weights.get(parameters.stored_name(name, ask_transformers=False) or "") for name in changes)
    return any(weight is None or role_of(weight) in _BY_TOKEN for weight in stored)


def _require_saved_modules(base: Checkpoint, changes: Changes, listed: list[str], parameters: Parameters) -> None:
    """As PEFT does, refuse an adapter that lacks a weight of its `modules_to_save`, and ignore a name of no module."""
    if not listed:
        return
    changed = {parameters.stored_name(name, ask_transformers=False) or name for name in changes}
    for module in listed:
        names = [name for name in dict.fromkeys([*base.weights, _HEAD]) if f".{module}." in f".{name}"]
        if any(f".{module}." in f".{name}" for name in changes):  # the class that was trained may have had no tower
            names = [name for name in names if not tower_of(name)]
        for name in parameters.untouched([name for name in names if name not in changed], changes):
            fault = f"lists {module} in modules_to_save, and the adapter has no {name}"
            remedy = "Save the adapter again. If that module was not trained, remove it from the list."
            raise adapter_refusal(ADAPTER_CONFIG, fault, remedy)


def _of_kind(kind: str, changes: Changes, parameters: Parameters) -> dict[str, tuple[str, StoredTensor]]:
    """Return the adapter's tensors of one kind, each with its module in the adapter, by the stored weight's name."""
    found = {}
    for name in (name for name in changes if kind in changes[name]):
        if not (stored := parameters.stored_name(name)):
            raise no_match_error(name)
        found[stored] = name.rpartition(".")[0], changes[name][kind]
    return found


def _shared(found: dict[str, _T], ties: list[tuple[str, str]]) -> dict[str, _T]:
    """Give the first name of each tie the entry of the second, unless it has its own."""
    return {first: found[second] for first, second in ties if second in found} | found


def _vocabulary_setting(old: Weight, new: StoredTensor) -> Json:
    """Return the config's new vocabulary size if the adapter has resized this weight. Refuse any other new shape."""
    if new.shape == old.shape:
        return {}
    is_by_token = role_of(old) in _BY_TOKEN or old.name.endswith("lm_head.bias")
    if len(new.shape) != len(old.shape) or new.shape[1:] != old.shape[1:] or not is_by_token:
        raise shape_error(old.name, new.shape, old.shape)
    return {"vocab_size": new.shape[0]}


def _with_tokens(weight: Weight, rows: StoredTensor, tokens: list[int]) -> Weight:
    if rows.shape != (needed := (len(tokens), *weight.shape[1:])):
        raise shape_error(f"{weight.module}.{TOKENS}", rows.shape, needed)
    if max(tokens, default=0) >= weight.shape[0]:
        fault = f"has {weight.shape[0]:,} rows, and the adapter trains token {max(tokens):,}"
        raise adapter_refusal(weight.name, fault, "Save the adapter with save_embedding_layers=True.")
    encoding = ReplacedRows(
        weight.encoding, rows.dtype, len(tokens), tuple(zip(tokens, range(len(tokens)), strict=True))
    )
    return weight._replace(encoding=encoding, parts={**weight.parts, NEW_ROWS: rows})


def _without_tie(config: Json, tie: tuple[str, str], count: int) -> Json:
    if count > 1 or config.get("is_encoder_decoder"):
        fault = f"is tied to {tie[1]}, and the adapter changes them apart, which this model's config cannot express"
        raise adapter_refusal(tie[0], fault, "Train with ensure_weight_tying=True.")
    return with_tie(config, False)
