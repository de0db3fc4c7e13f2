"""Attach LoRA's and DoRA's factors to the stored weights that make up a parameter."""

from collections.abc import Mapping
from dataclasses import replace

from quantkit.commands.transform.lora.parameters import Parameters, Place, may_be_conv1d
from quantkit.core.checkpoint import Weight
from quantkit.core.errors import CheckpointError
from quantkit.core.stored_tensor import StoredTensor
from quantkit.encodings.adapted import LEFT, MAGNITUDES, RIGHT, LowRank
from quantkit.encodings.dense import dense_weight
from quantkit.io.adapter import EMBEDDING_A, EMBEDDING_B, MAGNITUDE, A, AdapterConfig, B, adapter_refusal

_FACTOR_KINDS = {A, B, EMBEDDING_A, EMBEDDING_B, MAGNITUDE}
_Changes = Mapping[str, Mapping[str, StoredTensor]]


def add_factors(weights: dict[str, Weight], changes: _Changes, config: AdapterConfig, parameters: Parameters) -> None:
    """Replace the entries of `weights` that the adapter's factors change."""
    stacks_inputs_first = _orientation_of_stacks(weights, changes, config, parameters)
    for name, tensors in changes.items():
        if tensors.keys() & _FACTOR_KINDS:
            _add_to_parameter(weights, name, tensors, config, parameters, stacks_inputs_first)


def _orientation_of_stacks(
    weights: Mapping[str, Weight], changes: _Changes, config: AdapterConfig, parameters: Parameters
) -> bool | None:
    """Whether the adapter takes stacks as [experts, in, out]. Only a stack that is not square shows that."""
    if not config.target_parameters:
        return None
    for name, tensors in changes.items():
        targeted = parameters.targeted_parameter(name.removesuffix(".weight"), config.target_parameters)
        if targeted and B in tensors and len(places := parameters.places(targeted)) > 1:
            rows, columns = _shape(places[0], weights)
            if rows != columns:
                return tensors[B].shape[:1] != (rows,)
    return None


def _add_to_parameter(
    weights: dict[str, Weight],
    name: str,
    tensors: Mapping[str, StoredTensor],
    config: AdapterConfig,
    parameters: Parameters,
    stacks_inputs_first: bool | None,
) -> None:
    module, is_embedding = name.removesuffix(".weight"), EMBEDDING_A in tensors
    expected = {*((EMBEDDING_A, EMBEDDING_B) if is_embedding else (A, B)), *[MAGNITUDE] * config.use_dora}
    if (given := tensors.keys() & _FACTOR_KINDS) != expected:
        fault = f"has {', '.join(sorted(given))} in the adapter, whose config calls for {', '.join(sorted(expected))}"
        raise adapter_refusal(module, fault, "Save the adapter again.")
    targeted = config.target_parameters and parameters.targeted_parameter(module, config.target_parameters)
    places, rank = parameters.places(targeted or name), config.rank(targeted or module)
    a, b = (tensors[EMBEDDING_A], tensors[EMBEDDING_B]) if is_embedding else (tensors[A], tensors[B])
    if len(a.shape) != 2 or len(b.shape) != 2 or a.dtype != b.dtype or {a.shape[0], b.shape[1]} != {rank * len(places)}:
        fault = f"has factors of {a.dtype} {list(a.shape)} and {b.dtype} {list(b.shape)}, and its rank should be {rank}"
        raise adapter_refusal(module, fault, "Check that adapter_config.json belongs to these weights.")

    shape, product = _shape(places[0], weights), (b.shape[0], a.shape[1])
    if len(places) > 1 and stacks_inputs_first is not None:
        inputs_first = stacks_inputs_first
    elif len(places) > 1:
        inputs_first = config.takes_inputs_first(parameters.is_transposed(targeted or name, False))
    elif may_be_conv1d(name):
        inputs_first = parameters.is_transposed(name, config.fan_in_fan_out)
    else:
        inputs_first = is_embedding
    if (product := product[::-1] if inputs_first else product) != shape:
        raise shape_error(targeted or name, product, shape)

    for index, place in enumerate(places):
        # The experts' ranks are consecutive in A, and interleaved in B.
        left = b.view(index * b.steps[1], (b.shape[0], rank), (b.steps[0], len(places) * b.steps[1]))
        right = a.rows(index * rank, (index + 1) * rank)
        if by_column := inputs_first != place.is_transposed:
            left, right = right.transposed(), left.transposed()
        for stored in place.names:
            base = weights[stored]
            encoding = LowRank(base.encoding, a.dtype, rank, config.scaling(targeted or module))
            parts = {**base.parts, LEFT: _rows_of(left, place, stored, weights), RIGHT: right}
            if magnitudes := tensors.get(MAGNITUDE):
                if magnitudes.shape != b.shape[:1] or (by_column and len(place.names) > 1):
                    raise shape_error(f"{module}.{MAGNITUDE}", magnitudes.shape, b.shape[:1])
                if by_column:
                    factors = _column_factors(base._replace(encoding=encoding, parts=parts), magnitudes)
                    encoding = replace(encoding, column_factors=factors)
                else:
                    encoding = replace(encoding, magnitude_dtype=magnitudes.dtype)
                    parts[MAGNITUDES] = _rows_of(magnitudes.reshaped((b.shape[0], 1)), place, stored, weights)
            weights[stored] = base._replace(encoding=encoding, parts=parts)


def shape_error(name: str, found: tuple[int, ...], needed: tuple[int, ...]) -> CheckpointError:
    fault = f"is {list(found)} in the adapter and {list(needed)} in the base"
    remedy = "Name the model that the adapter was trained on as SRC, and give --lora."
    return adapter_refusal(name, fault, remedy)


def _shape(place: Place, weights: Mapping[str, Weight]) -> tuple[int, int]:
    rows, columns = sum(weights[name].shape[0] for name in place.names), weights[place.names[0]].shape[1]
    return (columns, rows) if place.is_transposed else (rows, columns)


def _rows_of(joined: StoredTensor, place: Place, name: str, weights: Mapping[str, Weight]) -> StoredTensor:
    """Return one weight's share of a tensor that has a row for each row of the place's weights."""
    index, rows, (step, across) = place.names.index(name), weights[name].shape[0], joined.steps
    if place.is_interleaved:
        return joined.view(index * step, (rows, joined.shape[1]), (len(place.names) * step, across))
    top = sum(weights[each].shape[0] for each in place.names[:index])
    return joined.rows(top, top + rows)


def _column_factors(merged: Weight, magnitudes: StoredTensor) -> bytes:
    """Read the matrix once, a band at a time, for the norms of its columns."""
    import torch

    from quantkit.runner.store import opened_store

    with opened_store("cpu") as (_, store):
        squares = torch.stack([band.decode().double().square().sum(0) for _, band in store.bands(merged)]).sum(0)
        return (store.values(dense_weight("", magnitudes), torch.float64) / squares.sqrt()).float().numpy().tobytes()
