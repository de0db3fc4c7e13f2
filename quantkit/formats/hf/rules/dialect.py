"""A `Dialect` describes how engines read one kind of quantization config: fp8, compressed-tensors or ModelOpt."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property, partial

from quantkit.architectures.fusion import is_later_expert
from quantkit.architectures.registry import quirks_of
from quantkit.core.checkpoint import Checkpoint, Json, Weight
from quantkit.core.engines import Scope, engine_names
from quantkit.core.errors import CheckpointError, Finding, Severity
from quantkit.encodings.scaled import FP8
from quantkit.formats.hf.blocks import BLOCK_SIZES, has_plugin_encoding, stored_layouts, unsupported_reason
from quantkit.formats.hf.selection import select

Matcher = Callable[[str], str | None]
"""Takes a module name, and returns the list entry that matches it, or None."""


class Dialect(ABC):
    list_key: str
    """The name of the skip list in messages."""
    declares_weights = True
    """False if the config quantizes only the KV cache."""
    renames_entries = True
    """Whether transformers renames the skip list's entries along with the modules."""
    probes_first_expert = False
    """Whether engines look up only a layer's expert 0. If not, an entry for any expert skips the whole layer."""
    refines_expert_blocks = False
    """Whether engines can subdivide experts' blocks when a tensor-parallel shard does not hold whole blocks."""
    strict_fusion: tuple[str, ...] = ()
    """The engines that need whole blocks in the last shard of a fused module too."""
    exact_scale_shapes = False
    """Whether transformers needs scales of shape [N, 1] and [1]. Other engines also accept [N] and []."""
    splits_experts = False
    """Whether transformers builds a separate module for each of this model's experts."""

    def __init__(self, config: Json, checkpoint: Checkpoint, nearest_format: str) -> None:
        """`nearest_format` is the `--to` value that is closest to how the weights are stored."""
        self.config = config
        self.checkpoint = checkpoint
        self.nearest_format = nearest_format

    @cached_property
    def repair(self) -> str:
        """The remedy for a fault in the config or in tensor names, which a conversion fixes."""
        costs = {True: " and keeps the weights' bytes", False: ", but re-encodes some weights", None: ""}
        cost = costs[_conversion_keeps_bytes(self.checkpoint)]
        return f"`quantkit convert SRC DST --to {self.nearest_format}` fixes it{cost}."

    def rejected(self, engines: Iterable[str], key: str, requirement: str) -> list[Finding]:
        """Report that these engines reject the value of a config key."""
        return engine_findings(engines, "config-rejected", key, f"{key} {requirement}.", self.repair)

    @abstractmethod
    def skips(self, engine: str) -> Matcher:
        """Return a matcher that applies the skip list as this engine does."""

    def entries(self, engine: str) -> Iterable[str]:
        return ()

    def targets(self, engine: str, module: str, linear: bool) -> bool:
        """Return whether the engine quantizes a module that is not skipped.

        `linear` says whether the engine builds the module as a linear layer. For a head, only some engines do.
        """
        return linear

    @abstractmethod
    def scale_names(self, engine: str) -> tuple[str, ...]:
        """Return the names that the engine accepts for a weight's scale, with the preferred name first."""

    def check_config(self, scope: Scope) -> Iterable[Finding]:
        return ()

    def obstacles(self, engine: str, weight: Weight) -> Iterable[Finding]:
        """Report why the engine cannot load this quantized weight. Only a layer's first expert is checked."""
        return ()


def engine_findings(
    engines: Iterable[str], code: str, subject: str, message: str, remedy: str, severity: Severity = "error"
) -> list[Finding]:
    """Return one repairable finding that starts like "In vLLM and SGLang, ", or none if `engines` is empty."""
    if not (named := tuple(engines)):
        return []
    return [Finding(code, subject, f"In {engine_names(named)}, {message}", remedy, severity, named, repairable=True)]


def use_instead(engine: str, to: str) -> str:
    """Return the remedy for a format that an engine cannot load: the arguments of a conversion that it does load."""
    return f"For {engine_names([engine])}, convert with `--to {to}`."


def _conversion_keeps_bytes(checkpoint: Checkpoint) -> bool | None:
    """Return whether converting to the nearest format would copy the codes of every quantized weight.

    The answer is None, for unknown, if any weight has a plugin's encoding.
    """
    if any(map(has_plugin_encoding, checkpoint.weights.values())):
        return None
    if len(layouts := stored_layouts(checkpoint)) != 1:
        return not layouts
    [(codes, block)] = layouts
    if block.columns and not (codes == FP8 and block.rows == block.columns and block.rows in BLOCK_SIZES):
        return False
    # A layer's experts are all quantized or all skipped, so checking the first is enough.
    weights = checkpoint.weights.items()
    sample = {name: each for name, each in weights if not (each.encoding.quantized and is_later_expert(name))}
    obstacle = partial(unsupported_reason, quirks_of(checkpoint.config), block)
    try:
        selection = select(replace(checkpoint, weights=sample), (), obstacle, keep_stacks_whole=True)
    except CheckpointError:
        return False
    return not any(each.encoding.quantized for each in selection.others)
