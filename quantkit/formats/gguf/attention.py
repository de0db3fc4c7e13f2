"""The attention settings that no architecture's keys cover: a window that llama.cpp ignores, and `is_causal`."""

from collections.abc import Collection

from quantkit.architectures.gguf.architecture import Architecture
from quantkit.architectures.settings import Description
from quantkit.core.losses import LONG_CONTEXT
from quantkit.io.containers.gguf import Value

CAUSAL = "attention.causal"


def fit_attention(architecture: Architecture, out: Description, allow: Collection[str]) -> None:
    """Edit the description so that llama.cpp, under its default settings, attends as transformers does."""
    if architecture.config.get("is_causal") is False:
        one_sided = (out.keys.get(key) for key in ("attention.sliding_window", "ssm.conv_kernel"))
        plain = not any(value and value.data for value in one_sided)
        architecture.config.require(plain, "is_causal", "cannot turn causal attention off in every layer")
        out.keys[CAUSAL] = Value("bool", False)
    if 0 < (window := architecture.ignored_window()) < (context := out.keys["context_length"].data):
        warning = f"llama.cpp ignores this model's sliding window: results differ beyond {window:,} tokens."
        if LONG_CONTEXT not in allow:
            out.keys["context_length"] = Value("u32", window)
            warning += f" So the file's context ends there. To keep all {context:,}, pass --allow {LONG_CONTEXT}."
        out.warnings.append(warning)
