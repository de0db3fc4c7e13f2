"""What differs between the kinds of quantization config."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property, partial

from quantkit.architectures.family import family_of
from quantkit.architectures.fusion import is_later_expert
from quantkit.core.checkpoint import Checkpoint, Json, Weight
from quantkit.core.engines import Scope, spell
from quantkit.core.errors import CheckpointError, Finding
from quantkit.encodings.scaled import FP8
from quantkit.formats.hf.blocks import BLOCK_SIZES, is_of_plugin, stored_layouts, unsupported_reason
from quantkit.formats.hf.selection import select

Matcher = Callable[[str], str | None]
"""The entry of a list that matches a module's name, if one does."""


class Dialect(ABC):
    list_key: str
    """What messages call the skip list."""
    declares_weights = True
    """False if the config is only about the KV cache."""
    renames_entries = True
    """Whether transformers renames the entries as it renames the modules."""
    probes_first_expert = False
    """Engines ask only about a layer's expert 0. Otherwise naming any expert skips the layer."""
    refines_expert_blocks = False
    """Engines can cut the blocks of experts finer where a rank's share does not divide."""
    strict_fusion: tuple[str, ...] = ()
    """The engines that need whole blocks in the last shard of a fused module too."""
    exact_scale_shapes = False
    """transformers wants [N, 1] and [1], where the others take [N] and [] too."""
    splits_experts = False
    """Whether transformers builds this model's experts one by one."""

    def __init__(self, config: Json, checkpoint: Checkpoint, own_format: str) -> None:
        """`own_format` is the `--to` that is nearest to how the weights are stored."""
        self.config = config
        self.checkpoint = checkpoint
        self.own_format = own_format

    @cached_property
    def repair(self) -> str:
        """The remedy for a fault that lies in the config or in names."""
        costs = {True: " and keeps the weights' bytes", False: ", but stores some weights anew", None: ""}
        cost = costs[keeps_bytes(self.checkpoint)]
        return f"`quantkit convert SRC DST --to {self.own_format}` mends it{cost}."

    @abstractmethod
    def skips(self, engine: str) -> Matcher:
        """How the engine reads the skip list."""

    def entries(self, engine: str) -> Iterable[str]:
        return ()

    def targets(self, engine: str, module: str, linear: bool) -> bool:
        """Whether the engine would quantize a module that is not skipped. Only some builds take a head for `linear`."""
        return linear

    @abstractmethod
    def scale_names(self, engine: str) -> tuple[str, ...]:
        """What the engine lets the scale of a module's weight be called."""

    def check_config(self, scope: Scope) -> Iterable[Finding]:
        return ()

    def obstacles(self, engine: str, weight: Weight) -> Iterable[Finding]:
        """Why the engine cannot load this quantized weight. It is asked about one weight of each kind."""
        return ()


def concerning(engines: Iterable[str], code: str, subject: str, message: str, remedy: str) -> list[Finding]:
    """A finding that starts "In vLLM and SGLang, ", or none if there are no such engines."""
    if not (named := tuple(engines)):
        return []
    return [Finding(code, subject, f"In {spell(named)}, {message}", remedy, engines=named, repairable=True)]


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
