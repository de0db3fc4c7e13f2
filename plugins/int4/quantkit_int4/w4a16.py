"""`w4a16`: grouped 4-bit integer weights in the compressed-tensors format. Activations are not quantized."""

from collections.abc import Iterable
from dataclasses import replace
from math import gcd
from typing import Annotated

from pydantic import AfterValidator, Field

from quantkit.api import (
    FLOATS,
    CacheOptions,
    Checkpoint,
    CompressedFormat,
    CompressedScheme,
    Folder,
    Group,
    Json,
    Loading,
    Request,
    Scheme,
    Selection,
    Weight,
    refuse,
)
from quantkit_int4.grouped import Grouped
from quantkit_int4.packed import CODES, G_IDX, SCALES, SHAPE, ZEROS, Packed

_CONTAINER = "pack-quantized"
_GROUP_SIZES = (128, 64, 32)  # the sizes that the engines' kernels support


def _check_group_size(size: int) -> int:
    if size not in _GROUP_SIZES:
        raise ValueError("should be 128, 64 or 32")
    return size


class W4A16Options(CacheOptions):
    group: Annotated[int, AfterValidator(_check_group_size)] | None = Field(
        default=None,
        description="Columns that share a scale: 128, 64 or 32. By default the largest that keeps the source's own "
        "groups, or else that divides the hidden size and most of the weights.",
    )
    zero_points: bool | None = Field(
        default=None, description="true gives each group a zero point. By default only if the source has them."
    )


class W4A16Scheme(CompressedScheme):
    container = _CONTAINER

    def __init__(self, checkpoint: Checkpoint, request: Request) -> None:
        super().__init__(checkpoint, request)
        options, weights = request.options_as(W4A16Options), checkpoint.weights.values()
        stored = {
            (w.encoding, w.shape[-1]) for w in weights if isinstance(w.encoding, Grouped) and w.encoding.bits == 4
        }
        common = gcd(*(size for each, columns in stored for size in (each.group or 0, columns)))
        fitting = (size for whole in (common, self.hidden_size) for size in _GROUP_SIZES if whole and whole % size == 0)
        self.group = options.group or next(fitting, _GROUP_SIZES[0])
        inherited = any(not each.symmetric for each, _ in stored)
        self.zero_points = inherited if options.zero_points is None else options.zero_points

    def encoding(self, source: Weight) -> Packed:
        """New scales use the model's dtype, since loaders cast them to it. Repacked scales keep their own dtype."""
        fresh = Packed(self.group, self.model_dtype, not self.zero_points)
        if isinstance(stored := source.encoding, Grouped):
            kept = replace(fresh, scale_dtype=stored.scale_dtype)
            return kept if kept.holds(stored) else fresh
        return fresh

    def arguments(self) -> Json:
        weights = {"num_bits": 4, "type": "int", "symmetric": not self.zero_points, "strategy": "group"}
        return {"weights": weights | {"group_size": self.group, "dynamic": False}}

    def chosen_options(self) -> dict[str, object]:
        return {"group": self.group, "zero_points": self.zero_points}

    def smaller_sizes(self) -> Iterable[tuple[str, int]]:
        return [("group", size) for size in _GROUP_SIZES if size < self.group]

    def notes(self, selection: Selection) -> Iterable[str]:
        yield f"Groups have {self.group} columns, {'with' if self.zero_points else 'and no'} zero points."

    def warnings(self, selection: Selection) -> Iterable[str]:
        yield from super().warnings(selection)
        if any(isinstance(each.encoding, Grouped) and each.encoding.act_order for each in selection.quantized):
            yield "The source's groups are in activation order, which compressed-tensors cannot hold."
        dtypes = sorted({self.encoding(each).scale_dtype for each in selection.quantized})
        if self.model_dtype != "F32" and (other := next((each for each in dtypes if each != self.model_dtype), None)):
            yield (
                f"The source's {other} scales are carried over, but the config's dtype is {self.model_dtype}. Engines "
                "round the scales to the dtype that they serve in."
            )


class W4A16(CompressedFormat):
    name = "w4a16"
    summary = "compressed-tensors W4A16: 4-bit integers with a scale per group. Takes AWQ and GPTQ without loss."
    options = W4A16Options

    def scheme(self, checkpoint: Checkpoint, request: Request) -> Scheme:
        return W4A16Scheme(checkpoint, request)

    def reads(self, group: Group) -> bool:
        weights = group.weights
        return (
            group.format in (_CONTAINER, "mixed-precision", None)
            and weights is not None
            and group.input_activations is None
            and (weights.type, weights.num_bits) == ("int", 4)
            and weights.layout in ("group", "channel")
        )

    def take(self, folder: Folder, groups: list[Group]) -> None:
        declared = [group.weights for group in groups if group.weights]
        schemes = [(each.group_size if each.layout == "group" else None, each.symmetric) for each in declared]
        for module in folder.modules(f".{CODES}", f".{SHAPE}"):
            rows, words = folder.peek(f"{module}.{CODES}", rank=2).shape
            scales = folder.peek(f"{module}.{SCALES}", FLOATS, 2)
            shape = folder.peek(f"{module}.{SHAPE}", ["I64", "I32"])
            has_g_idx, has_zeros = (f"{module}.{key}" in folder for key in (G_IDX, ZEROS))
            choices = [Packed(size, scales.dtype, symmetric, has_g_idx, 4, shape.dtype) for size, symmetric in schemes]
            # If there are several config groups, the tensors' shapes show which one this module belongs to.
            encoding = max(choices, key=lambda e: (e.groups(8 * words) == scales.shape[1], e.symmetric != has_zeros))
            # Early compressed-tensors versions stored zero points for symmetric weights too, but unpacked.
            if encoding.symmetric and has_zeros and folder.peek(f"{module}.{ZEROS}").dtype == "I32":
                problem = "has zero points, but the config says that it is symmetric"
                raise refuse("invalid-config", module, problem, "Set symmetric to false in the quantization config.")
            folder.take_weight(module, (rows, 8 * words), encoding)

    def unloadable(self, case: Loading) -> str | None:
        encoding = case.weight.encoding
        assert isinstance(encoding, Packed)
        if case.among_experts and case.engine == "transformers" and not encoding.symmetric:
            return "experts with zero points do not load"
        return "groups in activation order do not load" if encoding.act_order and case.engine != "sglang" else None

    def alternative(self, case: Loading) -> str:
        return "w4a16 -o zero_points=false"
