"""The tensor-parallel sizes at which block-quantized weights still split on block boundaries."""

from collections.abc import Iterable

from quantkit.architectures.config import integer
from quantkit.architectures.roles import COLUMN_PARALLEL, ROW_PARALLEL
from quantkit.checkpoint import Json, Weight

_SIZES = (1, 2, 4, 8, 16)


def tensor_parallel_sizes(weights: Iterable[Weight], config: Json, block: int) -> list[int]:
    kv_heads = integer(config, "num_key_value_heads", "num_attention_heads") or max(_SIZES)
    splits = set()  # (length, the most pieces it is cut into)
    for weight in weights:
        leaf = weight.module.rpartition(".")[2]
        if leaf in ROW_PARALLEL:
            splits.add((weight.shape[1], max(_SIZES)))
        elif leaf in COLUMN_PARALLEL and ".indexer." not in weight.name:
            # Beyond one head per rank, engines replicate keys and values.
            splits.add((weight.shape[0], kv_heads if leaf in ("k_proj", "v_proj") else max(_SIZES)))
    return [
        size
        for size in _SIZES
        if size == 1 or all(length % (min(size, pieces) * block) == 0 for length, pieces in splits)
    ]
