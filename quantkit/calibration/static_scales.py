"""Static scales for activations and for the KV cache, from the absmax observed on the calibration text."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quantkit.architectures.fusion import expert_layer
from quantkit.calibration.layer_pass import Layer
from quantkit.core.dtypes import torch_dtype
from quantkit.core.errors import CheckpointError
from quantkit.core.layout import CACHED_VALUES, INPUTS, KEYS, ScaleTarget
from quantkit.core.names import some_of
from quantkit.kernels.operand import FP8_MAX, MIN_INPUT_AMAX
from quantkit.runner.model import Runner


class _RecordingCache:
    """A fake KV cache that stores nothing, and records the per-channel absmax of the keys (after RoPE) and values."""

    def __init__(self, record: Callable[[str, str, Tensor], None], module: str) -> None:
        self._record, self._module = record, module

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        for kind, states in ((KEYS, keys), (CACHED_VALUES, values)):
            self._record(kind, self._module, states.abs().amax((0, 2)).flatten().float())
        return keys, values


class StaticScales:
    def __init__(self, targets: Sequence[ScaleTarget]) -> None:
        self._targets = targets
        self.absmax: dict[tuple[str, str], Tensor] = {}
        """The observed absmax of each channel, or of all together, by kind of scale and module."""
        self.row_factors: dict[tuple[str, str], Tensor] = {}
        """The smoothing factors of a value projection's rows. Its last rows produce the cached channels."""
        self._attentions = {each.module for each in targets if each.kind == KEYS}

    def record(self, kind: str, module: str, absmax: Tensor) -> None:
        self.absmax[kind, module] = absmax.maximum(self.absmax.get((kind, module), absmax))

    @contextmanager
    def observing_kv_cache(self, runner: Runner, layer: Layer) -> Iterator[None]:
        def inject_cache(stored_name: str, module: nn.Module, args: Any, kwargs: Mapping[str, Any]) -> Any:
            key = "cache" if "cache" in kwargs else "past_key_values"  # transformers has renamed it
            return args, {**kwargs, key: _RecordingCache(self.record, stored_name)}

        observed = set()
        with ExitStack() as hooks:
            for name, module in layer.module.named_modules(prefix=layer.name) if self._attentions else ():
                if isinstance(output := getattr(module, "o_proj", None), nn.Module):
                    parents = {each.module.rpartition(".")[0] for each in runner.weights_in(f"{name}.o_proj", output)}
                    for parent in parents & self._attentions:
                        hook = module.register_forward_pre_hook(partial(inject_cache, parent), with_kwargs=True)
                        hooks.enter_context(hook)
                        observed.add(parent)
            yield
        if unseen := [each for each in self._targets if each.module in observed and each[:2] not in self.absmax]:
            raise unmeasurable_error(unseen)

    def scales(self, targets: Sequence[ScaleTarget]) -> Iterator[tuple[ScaleTarget, Tensor]]:
        """Yield each target with its scale. The experts of a layer share their largest absmax, as in engines."""

        def scale_group(kind: str, module: str) -> tuple[str, ...]:
            return (kind, layer, module.rpartition(".")[2]) if (layer := expert_layer(module)) else (kind, module)

        largest: dict[tuple[str, ...], float] = {}
        for key, absmax in self.absmax.items():
            if key in self.row_factors:
                absmax = absmax * self.row_factors[key][-len(absmax) :]
            largest[scale_group(*key)] = max(largest.get(scale_group(*key), MIN_INPUT_AMAX), float(absmax.max()))
        if unseen := [each for each in targets if scale_group(each.kind, each.module) not in largest]:
            raise unmeasurable_error(unseen)
        for each in targets:
            amax = largest[scale_group(each.kind, each.module)]
            exact = torch.tensor([each.rule(amax) if each.rule else amax / FP8_MAX])
            scale = exact.to(torch_dtype(each.target.dtype))
            yield each, scale if each.rule or scale >= exact else scale.nextafter(torch.full_like(scale, torch.inf))


def unmeasurable_error(targets: Sequence[ScaleTarget]) -> CheckpointError:
    kind = targets[0].kind
    remedy = "Leave that unquantized with --skip" if kind == INPUTS else "Convert without -o kv_cache"
    modules = list(dict.fromkeys(each.module for each in targets if each.kind == kind))
    return CheckpointError(f"The {kind} of {some_of(modules)} cannot be measured by running text. {remedy}.")
