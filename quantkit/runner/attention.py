"""Keeps latent attention in bounded memory on a CPU."""

from typing import Any

from torch.nn import functional
from torch.overrides import TorchFunctionMode


class PaddedValues(TorchFunctionMode):
    """torch fuses attention on a CPU only if values are as wide as keys. Otherwise it holds every score."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not functional.scaled_dot_product_attention or len(args) < 3:
            return function(*args, **kwargs or {})
        queries, keys, values, *others = args
        width = values.shape[-1]
        padded = functional.pad(values, (0, max(keys.shape[-1] - width, 0)))
        return function(queries, keys, padded, *others, **kwargs or {})[..., :width]
