"""Backpropagate through a model from its stored weights, with one layer's weights and activations in memory."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint as recompute_in_backward

from quantkit.core.checkpoint import Checkpoint
from quantkit.runner.model import Runner
from quantkit.runner.store import WeightStore
from quantkit.runner.views import Matrix

_SLICE_TOKENS = 512  # whose logits are computed at once


class GradientSink(Protocol):
    """Takes the loss's gradient at the output of each operation on a weight. Every tensor has a row for each token."""

    def matmul(self, operand: Matrix, values: Tensor, inputs: Tensor, gradient: Tensor) -> None:
        """`values` is the decoded matrix, as [outputs, inputs]."""

    def lookup(self, operand: Matrix, ids: Tensor, rows: Tensor, gradient: Tensor) -> None: ...


class _Matmul(torch.autograd.Function):
    """A matmul with a stored weight. `anchor` makes autograd track it even if its inputs need no gradient."""

    @staticmethod
    def forward(
        context: Any,
        inputs: Tensor,
        anchor: Tensor,
        multiply: Callable[[Tensor], Tensor],
        backward: Callable[[Tensor, Tensor], Tensor],
    ) -> Tensor:
        context.save_for_backward(inputs)
        context.run_backward = backward
        return multiply(inputs).data  # no view of another tensor, so that the model may change it in place

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return context.run_backward(*context.saved_tensors, gradient), None, None, None


class GradientRunner(Runner):
    needs_gradients = True

    def __init__(self, name: str, checkpoint: Checkpoint, store: WeightStore, sink: GradientSink) -> None:
        super().__init__(name, checkpoint, store, weights_only=True, cpu_bf16=True)
        self._sink = sink
        self._anchor = torch.zeros((), device=store.device, requires_grad=True)
        self.ops.matmul_hook, self.ops.lookup_hook = self._matmul, self._lookup
        for layer in self.layers:
            layer.forward = partial(self._run_layer, layer.forward)

    def backpropagate(self, ids: Tensor, generator: torch.Generator) -> None:
        """Backpropagate the cross-entropy of next tokens that are drawn from the model's own predictions.

        The squares of such gradients estimate the Fisher information, which is the Hessian of the KL divergence.
        """
        # A GPU's fused attention kernels add up gradients in no fixed order, so close choices of type would vary.
        with sdpa_kernel(SDPBackend.MATH) if self.store.device.type == "cuda" else nullcontext():
            self._forward_and_backward(ids, generator)

    def _forward_and_backward(self, ids: Tensor, generator: torch.Generator) -> None:
        [hidden] = self.hidden_states([ids], streamed=False)
        self.store.clear()
        gradients = []
        with self.running():
            for rows in torch.split(hidden.detach().flatten(0, 1), _SLICE_TOKENS):
                logits = self.logits(rows.requires_grad_())
                logits.backward(self._loss_gradient(logits.detach(), ids, generator))  # type: ignore[no-untyped-call]
                assert rows.grad is not None
                gradients.append(rows.grad)
            hidden.backward(torch.cat(gradients).view_as(hidden))  # type: ignore[no-untyped-call]

    def _loss_gradient(self, logits: Tensor, ids: Tensor, generator: torch.Generator) -> Tensor:
        cumulative = (probabilities := logits.softmax(-1)).cumsum(-1)
        if not cumulative[:, -1].isfinite().all():
            raise self.non_finite_error(ids[0])
        draws = torch.rand(len(logits), 1, generator=generator).to(logits.device)  # the same draws on any device
        labels = torch.searchsorted(cumulative, draws * cumulative[:, -1:])
        return probabilities.scatter_add_(1, labels, -torch.ones_like(draws))

    def _run_layer(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def run() -> Any:
            self.store.clear()
            return forward(*tree_map_only(Tensor, Tensor.clone, args), **kwargs)  # a layer may change them in place

        return recompute_in_backward(run, use_reentrant=False, preserve_rng_state=False)

    def _matmul(self, inputs: Tensor, operand: Matrix, multiply: Callable[[Tensor], Tensor]) -> Tensor:
        backward = partial(self._matmul_backward, operand)
        return _Matmul.apply(inputs, self._anchor, multiply, backward)  # type: ignore[no-any-return,no-untyped-call]

    def _matmul_backward(self, operand: Matrix, inputs: Tensor, gradient: Tensor) -> Tensor:
        values = operand.values(lambda weight: self.store.values(weight, inputs.dtype))
        gradient = gradient.reshape(-1, len(values))
        if len(gradient):
            self._sink.matmul(operand, values, inputs.reshape(len(gradient), -1), gradient)
        return (gradient.to(values.dtype) @ values).view_as(inputs)

    def _lookup(self, ids: Tensor, operand: Matrix, rows: Tensor) -> Tensor:
        flat, tracked = rows.flatten(0, -2) if ids.ndim else rows[None], rows + self._anchor
        if tracked.requires_grad:
            tracked.register_hook(lambda g: self._sink.lookup(operand, ids.flatten(), flat, g.reshape_as(flat)))  # type: ignore[no-untyped-call]
        return tracked
