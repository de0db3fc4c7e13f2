"""The engines' shape rules for FP8 and INT8, which are the same under either config dialect."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Annotated

from pydantic import AfterValidator, Field

from quantkit.architectures.config import hidden_size
from quantkit.architectures.families import Family, family_of
from quantkit.architectures.fusion import MLA_PAIR, is_later_expert
from quantkit.architectures.parallel import splits, tensor_parallel_sizes
from quantkit.checkpoint import Checkpoint, Weight
from quantkit.encodings.scaled import FP8, Scaled
from quantkit.errors import CheckpointError
from quantkit.format import Options
from quantkit.formats.hf.quantized import Scheme
from quantkit.formats.hf.selection import Selection, select
from quantkit.kernels import TENSOR, Block
from quantkit.names import some_of

_BLOCK_SIZES = (128, 64, 32)
_ALIGNMENT = 16  # of both sides, for the engines' channel and tensor kernels


def _known_size(size: int) -> int:
    if size not in _BLOCK_SIZES:
        raise ValueError("should be 128, 64 or 32")
    return size


class BlockOptions(Options):
    block: Annotated[int, AfterValidator(_known_size)] | None = Field(
        default=None,
        description="Side of a block: 128, 64 or 32. By default the source's, or else the largest that "
        "divides the hidden size.",
    )


def _hidden_size(checkpoint: Checkpoint) -> int:
    return hidden_size(checkpoint.config) or _BLOCK_SIZES[0]


def choose_block(checkpoint: Checkpoint, options: Options) -> Block:
    assert isinstance(options, BlockOptions)
    if options.block:
        return Block(options.block, options.block)
    # The source's own blocks carry its codes over, or at least round them against their own maxima.
    stored = Counter(each.encoding.block for each in checkpoint.weights.values() if isinstance(each.encoding, Scaled))
    squares = [Block(size, size) for size in _BLOCK_SIZES]
    if (inherited := max(squares, key=stored.__getitem__)) in stored:
        return inherited
    hidden = _hidden_size(checkpoint)
    return next((Block(size, size) for size in _BLOCK_SIZES if hidden % size == 0), squares[0])


def stored_layouts(checkpoint: Checkpoint) -> set[tuple[str, Block]]:
    """The dtypes of its codes, each with the layout of their scales."""
    encodings = {weight.encoding for weight in checkpoint.weights.values()}
    return {(each.codes, each.block) for each in encodings if isinstance(each, Scaled)}


def keeps_bytes(checkpoint: Checkpoint) -> bool | None:
    """Whether the format that is nearest to a checkpoint's own would copy the codes of all its quantized weights.

    None if it has encodings of a plugin.
    """
    if any(each.encoding.quantized and not isinstance(each.encoding, Scaled) for each in checkpoint.weights.values()):
        return None
    if len(layouts := stored_layouts(checkpoint)) != 1:
        return not layouts
    [(codes, block)] = layouts
    if block.columns and not (codes == FP8 and block.rows == block.columns and block.rows in _BLOCK_SIZES):
        return False
    # A layer's quantized experts share one fate, so the first stands for them all.
    weights = checkpoint.weights.items()
    few = {name: each for name, each in weights if not (each.encoding.quantized and is_later_expert(name))}
    try:
        selection = select(
            replace(checkpoint, weights=few), (), partial(_unloadable, family_of(checkpoint.config), block), True
        )
    except CheckpointError:  # none of them would stay quantized
        return False
    return not any(each.encoding.quantized for each in selection.others)


def _unloadable(family: Family, block: Block, source: Weight, fused: bool) -> str | None:
    """Why engines could not load it under these scales, whatever its shape."""
    leaf = source.module.rpartition(".")[2]
    if block.columns and family.permuted_qk and leaf in ("q_proj", "k_proj"):
        return "vLLM permutes its rows, which block scales cannot follow"
    if not block.columns and source.module.endswith("indexer.wk"):
        return "SGLang loads it only in blocks"
    if block == TENSOR and fused and leaf in MLA_PAIR:
        return "SGLang fuses the MLA pair and would apply one scale to both"
    return None


class ScaledScheme(Scheme):
    codes: str
    block: Block

    def has_same_blocks(self, source: Weight) -> bool:
        encoding = source.encoding
        return isinstance(encoding, Scaled) and (encoding.codes, encoding.block) == (self.codes, self.block)

    def obstacle(self, source: Weight, fused: bool) -> str | None:
        leaf = source.module.rpartition(".")[2]
        size = self.block.columns
        if reason := _unloadable(self.family, self.block, source, fused):
            return reason
        if self.has_same_blocks(source):
            return None  # its shape is no more of an obstacle than it was in the source
        rows, columns = source.shape
        multiple = size or _ALIGNMENT
        short_last_block = size and leaf == "kv_a_proj_with_mqa"  # as DeepSeek ships it
        if columns % multiple or (rows % multiple and not short_last_block):
            return f"{rows}x{columns} is not a multiple of {multiple}"
        return None

    def ragged(self, selection: Selection) -> list[Weight]:
        """The quantized weights with a short last block."""
        size = self.block.columns or 1
        return [weight for weight in selection.quantized if weight.shape[0] % size or weight.shape[1] % size]

    def chosen_options(self) -> dict[str, object]:
        return {"block": self.block.columns} if self.block.columns else {}

    def notes(self, selection: Selection) -> Iterable[str]:
        if size := self.block.columns:
            config = self.checkpoint.config
            sizes = tensor_parallel_sizes(splits(selection.quantized, config, (size, size)), config)
            yield f"The blocks divide at tensor-parallel size {', '.join(map(str, sizes))}."

    def warnings(self, selection: Selection) -> Iterable[str]:
        size = self.block.columns
        if size and size != _BLOCK_SIZES[0]:
            hidden = _hidden_size(self.checkpoint)
            why = f", as 128 does not divide the hidden size {hidden}" if hidden % 128 else ""
            yield f"Blocks are {size}x{size}{why}. vLLM and SGLang have slower kernels for them."
        if size and (short := [each.module for each in self.ragged(selection) if each.shape[1] % size]):
            yield f"Engines refuse input sizes that the blocks do not divide, as the source has: {some_of(short)}."
        if self.checkpoint.activations is None and any(each.encoding.quantized for each in selection.quantized):
            yield "The source quantizes only weights. Engines will quantize this output's activations too."
