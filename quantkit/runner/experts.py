"""Run all of a layer's experts at once, for any family that follows transformers' experts interface.

That interface fixes a module's arguments, its parameters' names, and the flags that describe their layout.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from quantkit.architectures.experts import transpose
from quantkit.core.checkpoint import Weight
from quantkit.core.dtypes import torch_dtype
from quantkit.core.encoding import Band
from quantkit.encodings.dense import VALUES, as_values, is_dense
from quantkit.encodings.scaled import CODES, SCALES, Scaled
from quantkit.kernels import layers, matmul
from quantkit.kernels.matmul.groups import Groups
from quantkit.kernels.operand import Operand
from quantkit.kernels.scaled import reference
from quantkit.runner.fusing import gating
from quantkit.runner.linear import DECODED, WeightOps
from quantkit.runner.parameter import StoredParameter
from quantkit.runner.views import Stack

Parts = dict[str, Tensor]
"""The parts of one projection of every expert, each with a leading axis for the experts."""


class Routing(NamedTuple):
    """The router's choices as slots, one for each token and chosen expert, sorted by expert."""

    experts: Tensor
    tokens: Tensor
    """`experts` and `tokens` have an entry for each slot."""
    slots: Tensor
    """The slot of each choice: [tokens, top k]."""
    offsets: Tensor


def group_experts(model: nn.Module, ops: WeightOps) -> list[GroupedExperts]:
    """Replace the forward pass of each module of experts that can be grouped."""
    found = []
    for module in model.modules():
        if all(hasattr(module, flag) for flag in ("has_gate", "has_bias", "is_transposed")):
            names = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
            up, down = (_projections(module, name, ops) for name in names)
            if up and down:
                found.append(GroupedExperts(module, up, down, ops))
                module.forward = found[-1].forward
    return found


def _projections(module: Any, name: str, ops: WeightOps) -> GroupedLinear | None:
    """Describe one stacked parameter. Return None unless all its experts are stored and quantized alike."""
    parameter = getattr(module, name, None)
    if not isinstance(parameter, StoredParameter) or not isinstance(stack := parameter.source_view, Stack):
        return None
    first = stack.matrices[0]
    projections = list(zip(*(matrix.weights for matrix in stack.matrices), strict=True))
    if first.is_transposed != module.is_transposed:  # stored as [in, out]
        if len(projections) > 1 or not all(weight.encoding.transposed() for weight in stack.weights):
            return None
        projections = [tuple(map(transpose, projections[0]))]
    alike = all(len({weight.encoding for weight in each}) == 1 for each in projections)
    if not alike or len({ops.scheme_of(weight) for weight in stack.weights}) > 1:
        return None
    bias = getattr(module, f"{name}_bias") if module.has_bias else None
    return GroupedLinear(projections, first.is_interleaved, bias, parameter.dtype, ops)


