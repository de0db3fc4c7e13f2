"""Modules that an engine misreads under some layouts of scales. `convert` leaves them, and `validate` reports them."""

from typing import NamedTuple

from quantkit.architectures.family import Family
from quantkit.architectures.fusion import MLA_PAIR
from quantkit.core.checkpoint import Weight
from quantkit.core.engines import SGLANG, VLLM, spell
from quantkit.kernels.operand import TENSOR, Block


class Unsupported(NamedTuple):
    engine: str
    clause: str
    """What the engine does with the module."""


def find_unsupported(family: Family, block: Block | None, weight: Weight, fused: bool) -> Unsupported | None:
    """`block` is None for an encoding of a plugin."""
    leaf = weight.module.rpartition(".")[2]
    if family.permuted_qk and leaf in ("q_proj", "k_proj") and (block is None or block.columns):
        return Unsupported(VLLM, "permutes its rows, which these scales cannot follow")
    if weight.module.endswith("indexer.wk") and not (block and block.columns):
        return Unsupported(SGLANG, "loads it only in blocks of FP8, or unquantized")
    if block == TENSOR and fused and leaf == MLA_PAIR[0]:
        return Unsupported(SGLANG, "fuses the MLA pair and would apply one scale to both")
    return None


def unsupported_reason(family: Family, block: Block | None, weight: Weight, fused: bool) -> str | None:
    found = find_unsupported(family, block, weight, fused)
    return f"{spell([found.engine])} {found.clause}" if found else None


def has_short_block(weight: Weight, block: Block) -> bool:
    """Whether a short block follows whole ones. transformers infers the size from the shapes, and so gets another."""
    sides = zip(weight.matrix_shape, block, strict=True)
    return bool(block.columns) and any(size and side > size and side % size for side, size in sides)
