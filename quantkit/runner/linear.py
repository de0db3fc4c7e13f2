"""Matmuls and embedding lookups on weights in their stored encodings, with activations quantized as in an engine."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from quantkit.core.checkpoint import Activations, Checkpoint, Weight
from quantkit.core.dtypes import torch_dtype
from quantkit.core.encoding import Band, Encoding
from quantkit.core.errors import CheckpointError
from quantkit.core.names import some_of
from quantkit.encodings.dense import VALUES, as_values, is_dense
from quantkit.encodings.scaled import CODE_LABELS
from quantkit.kernels import matmul
from quantkit.kernels.operand import Operand
from quantkit.kernels.scaled import reference
from quantkit.runner.store import WeightStore, cut_rows
from quantkit.runner.views import Matrix

DECODED = "decoded"
_CACHE_ELEMENTS = 1 << 18  # as float32, about the size of one CPU core's cache

MatmulHook = Callable[[Tensor, Matrix, Callable[[Tensor], Tensor]], Tensor]
"""Wraps each matmul. It takes the inputs, the matrix and a function that does the matmul, and returns the result."""
LookupHook = Callable[[Tensor, Matrix, Tensor], Tensor]
"""Follows each embedding lookup. It takes the ids, the matrix and the rows that were found, and returns the rows."""


class _CachedInputs(NamedTuple):
    """The most recently quantized inputs, cached because q, k and v share their inputs, as do gate and up."""

    values: Callable[[], Tensor | None]
    key: Hashable
    quantized: Operand


class WeightOps:
    def __init__(self, checkpoint: Checkpoint, store: WeightStore, weights_only: bool) -> None:
        self.store = store
        quantized = [weight for weight in checkpoint.weights.values() if weight.encoding.quantized]
        self._checkpoint, self._weights_only = checkpoint, weights_only
        self.activations = list(dict.fromkeys(filter(None, map(self.scheme_of, quantized))))
        """The different ways in which the inputs of quantized weights are rounded."""
        self._weights_by_kernel: dict[str, set[str]] = defaultdict(set)
        """For each matmul kernel, the names of the quantized weights that it has multiplied."""
        self.unquantized_inputs: set[str] = set()
        """Quantized weights that the model used outside a matmul, so that their inputs were not quantized."""
        self.window_tokens: int | None = None
        """Tokens per window. A dynamic per-tensor scale covers one window, so results do not depend on batch size."""
        self.matmul_hook: MatmulHook | None = None
        self.lookup_hook: LookupHook | None = None
        self.fusing = False
        """Whether grouped and fused kernels replace the code of the model's experts and norms."""
        self._cached: _CachedInputs | None = None
        for scheme in self.activations:
            _check_activations(scheme)
        static = [weight for weight in quantized if (each := self.scheme_of(weight)) and not each.dynamic]
        self.static_scales = _read_static_scales(checkpoint, static, store) if static else {}

    def scheme_of(self, weight: Weight) -> Activations | None:
        return None if self._weights_only else self._checkpoint.activations_of(weight)

    def describe_activations(self) -> str | None:
        return " and ".join(map(_describe, self.activations)) or None

    def count_matmul_kernels(self) -> dict[str, int]:
        return {kernel: len(names) for kernel, names in sorted(self._weights_by_kernel.items())}

    def record_kernel(self, kernel: str, names: Iterable[str]) -> None:
        self._weights_by_kernel[kernel].update(names)

    def linear(self, values: Tensor, weight: Weight, dtype: torch.dtype, scale: Tensor | None = None) -> Tensor:
        """Return values[..., columns] × weightᵀ as `dtype`, with the inputs quantized as in `quantize_inputs`."""
        rows, columns = weight.matrix_shape
        out = None
        for start, piece in self._matmul_pieces(values, weight, dtype, scale) if values.numel() else ():
            if piece.shape[1] == rows:
                return piece.view(*values.shape[:-1], rows)
            out = piece.new_empty(len(piece), rows) if out is None else out
            out[:, start : start + piece.shape[1]] = piece
        out = values.new_empty(values.numel() // columns, rows, dtype=dtype) if out is None else out
        return out.view(*values.shape[:-1], rows)

    def lookup(self, ids: Tensor, weight: Weight, dtype: torch.dtype) -> Tensor:
        """Return weight[ids] as `dtype`."""
        flat = ids.reshape(-1)
        out = flat.new_empty(len(flat), weight.shape[1], dtype=dtype)
        for start, band in self.store.bands(weight):
            if band.shape == weight.shape:
                out = _decode_rows(band, flat, dtype)
            elif (inside := (flat >= start) & (flat < start + band.shape[0])).any():
                out[inside] = _decode_rows(band, flat[inside] - start, dtype)
        return out.view(*ids.shape, -1)

    def values(self, weight: Weight, dtype: torch.dtype) -> Tensor:
        """Decode the whole weight, for an operation that is neither a matmul nor a lookup."""
        if weight.encoding.quantized:
            self._weights_by_kernel[DECODED].add(weight.name)
            if self.scheme_of(weight):
                self.unquantized_inputs.add(weight.name)
        return self.store.values(weight, dtype)

    def _matmul_pieces(
        self, values: Tensor, weight: Weight, dtype: torch.dtype, scale: Tensor | None
    ) -> Iterator[tuple[int, Tensor]]:
        """Yield the matmul's output in groups of columns, each with the index of its first column."""
        quantized = weight.encoding.quantized
        inputs = self.quantize_inputs(values, weight, scale) if self.scheme_of(weight) else None
        if inputs and inputs.scales is None:  # a plugin's rounding returns floats, not codes
            values, inputs = inputs.values, None
        floats = None if inputs else values.reshape(-1, values.shape[-1])
        for start, band in self.store.bands(weight):
            if inputs and (result := band.encoding.matmul(inputs, band, dtype)):
                self._weights_by_kernel[result.kernel].add(weight.name)
                yield start, result.values
                continue
            if quantized:
                self._weights_by_kernel[DECODED].add(weight.name)
            if floats is None:
                assert inputs
                floats = reference.decode(inputs).to(values.dtype)
            for top, bottom in self._decode_ranges(band, floats):
                yield start + top, _dense_matmul(floats, as_values(band.rows(top, bottom), floats.dtype), dtype)

    def _decode_ranges(self, band: Band, floats: Tensor) -> Iterator[tuple[int, int]]:
        """Return the row ranges to decode at once. With few tokens, a CPU is faster on ranges that fit in its cache."""
        if is_dense(band) and band.parts[VALUES].dtype == floats.dtype:
            return iter([(0, band.shape[0])])
        elements = self.store.band_elements
        return cut_rows(band, elements if floats.is_cuda else min(elements, max(_CACHE_ELEMENTS, 4 * floats.numel())))

    def quantize_inputs(self, values: Tensor, weight: Weight, scale: Tensor | None = None) -> Operand:
        """Quantize the weight's inputs as an engine would. `scale` replaces a per-tensor scale, and may be per row."""
        scheme = self.scheme_of(weight)
        assert scheme
        if scale is None and not scheme.dynamic:
            scale = self.static_scales.get(weight.module)
        key = values._version, id(scale), scheme
        if self._cached and self._cached.values() is values and self._cached.key == key:
            return self._cached.quantized
        flat = values.reshape(-1, values.shape[-1]).contiguous()
        if scheme.rounding:
            quantized = Operand(scheme.rounding.round(flat.float(), scale).to(flat.dtype).where(flat.isfinite(), flat))
        else:
            codes = torch_dtype(scheme.dtype)
            if scheme.strategy == "tensor" and scale is None:
                scale = matmul.window_scales(flat, max(len(flat) // (self.window_tokens or len(flat)), 1), codes)
            group_size = scheme.group_size if scheme.strategy == "group" else None
            quantized = matmul.quantize_inputs(flat, codes, group_size, scheme.power_of_two, scale)
        self._cached = _CachedInputs(weakref.ref(values), key, quantized)
        return quantized


def _dense_matmul(inputs: Tensor, matrix: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype != inputs.dtype and inputs.is_cuda:
        return torch.mm(inputs, matrix.T, out_dtype=dtype)
    return torch.mm(inputs, matrix.T).to(dtype)


def _decode_rows(band: Band, ids: Tensor, dtype: torch.dtype) -> Tensor:
    if band.encoding.row_alignment(band.shape) > 1:
        return as_values(band, dtype)[ids]
    parts = dict(band.parts)
    for key, part in band.encoding.parts(band.shape).items():
        if part.covers_rows:  # as bytes, since torch cannot index every 8-bit type
            stored = parts[key].reshape(band.shape[0], -1)
            parts[key] = stored.view(torch.uint8)[ids].view(stored.dtype).view(len(ids), *part.shape[1:])
    encoding = band.encoding
    if type(encoding).for_rows is not Encoding.for_rows:  # few encodings need the ids, and a GPU would wait for them
        encoding = encoding.for_rows(ids.tolist())
    return as_values(Band(encoding, (len(ids), band.shape[1]), parts), dtype)


def _describe(scheme: Activations) -> str:
    if scheme.rounding:
        label = scheme.rounding.label
    else:
        span = f"group of {scheme.group_size}" if scheme.strategy == "group" else scheme.strategy
        label = f"{CODE_LABELS[scheme.dtype]} per {span}{', ue8m0' if scheme.power_of_two else ''}"
    return label if scheme.dynamic else f"{label}, static"


def _check_activations(activations: Activations) -> None:
    obstacle = activations.obstacle
    if not activations.rounding and activations.strategy != "tensor":
        if activations.strategy not in ("token", "group"):
            obstacle = f"their strategy is {activations.strategy}"
        elif not activations.dynamic:
            obstacle = f"they have static scales per {activations.strategy}"
    if obstacle:
        raise CheckpointError(f"Cannot quantize activations as an engine would: {obstacle}. Use --weights-only.")


def _read_static_scales(checkpoint: Checkpoint, quantized: list[Weight], store: WeightStore) -> dict[str, Tensor]:
    if missing := [weight.module for weight in quantized if weight.module not in checkpoint.input_scales]:
        raise CheckpointError(
            f"The config calls for static activation scales, but there is none for {some_of(missing)}. "
            "Export the model again, or use --weights-only."
        )
    # Where stacked experts have one scale each, engines use the largest.
    return {module: store.read(scale.tensor).float().max() for module, scale in checkpoint.input_scales.items()}
