"""`int8:w8a16`: INT8 weights with unquantized activations, which engines load only in the `pack-quantized` format."""

from collections.abc import Iterable

from quantkit.core.checkpoint import Json, Weight
from quantkit.core.dtypes import FLOATS
from quantkit.encodings.packed_int8 import CODES_PER_WORD, PACKED, PACKED_SCALES, SHAPE, PackedInt8
from quantkit.encodings.scaled import INT8, Scaled
from quantkit.formats.compressed.config import PACKED_INTEGERS, Group, eight_bit_group
from quantkit.formats.compressed.scheme import CompressedScheme
from quantkit.formats.hf.reader import Folder
from quantkit.kernels.operand import CHANNEL

W8A16 = "w8a16"


def is_packed_int8(group: Group) -> bool:
    weights = group.weights
    return (
        group.format == PACKED_INTEGERS
        and weights is not None
        and (weights.type, weights.num_bits, weights.symmetric) == ("int", 8, True)
        and weights.layout in ("channel", "group")
    )


def take_packed_int8(folder: Folder, groups: Iterable[Group]) -> None:
    blocks = [each.weights.block for each in groups if is_packed_int8(each) and each.weights and each.weights.block]
    for module in folder.modules(f".{PACKED}", f".{SHAPE}") if blocks else ():
        rows, words = folder.peek(f"{module}.{PACKED}", rank=2).shape
        shape = rows, words * CODES_PER_WORD
        scales = folder.peek(f"{module}.{PACKED_SCALES}", FLOATS, 2)
        # If there are several config groups, the scales' shape shows which one this module belongs to.
        block = next((each for each in blocks if each.grid(shape) == scales.shape), blocks[0])
        shape_dtype = folder.peek(f"{module}.{SHAPE}", ["I64", "I32"]).dtype
        folder.take_weight(module, shape, PackedInt8(block, scales.dtype, shape_dtype))


class W8A16Scheme(CompressedScheme):
    container = PACKED_INTEGERS

    def encoding(self, source: Weight) -> PackedInt8:
        """New scales use the model's dtype, since loaders cast them to it. Copied scales keep their own."""
        stored = source.encoding.unpacked if isinstance(source.encoding, PackedInt8) else source.encoding
        if isinstance(stored, Scaled) and (stored.codes, stored.block) == (INT8, CHANNEL):
            return PackedInt8(CHANNEL, stored.scale_dtype if stored.scale_dtype in FLOATS else self.model_dtype)
        return PackedInt8(CHANNEL, self.model_dtype)

    def arguments(self) -> Json:
        return {"weights": eight_bit_group(INT8, CHANNEL)["weights"]}
