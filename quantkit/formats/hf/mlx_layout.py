"""Recognize a folder that MLX saved. Only the MLX plugin reads it: its norms may be shifted, under the usual names."""

import re

from quantkit.formats.hf.configs import quant_method
from quantkit.io.containers.safetensors import read_framework
from quantkit.io.source import Source

_CONVOLUTION = re.compile(r"\.((linear_attn|mixer|mamba)\.conv1d|conv\.conv)\.weight$")


def has_mlx_layout(source: Source) -> bool:
    """Whether it has MLX's quantization, or stores experts, convolutions or a language model as only MLX does."""
    config, tensors = source.config, source.shards.tensors
    quantization = config.get("quantization")
    if (
        isinstance(quantization, dict)
        and not quant_method(source)
        and any(name.endswith(".scales") for name in tensors)
    ):
        return True
    is_wrapped = all(name.startswith(("language_model.model.", "language_model.lm_head.")) for name in tensors)
    if (
        tensors
        and is_wrapped
        and "text_config" in config
        and "vision_config" not in config
        and _is_saved_by_mlx(source)
    ):
        return True
    stacks = ((name, tensor.shape) for name, tensor in tensors.items() if len(tensor.shape) == 3)
    return any(
        ".switch_mlp." in name or (_CONVOLUTION.search(name) and shape[2] == 1 < shape[1]) for name, shape in stacks
    )


def _is_saved_by_mlx(source: Source) -> bool:
    first = source.folder / source.inventory.shards[0]
    return first.suffix == ".safetensors" and read_framework(first) == "mlx"
