"""Rotary settings that config.json gives twice."""

from collections.abc import Iterator

from quantkit.architectures.config import language_settings
from quantkit.core.checkpoint import Checkpoint
from quantkit.core.findings import Finding


def check_rope(checkpoint: Checkpoint) -> Iterator[Finding]:
    """Model cards say to add `rope_scaling` for long texts, and transformers then ignores the newer key."""
    settings = language_settings(checkpoint.config)
    scaling, parameters = settings.get("rope_scaling"), settings.get("rope_parameters")
    if not (scaling and isinstance(scaling, dict) and isinstance(parameters, dict)):
        return
    if (theta := parameters.get("rope_theta")) and not (scaling.get("rope_theta") or settings.get("rope_theta")):
        message = f"config.json has rope_scaling, which hides rope_parameters, so the rope_theta of {theta} is lost."
        remedy = "Move the keys of rope_scaling into rope_parameters."
        yield Finding("invalid-config", "rope_scaling", message, remedy, "warning")
