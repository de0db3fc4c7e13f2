"""Find settings in config.json that contradict each other, although transformers builds a model from them."""

from collections.abc import Iterator

from quantkit.architectures.config import EXPERT_COUNTS, hidden_rope_parameters, integer, language_settings
from quantkit.architectures.side_files import has_own_code
from quantkit.core.checkpoint import Checkpoint, Json
from quantkit.core.errors import Finding


def check_config(checkpoint: Checkpoint) -> Iterator[Finding]:
    for key, value in hidden_rope_parameters(checkpoint.config).items():
        message = f"config.json has rope_scaling, which hides rope_parameters, so the {key} of {value} is lost."
        yield Finding("invalid-config", "rope_scaling", message, "Move the keys of rope_scaling into rope_parameters.")
    if not has_own_code(checkpoint):  # which may give the keys other meanings
        for key, fault in _contradictions(language_settings(checkpoint.config)):
            yield Finding("invalid-config", key, f"In config.json, {key} {fault}.", "Correct the config.")


def _contradictions(settings: Json) -> Iterator[tuple[str, str]]:
    experts = integer(settings, *EXPERT_COUNTS)
    if experts and (chosen := integer(settings, "num_experts_per_tok") or 0) > experts:
        yield "num_experts_per_tok", f"is {chosen}, but there are only {experts} experts"
    layers, listed = integer(settings, "num_hidden_layers") or 0, settings.get("no_rope_layers")
    if isinstance(listed, list) and 0 < len(listed) < layers:
        yield "no_rope_layers", f"has {len(listed)} entries for {layers} layers"
    kinds = settings.get("layer_types")
    if isinstance(kinds, list) and "sliding_attention" in kinds and settings.get("sliding_window", True) is None:
        yield "sliding_window", "is null, but layer_types has layers with sliding attention"