class GroupedExperts:
    def __init__(self, module: Any, up: GroupedLinear, down: GroupedLinear, ops: WeightOps) -> None:
        self.module, self.up, self.down, self.count = module, up, down, len(down.projections[0])
        self.projections = [*up.projections, *down.projections]
        """For each projection, the weights of all experts in their order."""
        self.names = [weight.name for each in self.projections for weight in each]
        self._ops, self._own_forward, device = ops, module.forward, ops.store.device
        self._activate = gating(module._apply_gate, up.width, up.dtype, device) if module.has_gate else module.act_fn
        self._norm = module._apply_post_expert_norm if getattr(module, "has_post_expert_norm", False) else None
        self._sum = layers.kernels_for(device).sum_experts
        self._edges = torch.arange(self.count + 1, dtype=torch.int16, device=device)

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Any:
        return self._run(*args, **kwargs) if self._ops.fusing else self._own_forward(*args, **kwargs)

    def watch(self, callback: Callable[[Tensor, Tensor, Tensor], None]) -> AbstractContextManager[object]:
        """Return a context in which `callback` gets each call's hidden states, chosen experts and their weights."""

        def report(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> None:
            callback(hidden_states, top_k_index, top_k_weights)

        module: nn.Module = self.module
        return module.register_forward_pre_hook(lambda _, args, kwargs: report(*args, **kwargs), with_kwargs=True)

    def _run(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        routing = self._route(top_k_index)
        inner = self._activate(self.up(hidden_states.to(self.up.dtype), routing, routing.tokens))
        outputs = self.down(inner.to(self.down.dtype), routing, None)
        if self._norm:
            outputs = self._norm(outputs, routing.experts.long())
        return self._sum(outputs, routing.slots, top_k_weights).to(hidden_states.dtype)  # type: ignore[no-any-return]

    def _route(self, choices: Tensor) -> Routing:
        """Sort the choices, without waiting for the device. A radix sort is faster on narrow keys."""
        experts, order = choices.to(torch.int16).flatten().sort(stable=True)
        slots = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
        offsets = torch.searchsorted(experts, self._edges, out_int32=True)
        return Routing(experts, order // choices.shape[1], slots.view(choices.shape), offsets)


class GroupedLinear:
    """One stacked parameter: one projection of every expert, or gate and up, whose outputs are joined."""

    def __init__(
        self,
        projections: Sequence[Sequence[Weight]],
        interleaved: bool,
        bias: StoredParameter | None,
        dtype: torch.dtype,
        ops: WeightOps,
    ) -> None:
        self.projections, self.dtype = projections, dtype
        self.names = [[weight.name for weight in each] for each in projections]
        self.width = sum(each[0].shape[0] for each in projections)
        self._interleaved, self._bias, self._ops = interleaved, bias, ops
        self._nbytes = sum(each[0].nbytes * len(each) for each in projections)
        self._scheme = scheme = ops.scheme_of(projections[0][0])
        self._static_scale, self._has_own_scales = None, False
        if scheme and not scheme.dynamic:
            modules = (weight.module for each in projections for weight in each)
            scales = torch.stack([ops.static_scales[module] for module in modules])
            # Engines use the largest scale for all experts. Only a plugin knows whether its scales multiply or divide.
            self._has_own_scales = bool(scheme.rounding and scales.min() != scales.max())
            self._static_scale = None if self._has_own_scales else scales.max()

    def __call__(self, values: Tensor, routing: Routing, sources: Tensor | None) -> Tensor:
        """Return the outputs [slots, width]. `sources` is each slot's row of `values`, or None if those are slots."""
        out = values.new_empty(len(routing.tokens), self.width)
        if self._interleaved:
            pieces = out.view(len(out), -1, len(self.projections)).unbind(2)
        else:
            pieces = out.split_with_sizes([each[0].shape[0] for each in self.projections], 1)
        groups, scale = Groups(routing.offsets, sources), self._input_scale(values, routing, sources)
        if stacks := self._stacks():
            self._at_once(values, scale, groups, stacks, pieces)
        else:
            self._in_turn(values, scale, groups, pieces)
        if self._bias is not None:
            derived, key = self._ops.store.derived, (self, "bias")
            if key not in derived:
                derived[key] = self._bias.decoded()
            out += derived[key].index_select(0, routing.experts.int())
        return out

    def _input_scale(self, values: Tensor, routing: Routing, sources: Tensor | None) -> Tensor | None:
        """Return the per-tensor scale, which engines share among experts. A dynamic one is given for each row."""
        scheme = self._scheme
        if not scheme or scheme.rounding or not scheme.dynamic or scheme.strategy != "tensor":
            return self._static_scale
        tokens = len(routing.slots)
        windows = max(tokens // (self._ops.window_tokens or tokens), 1)
        by_token = values if sources is not None else torch.linalg.vector_norm(values, torch.inf, dim=1)[routing.slots]
        scales = matmul.window_scales(by_token, windows, torch_dtype(scheme.dtype))
        scales = scales.repeat_interleave(tokens // windows)
        return scales if sources is not None else scales[routing.tokens]

    def _stacks(self) -> list[Parts] | None:
        """Return each projection's stack, or None if there is no grouped kernel or the stacks do not fit in memory."""
        store = self._ops.store
        can_group = layers.uses_triton(store.device) and not self._has_own_scales
        if can_group and self not in store.derived and store.has_room(self._nbytes):
            store.derived[self] = [store.stack(each) for each in self.projections]
        return store.derived.get(self)

    def _in_turn(self, values: Tensor, scale: Tensor | None, groups: Groups, pieces: Sequence[Tensor]) -> None:
        for expert, (start, stop) in enumerate(pairwise(groups.offsets.tolist())):
            if start < stop:
                rows = slice(start, stop) if groups.sources is None else groups.sources[start:stop]
                inputs, scales = values[rows], scale[rows] if scale is not None and scale.ndim else scale
                for weights, out in zip(self.projections, pieces, strict=True):
                    out[start:stop] = self._ops.linear(inputs, weights[expert], self.dtype, scales)

    def _at_once(
        self, values: Tensor, scale: Tensor | None, groups: Groups, stacks: list[Parts], pieces: Sequence[Tensor]
    ) -> None:
        first = self.projections[0][0]
        inputs = self._ops.quantize_inputs(values, first, scale) if self._scheme else Operand(values.contiguous())
        for (weight, *_), names, parts, out in zip(self.projections, self.names, stacks, pieces, strict=True):
            operand = _operand(weight, parts)
            kernels = [operand and matmul.grouped_matmul(inputs, operand, groups, out)]
            if not kernels[0]:
                # In generation most experts are unused, and a large expert must be decoded in bands.
                if len(out) < len(names) or weight.parameters > self._ops.store.band_elements:
                    self._in_turn(values, scale, groups, pieces)
                    return
                floats = inputs if inputs.scales is None else Operand(reference.decode(inputs).to(self.dtype))
                for start, decoded in _decode(weight, parts, self.dtype, self._ops.store.band_elements):
                    some = groups._replace(offsets=groups.offsets[start : start + len(decoded) + 1])
                    kernels = [DECODED, matmul.grouped_matmul(floats, Operand(decoded), some, out)]
            for kernel in kernels if weight.encoding.quantized else ():
                assert kernel
                self._ops.record_kernel(kernel, names)


def _operand(weight: Weight, parts: Parts) -> Operand | None:
    if isinstance(weight.encoding, Scaled):
        return Operand(parts[CODES], parts[SCALES], weight.encoding.block)
    return Operand(parts[VALUES]) if is_dense(weight) else None


def _decode(weight: Weight, parts: Parts, dtype: torch.dtype, elements: int) -> Iterator[tuple[int, Tensor]]:
    """Yield about `elements` values at a time as [experts, rows, columns], each with the index of its first expert."""
    encoding, (rows, columns), count = weight.encoding, weight.matrix_shape, len(next(iter(parts.values())))
    step = elements // weight.parameters
    for start in range(0, count, step):
        some = {key: part[start : start + step] for key, part in parts.items()}
        experts = min(step, count - start)
        tall = experts * rows, columns
        if all(part.covers_rows for part in encoding.parts(tall).values()) and not rows % encoding.row_alignment(tall):
            # Each expert is then a band of one tall matrix, which is decoded in one call.
            decoded = as_values(Band(encoding, tall, {key: part.flatten(0, 1) for key, part in some.items()}), dtype)
        else:
            bands = (Band(encoding, (rows, columns), {key: some[key][each] for key in some}) for each in range(experts))
            decoded = torch.cat([as_values(band, dtype) for band in bands])
        yield start, decoded.contiguous().view(experts, rows, columns)
