"""`inspect`: describe a checkpoint from its headers, without importing torch."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from quantkit.architectures.config import model_type
from quantkit.architectures.embeddings import lacks_head, ties_embeddings
from quantkit.architectures.roles import is_matrix, role_of
from quantkit.architectures.vocabulary import stop_token_ids
from quantkit.core.checkpoint import Checkpoint, Json, Weight
from quantkit.core.names import natural_key
from quantkit.core.reports import FrozenModel, Omitted, omitted, warn_of_dropped
from quantkit.formats import registry
from quantkit.formats.dense import dequantized_bytes
from quantkit.io.source import open_source


class RoleReport(FrozenModel):
    """Totals over the tensors that have one role and one encoding."""

    role: str
    encoding: str
    tensors: int
    parameters: int
    bytes: int


class TensorReport(FrozenModel):
    name: str
    role: str
    encoding: str
    shape: tuple[int, ...]
    bytes: int


class InspectReport(FrozenModel):
    format: str
    architecture: str | None
    """The first of config.json's `architectures`, or else its `model_type`."""
    model_type: str | None
    parameters: int
    """Scales are not counted."""
    bytes: int
    """Size of the weights and their scales."""
    bits_per_weight: float
    bf16_bytes: int
    """Size of the weights after `convert --to bf16`."""
    tied_embeddings: bool
    stop_token_ids: list[int]
    kv_cache_scales: int
    roles: list[RoleReport]
    unquantized: list[str]
    """The modules whose weight matrix is not quantized. Empty if the checkpoint has no quantized weight."""
    tensors: list[TensorReport] | None
    dropped: list[Omitted]
    """Stored tensors and files that are not part of the model."""
    warnings: list[str]


def inspect(
    src: str | os.PathLike[str], *, tensors: bool = False, revision: str | None = None, token: str | None = None
) -> InspectReport:
    """Describe a folder, file or hub id from its headers and JSON files. `tensors` lists every weight too."""
    with open_source(src, revision, token) as source:
        return source.with_hub_paths(_describe(registry.open_checkpoint(source), tensors))


def _describe(checkpoint: Checkpoint, tensors: bool) -> InspectReport:
    weights = checkpoint.weights.values()
    roles = _totals_by_role(weights)
    parameters, nbytes = sum(each.parameters for each in roles), sum(each.bytes for each in roles)
    plain = [weight for weight in weights if not weight.encoding.quantized]
    unquantized = [weight.module for weight in plain if is_matrix(weight)] if len(plain) < len(weights) else []
    return InspectReport(
        format=checkpoint.format,
        architecture=_architecture(checkpoint.config),
        model_type=model_type(checkpoint.config) or None,
        parameters=parameters,
        bytes=nbytes,
        bits_per_weight=8 * nbytes / parameters if parameters else 0.0,
        bf16_bytes=dequantized_bytes(checkpoint),
        tied_embeddings=ties_embeddings(checkpoint.config, checkpoint.weights),
        stop_token_ids=stop_token_ids(checkpoint),
        kv_cache_scales=len(checkpoint.kv_scales),
        roles=roles,
        unquantized=sorted(unquantized, key=natural_key),
        tensors=[_describe_tensor(w) for w in sorted(weights, key=lambda w: natural_key(w.name))] if tensors else None,
        dropped=omitted(checkpoint.dropped),
        warnings=[
            *checkpoint.warnings,
            *_config_warnings(checkpoint),
            *warn_of_dropped(checkpoint.dropped, "Not counted:"),
        ],
    )


def _config_warnings(checkpoint: Checkpoint) -> Iterator[str]:
    """Warn of the two config faults that would make the description misleading. `validate` checks for the others."""
    if checkpoint.activations and not checkpoint.is_quantized:
        yield f"config.json declares {checkpoint.format}, but no weight is quantized."
    if lacks_head(checkpoint.config, checkpoint.weights):
        yield "config.json does not tie the embeddings, yet there is no lm_head. See `quantkit validate`."


def _architecture(config: Json) -> str | None:
    classes = config.get("architectures")
    return str(classes[0]) if isinstance(classes, list) and classes else model_type(config) or None


def _totals_by_role(weights: Iterable[Weight]) -> list[RoleReport]:
    groups = defaultdict(list)  # size each group once, as a large model repeats a few shapes thousands of times
    for weight in weights:
        groups[role_of(weight), weight.encoding, weight.shape].append(weight)
    totals: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for (role, encoding, _), members in groups.items():
        first, count = members[0], len(members)
        totals[role.value, encoding.label].update(
            tensors=count, parameters=count * first.parameters, bytes=count * first.nbytes
        )
    roles = [RoleReport(role=role, encoding=label, **total) for (role, label), total in totals.items()]
    return sorted(roles, key=lambda each: -each.bytes)


def _describe_tensor(weight: Weight) -> TensorReport:
    role, encoding = role_of(weight).value, weight.encoding.label
    return TensorReport(name=weight.name, role=role, encoding=encoding, shape=weight.shape, bytes=weight.nbytes)
