"""Static scales for activations and for the KV cache, from the largest magnitude that the text gave."""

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


class _Cache:
    """Stands in for a KV cache, to see what goes into one: keys after their rotation. It keeps only their sizes."""

    def __init__(self, note: Callable[[str, str, Tensor], None], module: str) -> None:
        self._note, self._module = note, module

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        for kind, states in ((KEYS, keys), (CACHED_VALUES, values)):
            self._note(kind, self._module, states.abs().amax((0, 2)).flatten().float())
        return keys, values


class StaticScales:
    def __init__(self, measurements: Sequence[ScaleTarget]) -> None:
        self._measurements = measurements
        self.largest: dict[tuple[str, str], Tensor] = {}
        """For each channel, by kind and module."""
        self.gains: dict[tuple[str, str], Tensor] = {}
        """What smoothing multiplies the rows by, the last of which make those channels."""
        self._attentions = {each.module for each in measurements if each.kind == KEYS}

    def note(self, kind: str, module: str, sizes: Tensor) -> None:
        self.largest[kind, module] = sizes.maximum(self.largest.get((kind, module), sizes))

    @contextmanager
    def watching_caches(self, runner: Runner, layer: Layer) -> Iterator[None]:
        def give_cache(stored_name: str, module: nn.Module, args: Any, kwargs: Mapping[str, Any]) -> Any:
            key = "cache" if "cache" in kwargs else "past_key_values"  # transformers has renamed it
            return args, {**kwargs, key: _Cache(self.note, stored_name)}

        watched = set()
        with ExitStack() as hooks:
            for name, module in layer.module.named_modules(prefix=layer.name) if self._attentions else ():
                if isinstance(output := getattr(module, "o_proj", None), nn.Module):
                    parents = {each.module.rpartition(".")[0] for each in runner.weights_in(f"{name}.o_proj", output)}
                    for parent in parents & self._attentions:
                        hook = module.register_forward_pre_hook(partial(give_cache, parent), with_kwargs=True)
                        hooks.enter_context(hook)
                        watched.add(parent)
            yield
        if silent := [each for each in self._measurements if each.module in watched and each[:2] not in self.largest]:
            raise never_measured(silent)

    def scales(self) -> Iterator[tuple[ScaleTarget, Tensor]]:
        """Experts take their layer's largest, as engines would in any case."""

        def unit(kind: str, module: str) -> tuple[str, ...]:
            return (kind, layer, module.rpartition(".")[2]) if (layer := expert_layer(module)) else (kind, module)

        largest: dict[tuple[str, ...], float] = {}
        for key, sizes in self.largest.items():
            if key in self.gains:
                sizes = sizes * self.gains[key][-len(sizes) :]
            largest[unit(*key)] = max(largest.get(unit(*key), MIN_INPUT_AMAX), float(sizes.max()))
        if unseen := [each for each in self._measurements if unit(each.kind, each.module) not in largest]:
            raise never_measured(unseen)
        for each in self._measurements:
            amax = largest[unit(each.kind, each.module)]
            exact = torch.tensor([each.rule(amax) if each.rule else amax / FP8_MAX])
            scale = exact.to(torch_dtype(each.target.dtype))
            yield each, scale if each.rule or scale >= exact else scale.nextafter(torch.full_like(scale, torch.inf))


def never_measured(measurements: Sequence[ScaleTarget]) -> CheckpointError:
    kind = measurements[0].kind
    way_out = "Leave that unquantized with --skip" if kind == INPUTS else "Convert without -o kv_cache"
    modules = list(dict.fromkeys(each.module for each in measurements if each.kind == kind))
    return CheckpointError(f"The {kind} of {some_of(modules)} cannot be measured by running text. {way_out}.")
