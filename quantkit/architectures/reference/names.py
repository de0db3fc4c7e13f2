"""Translate between stored names and in-memory names, with transformers' own conversion mappings."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cached_property

from transformers import PreTrainedModel
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from quantkit.architectures.experts import Stack, Stacking, stack_of

OLD_BUFFERS = (
    r"\.(inv_freq|cos_cached|sin_cached|position_ids|causal_mask|_float_tensor|_extra_state)$",
    r"\.(attn|attention)\.(masked_)?bias$",
)
"""Buffers that older releases of transformers saved, and that it now computes."""
_STACKING = ([(loading.MergeModulelist, 0)], [(loading.MergeModulelist, 0), (loading.Concatenate, 1)])


def without_matches(names: Iterable[str], patterns: Collection[str]) -> list[str]:
    return [name for name in names if not any(re.search(pattern, name) for pattern in patterns)]


def stacks_experts(operations: Iterable[loading.ConversionOps]) -> bool:
    """Whether a converter's operations only stack one matrix per expert, and join the projections by rows."""
    return [(type(step), getattr(step, "dim", None)) for step in operations] in _STACKING


class NameMap:
    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.state = model.state_dict()
        transforms = get_model_conversion_mapping(model)
        self._renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
        self.converter_of = {pattern: each for each in self._converters for pattern in each.source_patterns}

    def in_memory(self, name: str) -> tuple[str, str | None]:
        """Return the parameter that a stored tensor is loaded into, and the converter's pattern if one matched it.

        If the model has no place for the tensor, the name is not in `state`.
        """
        prefix = self.model.base_model_prefix
        key, pattern = loading.rename_source_key(name, self._renamings, self._converters, prefix, self.state)
        if key not in self.state and name in self.state:
            return name, None
        # transformers also strips a second `model.`, which no other loader does, so that does not count as a match.
        if name.startswith(f"{prefix}.") and self.model.base_model is not self.model:
            renamed, _ = loading.rename_source_key(name, self._renamings, self._converters)
            if renamed == f"{prefix}.{key}" and renamed.split(".")[1] == name.split(".")[1]:
                return renamed, None
        return key, pattern

    def stack_for(self, name: str, stacking: Stacking) -> tuple[str, Stack] | None:
        """Return the parameter that would hold an expert's tensor, where transformers itself does not stack them."""
        if not (found := stack_of(name, stacking)):
            return None
        key, _ = self.in_memory(found[0])
        return (key, found[1]) if key in self.state else None

    def tied_to(self, keys: Collection[str]) -> set[str]:
        """Return every parameter in a tie that includes one of `keys`."""
        groups: dict[str, set[str]] = defaultdict(set)
        for target, source in self.model.all_tied_weights_keys.items():
            groups[source] |= {source, target}
        return {key for group in groups.values() if not group.isdisjoint(keys) for key in group}

    def saved(self, key: str) -> tuple[list[str], loading.WeightConverter | None]:
        """Return the names that `save_pretrained` writes for a parameter, and the converter that loads them, if any."""
        names, converter = [key], None
        for forward, reverse in self._reversed:
            if isinstance(forward, loading.WeightConverter):
                first, pattern = reverse.rename_source_key(key)
                if pattern:
                    names = [first.replace(reverse.target_patterns[0], each) for each in reverse.target_patterns]
                    converter = forward
                    break
        for forward, reverse in self._reversed:
            if isinstance(forward, loading.WeightRenaming):
                names = [reverse.rename_source_key(name)[0] for name in names]
        return names, converter

    @cached_property
    def _reversed(self) -> list[tuple[loading.WeightTransform, loading.WeightTransform]]:
        transforms = get_model_conversion_mapping(self.model, add_legacy=False)[::-1]
        return [(each, each.reverse_transform()) for each in transforms if not isinstance(each, loading.PrefixChange)]
