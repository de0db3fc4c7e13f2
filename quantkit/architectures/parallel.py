"""Tensor parallelism in vLLM and SGLang: how weights are sharded, and whether the shards suit the kernels."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from quantkit.architectures.config import integer
from quantkit.architectures.roles import leaf_names
from quantkit.core.checkpoint import Json, Weight

_SIZES = range(1, 17)


class Split(NamedTuple):
    """The axis of a weight that tensor parallelism divides among the ranks."""

    module: str
    length: int
    multiple: int
    """Each rank's shard must have a multiple of this length."""
    max_shards: int | None

    def fits(self, size: int) -> bool:
        return size == 1 or self.length % (min(size, self.max_shards or size) * self.multiple) == 0


def splits(weights: Iterable[Weight], config: Json, multiples: tuple[int, int]) -> Iterator[Split]:
    """Yield each weight's sharded axis. `multiples` gives the alignment needed for rows and for columns."""
    kv_heads = integer(config, "num_key_value_heads", "num_attention_heads")
    for weight in weights:
        module = weight.module
        leaf = module.rpartition(".")[2]
        if leaf in leaf_names("row_parallel"):
            yield Split(module, weight.shape[-1], multiples[1], None)
        elif leaf in leaf_names("column_parallel") and ".indexer." not in module:
            rows = weight.shape[-2] // (2 if leaf == "gate_up_proj" else 1)
            # Beyond one head per rank, engines replicate keys and values.
            yield Split(module, rows, multiples[0], kv_heads if leaf in ("k_proj", "v_proj") else None)


def heads_divide(config: Json, size: int) -> bool:
    heads = integer(config, "num_attention_heads", "n_head", "n_heads") or size
    kv_heads = integer(config, "num_key_value_heads") or heads
    return heads % size == 0 and (kv_heads % size == 0 or size % kv_heads == 0)


def tensor_parallel_sizes(found: Iterable[Split], config: Json) -> list[int]:
    """Return the numbers of GPUs, up to 16, that divide the heads and give aligned shards."""
    kinds = {split[1:]: split for split in found}.values()
    return [size for size in _SIZES if heads_divide(config, size) and all(split.fits(size) for split in kinds)]
