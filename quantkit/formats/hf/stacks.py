"""Write separate experts as stacks: unquantized ones for transformers, or quantized ones with stacked scales."""

from collections.abc import Iterator, Mapping
from functools import partial

from quantkit.architectures.experts import STACKINGS, Stack, StackedLayer, separate_layers
from quantkit.architectures.registry import quirks_of, stacking_of
from quantkit.core.checkpoint import Json, Weight
from quantkit.core.encoding import Encoding
from quantkit.core.layout import Transfer
from quantkit.formats.hf.scheme import Scheme
from quantkit.formats.hf.writer import FolderWriter
from quantkit.io.containers.safetensors import TensorSpec


def add_dense_stacks(writer: FolderWriter, config: Json, weights: dict[str, Weight], dtype: str) -> None:
    """If transformers loads the model's experts only as stacks, move the separate ones from `weights` into such."""
    quirks = quirks_of(config)
    for found in list(separate_layers(weights, stacking_of(config))) if quirks.stacks else ():
        experts = {name: weights.pop(name) for name in found.view_shapes()}
        _, hidden, inner = found.sizes
        misread = quirks.transposed_at_load and hidden in (inner, 2 * inner)  # a square stack fits as it is
        for stack in STACKINGS["plain"] if misread else found.stacking:
            fill = partial(_fill_stack, stack, found.layer, experts)
            writer.add_assembled(stack.stored_name(found.layer), stack.shape(*found.sizes), dtype, fill)


def add_stacks(writer: FolderWriter, scheme: Scheme, weights: dict[str, Weight]) -> None:
    """Remove the separate experts from `weights`, and write them as quantized stacks. Their biases stay floats."""
    for found in list(separate_layers(weights, stacking_of(scheme.checkpoint.config))):
        experts = {name: weights.pop(name) for name in found.view_shapes()}
        for stack in found.stacking:
            _add_stack(writer, scheme, found, stack._replace(transposed=False) if scheme.own_stacks else stack, experts)


def _add_stack(
    writer: FolderWriter, scheme: Scheme, found: StackedLayer, stack: Stack, experts: Mapping[str, Weight]
) -> None:
    name, shape = stack.stored_name(found.layer), stack.shape(*found.sizes)
    fill = partial(_fill_stack, stack, found.layer, experts)
    first = experts[stack.view_names(found.layer, 0)[0]]
    if stack.parameter == "bias":
        writer.add_assembled(name, shape, first.encoding.value_dtype or scheme.model_dtype, fill)
        return
    count, rows, columns = shape
    encoding = (stack.transposed and scheme.encoding(first).transposed()) or scheme.encoding(first)
    parts = {key: part._replace(shape=(count, *part.shape)) for key, part in encoding.parts((rows, columns)).items()}
    if scheme.own_stacks:
        tensors = scheme.stack_tensors(name, count, (rows, columns))
    else:
        names = _part_names(scheme, name, first, scheme.encoding(first))
        tensors = {key: TensorSpec(names[key], part.dtype, part.shape) for key, part in parts.items()}

    def fill_parts(target: Weight) -> Iterator[Transfer]:
        return fill(target._replace(parts={key: each.reshaped(parts[key].shape) for key, each in target.parts.items()}))

    writer.add_parts(name, shape, encoding, tensors, fill_parts)


def _part_names(scheme: Scheme, stack: str, expert: Weight, encoding: Encoding) -> dict[str, str]:
    """Name a stack's parts as the scheme names an expert's. The codes keep the stack's own name."""
    names = {}
    for key, spec in scheme.tensors(expert, encoding).items():
        names[key] = stack + spec.name.removeprefix(expert.module).removesuffix(".weight")
        for usual, loaded in scheme.quirks.stack_scales:
            names[key] = names[key].replace(usual, loaded)
    return names


def _fill_stack(stack: Stack, layer: str, experts: Mapping[str, Weight], target: Weight) -> Iterator[Transfer]:
    return (Transfer(*pair) for pair in stack.fill(layer, experts, target))
