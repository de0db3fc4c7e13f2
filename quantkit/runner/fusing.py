"""Replace a model's RMSNorm, RoPE and SwiGLU with fused kernels on a GPU, where they take as long as its matmuls.

Families differ in small ways under the same names. So a piece of the model is replaced only if it gives exactly the
result of the kernel's reference on probe inputs. Any other piece keeps its own code.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from quantkit.kernels import layers
from quantkit.kernels.layers import reference
from quantkit.runner.linear import WeightOps

Function = Callable[..., Any]
_ROTARY = "apply_rotary_pos_emb"
_MAX_NORM_WIDTH = 1 << 15  # a row must fit in one program's registers


@cache
def _probe(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, seed: int = 0) -> Tensor:
    """Return random rows that range from small enough to show an epsilon to large enough to show a clamp."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return (values * torch.logspace(-4, 1.7, shape[-2])[:, None]).to(device, dtype)


def _agree(own: Function, known: Function, *probes: Tensor) -> bool:
    try:
        torch.testing.assert_close(own(*map(torch.clone, probes)), known(*probes), rtol=0, atol=0)
    except Exception:  # it takes other arguments or shapes, or gives another result
        return False
    return True


def fuse_norms(model: nn.Module, ops: WeightOps) -> None:
    for module in model.modules() if layers.uses_triton(ops.store.device) else ():
        weight, epsilon = (
            getattr(module, "weight", None),
            getattr(module, "variance_epsilon", getattr(module, "eps", None)),
        )
        if (
            type(weight) is Tensor
            and weight.ndim == 1
            and len(weight) <= _MAX_NORM_WIDTH
            and isinstance(epsilon, float)
        ):
            known = partial(reference.rms_norm, weight=weight, epsilon=epsilon)
            if _agree(module.forward, known, _probe((2, 8, len(weight)), weight.dtype, weight.device)):
                fused = partial(layers.kernels_for(weight.device).rms_norm, weight=weight, epsilon=epsilon)
                module.forward = partial(_norm, ops, module.forward, fused, weight)


def _norm(ops: WeightOps, own: Function, fused: Function, weight: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    as_probed = len(args) == 1 and not kwargs and (args[0].dtype, args[0].shape[-1:]) == (weight.dtype, weight.shape)
    return fused(*args) if ops.fusing and as_probed else own(*args, **kwargs)


def gating(own: Function, width: int, dtype: torch.dtype, device: torch.device) -> Function:
    """Return the function that turns the outputs of gate and up, [slots, width], into the inputs of down."""
    if layers.uses_triton(device) and _agree(own, reference.swiglu, _probe((16, width), dtype, device)):
        return layers.kernels_for(device).swiglu  # type: ignore[no-any-return]
    return own


def rotary_modules(model: nn.Module, dtype: torch.dtype, device: torch.device) -> dict[ModuleType, Function]:
    """Return the Python modules of the model whose RoPE function can be replaced, each with that function."""
    if not layers.uses_triton(device):
        return {}
    shapes = (2, 4, 8, 128), (2, 2, 8, 128), (2, 8, 128), (2, 8, 128)
    probes = [_probe(shape, dtype, device, seed) for seed, shape in enumerate(shapes)]
    sources = {sys.modules[type(module).__module__] for module in model.modules()}
    found = {source: getattr(source, _ROTARY) for source in sources if hasattr(source, _ROTARY)}
    return {source: own for source, own in found.items() if _agree(own, partial(_rotate, reference), *probes)}


@contextmanager
def fused_rotary(modules: Mapping[ModuleType, Function]) -> Iterator[None]:
    """Replace the RoPE functions for a while. transformers calls them by a global name, and offers no hook."""
    try:
        for source, own in modules.items():
            setattr(source, _ROTARY, partial(_rotary, own))
        yield
    finally:
        for source, own in modules.items():
            setattr(source, _ROTARY, own)


def _rotary(own: Function, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 4 and not kwargs and not torch.is_grad_enabled() and _are_as_probed(*args):
        return _rotate(layers.kernels_for(args[0].device), *args)
    return own(*args, **kwargs)


def _are_as_probed(queries: Tensor, keys: Tensor, cos: Tensor, sin: Tensor) -> bool:
    return all(
        each.ndim == 4
        and each.dtype == cos.dtype == sin.dtype
        and cos.shape == sin.shape
        and cos.shape[1:] == each.shape[2:]
        and cos.shape[0] in (1, each.shape[0])
        for each in (queries, keys)
    )


def _rotate(kernels: Any, queries: Tensor, keys: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return kernels.rotate(queries, cos, sin), kernels.rotate(keys, cos, sin)
