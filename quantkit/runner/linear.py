"""The two things a model does with a stored matrix: multiply by it, and look up its rows."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from quantkit.core.checkpoint import Activations, Checkpoint, Weight
from quantkit.core.dtypes import torch_dtype
from quantkit.core.encoding import Band
from quantkit.core.errors import CheckpointError
from quantkit.core.names import some_of
from quantkit.encodings.dense import VALUES, as_values, is_plain
from quantkit.encodings.scaled import CODE_LABELS
from quantkit.kernels import matmul
from quantkit.kernels.operand import Operand
from quantkit.kernels.scaled import reference
from quantkit.runner.store import WeightStore, cut_rows
from quantkit.runner.views import Matrix

DECODED = "decoded"
_CACHED_ELEMENTS = 1 << 18  # as float32, about what a core's own cache holds

Watcher = Callable[[Tensor, Matrix, Callable[[Tensor], Tensor | None]], Tensor | None]
"""Gets the inputs of a product, its matrix and a function that multiplies the two. Returns what that does."""


class _Recent(NamedTuple):
    """The last inputs that were quantized. q, k and v take the same ones, as do gate and up."""

    values: Callable[[], Tensor | None]
    key: Hashable
    quantized: Operand


class StoredLinear:
    def __init__(self, checkpoint: Checkpoint, store: WeightStore, weights_only: bool) -> None:
        self.store = store
        quantized = [weight for weight in checkpoint.weights.values() if weight.encoding.quantized]
        self.activations = None if weights_only or not quantized else checkpoint.activations
        self.products: dict[str, set[str]] = defaultdict(set)
        """The quantized weights that each kind of kernel has multiplied."""
        self.unserved: set[str] = set()
        """Quantized weights that the model took as plain numbers, so that their inputs were not quantized."""
        self.window_tokens: int | None = None
        """A dynamic scale per tensor covers one window, so that the result does not depend on the batch."""
        self.watcher: Watcher | None = None
        self._recent: _Recent | None = None
        self._static: dict[str, Tensor] = {}
        if self.activations:
            _check_servable(self.activations)
        if self.activations and not self.activations.dynamic:
            self._static = _read_static_scales(checkpoint, quantized, store)

    def describe_activations(self) -> str | None:
        if not (rule := self.activations):
            return None
        if rule.rounding:
            return rule.rounding.label + ", static" * (not rule.dynamic)
        span = f"group of {rule.group_size}" if rule.strategy == "group" else rule.strategy
        extras = ", ue8m0" * rule.power_of_two + ", static" * (not rule.dynamic)
        return f"{CODE_LABELS[rule.dtype]} per {span}{extras}"

    def count_matmul_kernels(self) -> dict[str, int]:
        return {kernel: len(names) for kernel, names in sorted(self.products.items())}

    def linear(self, values: Tensor, weight: Weight, dtype: torch.dtype) -> Tensor:
        """values[..., columns] × weightᵀ as `dtype`, with the inputs quantized as an engine would."""
        rows, columns = weight.matrix_shape
        out = None
        for start, piece in self._products(values, weight, dtype) if values.numel() else ():
            if piece.shape[1] == rows:
                return piece.view(*values.shape[:-1], rows)
            out = piece.new_empty(len(piece), rows) if out is None else out
            out[:, start : start + piece.shape[1]] = piece
        out = values.new_empty(values.numel() // columns, rows, dtype=dtype) if out is None else out
        return out.view(*values.shape[:-1], rows)

    def lookup(self, ids: Tensor, weight: Weight, dtype: torch.dtype) -> Tensor:
        """weight[ids]."""
        flat = ids.reshape(-1)
        out = flat.new_empty(len(flat), weight.shape[1], dtype=dtype)
        for start, band in self.store.bands(weight):
            if band.shape == weight.shape:
                out = _select(band, flat, dtype)
            elif (inside := (flat >= start) & (flat < start + band.shape[0])).any():
                out[inside] = _select(band, flat[inside] - start, dtype)
        return out.view(*ids.shape, -1)

    def values(self, weight: Weight, dtype: torch.dtype) -> Tensor:
        """The whole weight as plain numbers, for any other use."""
        if weight.encoding.quantized:
            self.products[DECODED].add(weight.name)
            if self.activations:
                self.unserved.add(weight.name)
        return self.store.values(weight, dtype)

    def _products(self, values: Tensor, weight: Weight, dtype: torch.dtype) -> Iterator[tuple[int, Tensor]]:
        """The product's columns in pieces, each with the index of its first."""
        quantized = weight.encoding.quantized
        inputs = self._quantize(values, weight) if quantized and self.activations else None
        if inputs and inputs.scales is None:  # a plugin has rounded them
            values, inputs = inputs.values, None
        plain = None if inputs else values.reshape(-1, values.shape[-1])
        for start, band in self.store.bands(weight):
            if inputs and (product := band.encoding.matmul(inputs, band, dtype)):
                self.products[product.kernel].add(weight.name)
                yield start, product.values
                continue
            if quantized:
                self.products[DECODED].add(weight.name)
            if plain is None:
                assert inputs
                plain = reference.decode(inputs).to(values.dtype)
            for top, bottom in self._pieces(band, plain):
                yield start + top, _multiply(plain, as_values(band.rows(top, bottom), plain.dtype), dtype)

    def _pieces(self, band: Band, plain: Tensor) -> Iterator[tuple[int, int]]:
        """How much to decode at once. With few tokens, a CPU is faster if the piece stays in its cache."""
        if is_plain(band) and band.parts[VALUES].dtype == plain.dtype:
            return iter([(0, band.shape[0])])
        elements = self.store.band_elements
        return cut_rows(band, elements if plain.is_cuda else min(elements, max(_CACHED_ELEMENTS, 4 * plain.numel())))

    def _quantize(self, values: Tensor, weight: Weight) -> Operand:
        rule = self.activations
        assert rule
        scale = self._static.get(weight.module)
        key = values._version, id(scale)
        if self._recent and self._recent.values() is values and self._recent.key == key:
            return self._recent.quantized
        flat = values.reshape(-1, values.shape[-1]).contiguous()
        if rule.rounding:
            quantized = Operand(rule.rounding.round(flat.float(), scale).to(flat.dtype).where(flat.isfinite(), flat))
        else:
            codes = torch_dtype(rule.dtype)
            if rule.strategy == "tensor" and scale is None:
                scale = matmul.window_scales(flat, max(len(flat) // (self.window_tokens or len(flat)), 1), codes)
            group_size = rule.group_size if rule.strategy == "group" else None
            quantized = matmul.quantize_inputs(flat, codes, group_size, rule.power_of_two, scale)
        self._recent = _Recent(weakref.ref(values), key, quantized)
        return quantized


def _multiply(inputs: Tensor, matrix: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype != inputs.dtype and inputs.is_cuda:
        return torch.mm(inputs, matrix.T, out_dtype=dtype)
    return torch.mm(inputs, matrix.T).to(dtype)


def _select(band: Band, ids: Tensor, dtype: torch.dtype) -> Tensor:
    if band.encoding.row_alignment(band.shape) > 1:
        return as_values(band, dtype)[ids]
    parts = dict(band.parts)
    for key, part in band.encoding.parts(band.shape).items():
        if part.covers_rows:  # as bytes, since torch cannot index every 8-bit type
            stored = parts[key].reshape(band.shape[0], -1)
            parts[key] = stored.view(torch.uint8)[ids].view(stored.dtype).view(len(ids), *part.shape[1:])
    return as_values(Band(band.encoding, (len(ids), band.shape[1]), parts), dtype)


def _check_servable(activations: Activations) -> None:
    obstacle = activations.obstacle
    if not activations.rounding and activations.strategy != "tensor":
        if activations.strategy not in ("token", "group"):
            obstacle = f"their strategy is {activations.strategy}"
        elif not activations.dynamic:
            obstacle = f"they have static scales per {activations.strategy}"
    if obstacle:
        raise CheckpointError(f"The runner cannot quantize activations as served: {obstacle}. Use --weights-only.")


def _read_static_scales(checkpoint: Checkpoint, quantized: list[Weight], store: WeightStore) -> dict[str, Tensor]:
    if missing := [weight.module for weight in quantized if weight.module not in checkpoint.input_scales]:
        raise CheckpointError(
            f"The config calls for static activation scales, but there is none for {some_of(missing)}. "
            "Export the model again, or use --weights-only."
        )
    # Engines take the largest where a stack of experts has one each.
    return {module: store.read(scale.tensor).float().max() for module, scale in checkpoint.input_scales.items()}
