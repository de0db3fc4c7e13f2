"""Find the config group of each module, where a compressed-tensors config has several."""

from collections.abc import Sequence
from math import prod

from quantkit.formats.compressed.config import Group
from quantkit.formats.hf.reader import Folder
from quantkit.formats.hf.rules import matching


def assign_groups(folder: Folder, groups: Sequence[Group]) -> dict[str, Group]:
    """Give each quantized module the group that targets it: by name, or else by regex, or else by class.

    Targets hold transformers' names in memory, which can differ from those on disk. So a group that fits the module's
    tensors comes before one that does not.
    """
    matchers = [(group, matching.prefixed_regex(group.targets)) for group in groups]
    assigned = {}
    for module in folder.modules(".weight_scale"):
        ranks = [
            (_fits(group, folder, module), module in group.targets, bool(matches(module)), "Linear" in group.targets)
            for group, matches in matchers
        ]
        assigned[module] = groups[ranks.index(max(ranks))]
    return assigned


def _fits(group: Group, folder: Folder, module: str) -> bool:
    weights, scales = group.weights, folder.peek(f"{module}.weight_scale")
    assert weights
    is_packed = f"{module}.weight_packed" in folder
    if (name := f"{module}.weight{'_packed' * is_packed}") not in folder:
        return False
    codes = folder.peek(name)
    if len(codes.shape) != 2 or (codes.dtype in ("I8", "I32")) != (weights.type == "int"):
        return False
    has_global_scale = f"{module}.weight_global_scale" in folder
    if (group.is_eight_bit and is_packed) or has_global_scale != (weights.layout == "tensor_group"):
        return False
    if weights.type == "float" and (weights.num_bits < 8) != is_packed:
        return False
    word_bits = 32 if codes.dtype == "I32" else 8
    columns = codes.shape[1] * word_bits // max(weights.num_bits, 1) if is_packed else codes.shape[1]
    return weights.block is None or prod(weights.block.grid((codes.shape[0], columns))) == prod(scales.shape)
