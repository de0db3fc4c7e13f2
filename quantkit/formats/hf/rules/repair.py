"""What it costs to mend a folder by converting it."""

from dataclasses import replace
from functools import partial

from quantkit.architectures.family import family_of
from quantkit.architectures.fusion import is_later_expert
from quantkit.core.checkpoint import Checkpoint
from quantkit.core.errors import CheckpointError
from quantkit.encodings.scaled import FP8
from quantkit.formats.hf.blocks import BLOCK_SIZES, is_of_plugin, stored_layouts
from quantkit.formats.hf.selection import select
from quantkit.formats.hf.unsupported import unsupported_reason


def keeps_bytes(checkpoint: Checkpoint) -> bool | None:
    """Whether the format that is nearest to a checkpoint's own would copy the codes of all its quantized weights.

    None if it has encodings of a plugin.
    """
    if any(map(is_of_plugin, checkpoint.weights.values())):
        return None
    if len(layouts := stored_layouts(checkpoint)) != 1:
        return not layouts
    [(codes, block)] = layouts
    if block.columns and not (codes == FP8 and block.rows == block.columns and block.rows in BLOCK_SIZES):
        return False
    # A layer's quantized experts share one fate, so the first stands for them all.
    weights = checkpoint.weights.items()
    few = {name: each for name, each in weights if not (each.encoding.quantized and is_later_expert(name))}
    obstacle = partial(unsupported_reason, family_of(checkpoint.config), block)
    try:
        selection = select(replace(checkpoint, weights=few), (), obstacle, keep_stacks_whole=True)
    except CheckpointError:  # none of them would stay quantized
        return False
    return not any(each.encoding.quantized for each in selection.others)
