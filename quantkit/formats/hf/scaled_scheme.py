"""Writing FP8 and INT8 weights: what is the same under either config dialect."""

from collections.abc import Iterable

from quantkit.architectures.fusion import MLA_PAIR
from quantkit.architectures.parallel import splits, tensor_parallel_sizes
from quantkit.core.checkpoint import Weight
from quantkit.core.names import some_of
from quantkit.encodings.scaled import Scaled
from quantkit.formats.hf.blocks import BLOCK_SIZES
from quantkit.formats.hf.scheme import Scheme
from quantkit.formats.hf.selection import Selection
from quantkit.formats.hf.unsupported import unsupported_reason
from quantkit.kernels.operand import Block

_ALIGNMENT = 16  # of both sides, for the engines' channel and tensor kernels


class ScaledScheme(Scheme):
    codes: str
    block: Block

    def has_same_blocks(self, source: Weight) -> bool:
        encoding = source.encoding
        return isinstance(encoding, Scaled) and (encoding.codes, encoding.block) == (self.codes, self.block)

    def obstacle(self, source: Weight, fused: bool) -> str | None:
        leaf = source.module.rpartition(".")[2]
        size = self.block.columns
        if reason := unsupported_reason(self.family, self.block, source, fused):
            return reason
        if self.has_same_blocks(source):
            return None  # its shape is no more of an obstacle than it was in the source
        rows, columns = source.shape
        multiple = size or _ALIGNMENT
        short_last_block = size and leaf == MLA_PAIR[1]  # as DeepSeek ships it
        if columns % multiple or (rows % multiple and not short_last_block):
            return f"{rows}x{columns} is not a multiple of {multiple}"
        return None

    def chosen_options(self) -> dict[str, object]:
        return {"block": self.block.columns} if self.block.columns else {}

    def notes(self, selection: Selection) -> Iterable[str]:
        if size := self.block.columns:
            config = self.checkpoint.config
            sizes = tensor_parallel_sizes(splits(selection.quantized, config, (size, size)), config)
            yield f"The blocks divide at tensor-parallel size {', '.join(map(str, sizes))}."

    def warnings(self, selection: Selection) -> Iterable[str]:
        size = self.block.columns
        if size and size != BLOCK_SIZES[0]:
            hidden = self.hidden_size or BLOCK_SIZES[0]
            why = f", as 128 does not divide the hidden size {hidden}" if hidden % 128 else ""
            yield f"Blocks are {size}x{size}{why}. vLLM and SGLang have slower kernels for them."
        if size and (short := [each.module for each in selection.quantized if each.shape[1] % size]):
            yield f"Engines refuse input sizes that the blocks do not divide, as the source has: {some_of(short)}."
        if self.checkpoint.activations is None and any(each.encoding.quantized for each in selection.quantized):
            yield "The source quantizes only weights. Engines will quantize this output's activations too."
