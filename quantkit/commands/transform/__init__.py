"""Step 2 of `convert`, transform: functions from a `Checkpoint` to a `Checkpoint`, applied in turn.

A transform is lazy: it edits names, configs and views, and leaves the weights on disk. It repairs only what has one
meaning, and says so in `Checkpoint.warnings` or `Checkpoint.dropped`. The preflight checks refuse the rest.
"""

from dataclasses import replace

from quantkit.commands.transform import config, names, unused
from quantkit.core.checkpoint import Checkpoint
from quantkit.formats import registry
from quantkit.io.files import File
from quantkit.io.model_source import describe_merge, open_model
from quantkit.io.source import Source

# Names are compared with transformers' model only after the config is repaired, since that model is built from it.
_STEPS = (
    names.strip_wrappers,
    unused.drop_value_head,
    config.write_counts_as_integers,
    config.fit_per_layer_lists,
    config.keep_rope_parameters,
    config.settle_tie,
    config.drop_local_paths,
    names.strip_stray_prefixes,
    names.restore_saved_names,
    unused.drop_zero_biases,
    unused.drop_unusable_kv_scales,
)


def transform(checkpoint: Checkpoint, source: Source | None = None) -> Checkpoint:
    """Repair the checkpoint, and merge the adapter of its `source` if that has one."""
    for step in _STEPS:
        checkpoint = step(checkpoint)
    if source and source.adapter:
        from quantkit.commands.transform.lora import merge_adapter

        checkpoint = config.drop_local_paths(merge_adapter(checkpoint, source))
    return checkpoint


def open_repaired(src: File, revision: str | None, token: str | None, lora: File | None = None) -> Checkpoint:
    """Open a checkpoint as `convert` sees it, so that whatever converts can also be run and compared."""
    with open_model(src, revision, token, lora, download=True) as source:
        checkpoint = transform(registry.open_checkpoint(source), source)
        return replace(checkpoint, warnings=[*describe_merge(source) * (lora is None), *checkpoint.warnings])
