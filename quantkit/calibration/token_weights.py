"""Weight each token in a Hessian by an estimate of how much an error in its matmul changes the model's output.

The rules stand in for the gradients that GuidedQuant measures. They gain as much, and need no backward pass:

- Every later token reads the key and value of a window's first token, the attention sink.
- Norms divide the residual stream by its length, so an error counts for less in a token with massive activations.
- An expert's output is multiplied by the router's weight.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor

from quantkit.architectures.roles import Role, is_row_parallel, role_of
from quantkit.core.checkpoint import Weight
from quantkit.executor.tasks import largest_part
from quantkit.runner.experts import GroupedExperts
from quantkit.runner.views import Matrix

_SINK_FACTOR = 16.0  # in the Hessian it is squared
_ATTENTION = re.compile(r"attn|attention|\.[qkv]_proj$")


class TokenWeights:
    """Holds the factors for the rows of a batch's matmul inputs, which are the square roots of the tokens' weights."""

    def __init__(self) -> None:
        self._residual: Tensor | None = None
        self._attention: Tensor | None = None
        self._routed: Sequence[Tensor] = ()
        self._expert_at: dict[tuple[str, int], int] = {}

    @contextmanager
    def watching(self, experts: Sequence[GroupedExperts]) -> Iterator[None]:
        """Follow the routing of a layer's experts. Afterwards all tokens weigh the same again."""
        with ExitStack() as hooks:
            for each in experts:
                hooks.enter_context(each.watch(partial(self._enter_experts, each.count)))
                self._expert_at |= {_place(weight): n for stack in each.projections for n, weight in enumerate(stack)}
            yield
        self._residual, self._attention, self._routed, self._expert_at = None, None, (), {}

    def enter_batch(self, hidden: object) -> None:
        """Weigh the tokens of the batch that is about to run, given the layer's first argument."""
        if isinstance(hidden, Tensor) and hidden.ndim >= 3 and hidden.is_floating_point():
            lengths = torch.linalg.vector_norm(hidden.flatten(2).float(), dim=2)
            self._residual = (lengths.median() / lengths).nan_to_num_(1.0).clamp_(max=1).flatten()
            attention = torch.ones_like(lengths)
            attention[:, 0] = _SINK_FACTOR
            self._attention = attention.flatten()

    def apply(self, operand: Matrix, values: Tensor) -> Tensor:
        """Return a weighted copy of a matmul's inputs. Rows that are not the batch's tokens all weigh the same."""
        weight, factors = operand.weights[0], None
        if self._routed and (expert := self._expert_at.get(_place(weight))) is not None:
            factors = self._routed[expert]
        elif role_of(weight) != Role.EXPERT:
            factors = self._attention if _feeds_attention(weight) else self._residual
        if values.dtype == torch.float16:  # the factors could overflow it
            values = values.bfloat16()
        if factors is None or len(factors) != len(values):
            return values.clone()
        return values * factors[:, None].to(values.dtype)

    def _enter_experts(self, count: int, hidden: Tensor, choices: Tensor, weights: Tensor) -> None:
        """transformers gives an expert the tokens that chose it first, then those that chose it second, and so on."""
        factors = weights.float() / weights.float().square().mean().sqrt().clamp_min(1e-30)
        if self._residual is not None and len(self._residual) == len(factors):
            factors *= self._residual[:, None]
        flat = choices.T.flatten()
        sizes = torch.bincount(flat, minlength=count).tolist()
        self._routed = factors.T.flatten()[flat.argsort(stable=True)].split_with_sizes(sizes)


def _place(weight: Weight) -> tuple[str, int]:
    """Identify a matrix, transposed or not. The experts of a stack share their name."""
    part = largest_part(weight)
    return part.path, part.offset


def _feeds_attention(weight: Weight) -> bool:
    return bool(_ATTENTION.search(weight.module)) and not is_row_parallel(weight)
