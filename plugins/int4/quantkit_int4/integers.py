"""Read the other integer schemes of compressed-tensors: W4A8, 2 to 7 bits, and 8 bits with zero points."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import gcd
from typing import TYPE_CHECKING

from quantkit.api import (
    FLOATS,
    Band,
    Checkpoint,
    CompressedFormat,
    Finding,
    Folder,
    Group,
    Part,
    Scope,
    Source,
    Weight,
    refuse,
)
from quantkit_int4.grouped import Grouped, Unpacked, unpack_columns
from quantkit_int4.packed import CODES, G_IDX, SCALES, SHAPE, ZEROS

if TYPE_CHECKING:
    from torch import Tensor

_BYTES = "weight"
_CONTAINERS = ("pack-quantized", "int-quantized", "naive-quantized", "float-quantized", "mixed-precision", None)


@dataclass(frozen=True)
class Integers(Grouped):
    """Signed codes, each in an int8, or else offset to be unsigned and packed into int32 with no bits between them."""

    packed: bool = True
    shape_dtype: str = "I64"

    @property
    def multiples(self) -> tuple[int, int]:
        return (1 if self.symmetric else self._per_run, self._per_run) if self.packed else (1, 1)

    @property
    def _per_run(self) -> int:
        """The fewest codes that fill whole words."""
        return 32 // gcd(32, self.bits)

    def parts(self, shape: tuple[int, int]) -> dict[str, Part]:
        (rows, columns), groups = shape, self.groups(shape[1])
        if self.packed:
            parts = {CODES: Part("I32", (rows, columns * self.bits // 32)), SHAPE: Part(self.shape_dtype, (2,), None)}
            # Zero points are packed down the rows. Each row of this part is one run of words.
            zeros = Part("I32", (rows // self._per_run, self._per_run * self.bits // 32 * groups), self._per_run)
        else:
            parts, zeros = {_BYTES: Part("I8", shape)}, Part("I8", (rows, groups))
        parts[SCALES] = Part(self.scale_dtype, (rows, groups))
        parts |= {} if self.symmetric else {ZEROS: zeros}
        return parts | ({G_IDX: Part("I32", (columns,), None)} if self.act_order else {})

    def unpack(self, band: Band) -> Unpacked:
        scales, middle = band.parts[SCALES], 1 << self.bits - 1
        codes = self._unpack(band.parts[CODES]) if self.packed else (band.parts[_BYTES].short() + middle).byte()
        if self.symmetric:
            zeros = codes.new_full(scales.shape, middle)
        elif self.packed:
            zeros = self._unpack(band.parts[ZEROS].view(-1, scales.shape[1]).T).T.contiguous()
        else:
            zeros = (band.parts[ZEROS].short() + middle).byte()
        return Unpacked(codes, zeros, scales, band.parts.get(G_IDX))

    def _unpack(self, words: Tensor) -> Tensor:
        import torch

        words = words.clone(memory_format=torch.contiguous_format).flatten().view(len(words), -1)
        if 8 % self.bits == 0:
            return unpack_columns(words, self.bits)
        bits = unpack_columns(words, 1).view(len(words), -1, self.bits)
        return (bits << torch.arange(self.bits, dtype=torch.uint8, device=words.device)).sum(2, dtype=torch.uint8)


class CompressedIntegers(CompressedFormat):
    name = "ct-int"
    summary = "compressed-tensors integers of 2 to 8 bits, such as W4A8. 4-bit weights go to w4a16 without loss."
    writable = False
    engines = ()

    def reads(self, group: Group) -> bool:
        weights = group.weights
        return (
            group.format in _CONTAINERS
            and not group.is_eight_bit
            and weights is not None
            and weights.type == "int"
            and 2 <= weights.num_bits <= 8
            and (weights.layout in ("group", "channel") or (weights.layout == "tensor" and weights.symmetric))
        )

    def variant(self, groups: list[Group]) -> str:
        weights, inputs = groups[0].weights, groups[0].input_activations
        assert weights
        return (
            f"w{weights.num_bits}a{'fp' * (inputs.type == 'float')}{inputs.num_bits}"
            if inputs
            else f"w{weights.num_bits}a16"
        )

    def take(self, folder: Folder, groups: list[Group]) -> None:
        weights = groups[0].weights  # if there are several, each is given its own modules
        assert weights
        size = weights.group_size if weights.layout == "group" else None
        for module in folder.modules(f".{SCALES}", f".{CODES}"):
            packed = f"{module}.{_BYTES}" not in folder
            if not packed and folder.peek(f"{module}.{_BYTES}").dtype != "I8":
                continue
            rows, width = folder.peek(f"{module}.{CODES if packed else _BYTES}", rank=2).shape
            shape = rows, width * 32 // weights.num_bits if packed else width
            encoding = Integers(
                size,
                folder.peek(f"{module}.{SCALES}", FLOATS).dtype,
                weights.symmetric,
                f"{module}.{G_IDX}" in folder,
                weights.num_bits,
                packed,
                folder.peek(f"{module}.{SHAPE}", ["I64", "I32"]).dtype if packed else "I64",
            )
            if shape[0] % encoding.multiples[0] or shape[1] % encoding.multiples[1]:
                raise refuse(
                    "unknown-format",
                    module,
                    f"is {rows}x{shape[1]}, so its codes do not fill whole words",
                    "Start from the unquantized model.",
                )
            parts = {}
            for key, part in encoding.parts(shape).items():
                name = f"{module}.{key}"
                if key == SCALES and weights.layout == "tensor":
                    parts[key] = folder.take(name, FLOATS, (1, 1)).broadcast(part.shape)
                elif key == ZEROS and packed:
                    stored = rows * weights.num_bits // 32, encoding.groups(shape[1])
                    parts[key] = folder.take(name, ["I32"], stored).reshaped(part.shape)
                else:
                    parts[key] = folder.take(name, [part.dtype], part.shape)
            folder.add(Weight(f"{module}.weight", shape, encoding, parts))

    def validate(self, source: Source, checkpoint: Checkpoint, scope: Scope) -> Iterable[Finding]:
        narrow = any(
            isinstance(each.encoding, Grouped) and each.encoding.bits <= 4 for each in checkpoint.weights.values()
        )
        return super().validate(source, replace(checkpoint, format="w4a16" if narrow else "int8:w8a16"), scope)
