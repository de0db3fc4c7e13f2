"""Modules that an engine misreads under some layouts of scales. `convert` leaves them, and `validate` reports them."""

from typing import NamedTuple

from quantkit.architectures.family import Family
from quantkit.architectures.fusion import MLA_PAIR
from quantkit.core.checkpoint import Weight
from quantkit.core.engines import SGLANG, VLLM, spell
from quantkit.kernels.operand import TENSOR, Block


class Misfit(NamedTuple):
    engine: str
    clause: str
    """What the engine does with the module."""


def misfit(family: Family, block: Block | None, weight: Weight, fused: bool) -> Misfit | None:
    """`block` is None for an encoding of a plugin."""
    leaf = weight.module.rpartition(".")[2]
    if family.permuted_qk and leaf in ("q_proj", "k_proj") and (block is None or block.columns):
        return Misfit(VLLM, "permutes its rows, which these scales cannot follow")
    if weight.module.endswith("indexer.wk") and not (block and block.columns):
        return Misfit(SGLANG, "loads it only in blocks of FP8, or unquantized")
    if block == TENSOR and fused and leaf == MLA_PAIR[0]:
        return Misfit(SGLANG, "fuses the MLA pair and would apply one scale to both")
    return None


def misfit_reason(family: Family, block: Block | None, weight: Weight, fused: bool) -> str | None:
    found = misfit(family, block, weight, fused)
    return f"{spell([found.engine])} {found.clause}" if found else None


def has_short_block(weight: Weight, block: Block) -> bool:
    """Whether a short block follows whole ones. transformers infers the size from the shapes, and so gets another."""
    sides = zip(weight.matrix_shape, block, strict=True)
    return bool(block.columns) and any(size and side > size and side % size for side, size in sides)
