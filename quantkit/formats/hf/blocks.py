"""Scale layouts: choosing the output's block size, and the modules that an engine misreads under each layout."""

from collections import Counter
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, Field

from quantkit.architectures.config import hidden_size
from quantkit.architectures.fusion import MLA_PAIR
from quantkit.architectures.record import Quirks
from quantkit.core.checkpoint import Checkpoint, Weight
from quantkit.core.engines import SGLANG, VLLM, engine_names
from quantkit.encodings.scaled import Scaled
from quantkit.formats.base import Options
from quantkit.kernels.operand import CHANNEL, TENSOR, Block

BLOCK_SIZES = (128, 64, 32)


def _check_block_size(size: int) -> int:
    if size not in BLOCK_SIZES:
        raise ValueError("should be 128, 64 or 32")
    return size


class BlockOptions(Options):
    block: Annotated[int, AfterValidator(_check_block_size)] | None = Field(
        default=None,
        description="Side of a block: 128, 64 or 32. By default the source's, or else the largest that "
        "divides the hidden size and most of the weights.",
    )


def choose_block(checkpoint: Checkpoint, options: BlockOptions) -> Block:
    if options.block:
        return Block(options.block, options.block)
    # With the source's block size, codes are copied, or at least requantized against the same absmax.
    stored = Counter(each.encoding.block for each in checkpoint.weights.values() if isinstance(each.encoding, Scaled))
    squares = [Block(size, size) for size in BLOCK_SIZES]
    if (inherited := max(squares, key=stored.__getitem__)) in stored:
        return inherited
    hidden = hidden_size(checkpoint.config) or BLOCK_SIZES[0]
    return next((Block(size, size) for size in BLOCK_SIZES if hidden % size == 0), squares[0])


def stored_layouts(checkpoint: Checkpoint) -> set[tuple[str, Block]]:
    """Return the (code dtype, scale block) pairs of the checkpoint's FP8 and INT8 weights."""
    encodings = {weight.encoding for weight in checkpoint.weights.values()}
    return {(each.codes, each.block) for each in encodings if isinstance(each, Scaled)}


def has_plugin_encoding(weight: Weight) -> bool:
    """Return whether the weight is quantized as anything but the built-in FP8 or INT8 with float scales."""
    return weight.encoding.quantized and not isinstance(weight.encoding, Scaled)


class Unsupported(NamedTuple):
    engine: str
    clause: str
    """What the engine does wrong, as a predicate: "permutes its rows"."""


def find_unsupported(quirks: Quirks, block: Block | None, weight: Weight, fused: bool) -> Unsupported | None:
    """Find an engine that misreads this module, for `convert` to skip it and `validate` to report it.

    `block` is None for a plugin's encoding. `fused` says whether engines fuse the module with others.
    """
    leaf = weight.module.rpartition(".")[2]
    if quirks.permuted_qk and leaf in ("q_proj", "k_proj") and (block is None or block.columns):
        return Unsupported(VLLM, "permutes its rows, which these scales cannot follow")
    if quirks.permuted_qk and leaf in ("q_proj", "k_proj") and block == CHANNEL:
        return Unsupported(SGLANG, "permutes its rows, but not their scales")
    if quirks.plain_kv_b and leaf == "kv_b_proj":
        return Unsupported(SGLANG, "reads it only unquantized in this model")
    if weight.module.endswith("indexer.wk") and not (block and block.columns):
        return Unsupported(SGLANG, "loads it only in blocks of FP8, or unquantized")
    if block == TENSOR and fused and leaf == MLA_PAIR[0]:
        return Unsupported(SGLANG, "fuses the MLA pair and would apply one scale to both")
    return None


def unsupported_reason(quirks: Quirks, block: Block | None, weight: Weight, fused: bool) -> str | None:
    found = find_unsupported(quirks, block, weight, fused)
    return f"{engine_names([found.engine])} {found.clause}" if found else None


def has_short_block(weight: Weight, block: Block) -> bool:
    """Return whether a partial block follows whole ones, so that transformers infers the wrong block size."""
    sides = zip(weight.matrix_shape, block, strict=True)
    return bool(block.columns) and any(size and side > size and side % size for side, size in sides)
