"""Statistics of the inputs that the model multiplies by each matrix."""

import weakref
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from quantkit.core.checkpoint import Weight
from quantkit.core.dtypes import DTYPES
from quantkit.core.stored_tensor import StoredTensor
from quantkit.executor.tasks import main_part
from quantkit.runner.views import Matrix

_PANEL = 1024  # columns. Only the panels on and below the diagonal are multiplied.


class Inputs:
    """Sums over tokens, for one set of inputs. q, k and v share one, as do gate and up."""

    def __init__(self, columns: int, device: torch.device) -> None:
        self._tokens = torch.zeros((), dtype=torch.long, device=device)
        self.squares = torch.zeros(columns, device=device)
        self.largest = torch.zeros(columns, device=device)
        self._products: Tensor | None = None

    @property
    def tokens(self) -> int:
        """Rows of zeros do not count: Llama 4 sends them to each expert that a token is not routed to."""
        return int(self._tokens)

    def add(self, values: Tensor) -> None:
        self._tokens += values.any(1).sum()
        self.squares += torch.linalg.vector_norm(values, dim=0, dtype=torch.float32).square_()
        self.largest = torch.maximum(self.largest, values.abs().amax(0))

    def add_to_hessian(self, values: Tensor) -> None:
        columns = values.shape[1]
        if self._products is None:
            self._products = values.new_zeros(columns, columns, dtype=torch.float32)
        for start in range(0, columns, _PANEL):
            stop = min(start + _PANEL, columns)
            panel, sides = self._products[start:stop, :stop], (values[:, start:stop].T, values[:, :stop])
            if values.dtype == torch.float32:
                panel.addmm_(*sides)
            else:
                panel.add_(torch.mm(*sides, out_dtype=torch.float32))

    def take_hessian(self) -> Tensor:
        """XᵀX, float32 [columns, columns]. It is not kept."""
        assert self._products is not None
        products, self._products = self._products.tril_(), None
        return products.add_(products.tril(-1).T)


class Use(NamedTuple):
    """A watched matrix within one of the model's products."""

    matrix: int
    """Its index among the observer's."""
    first_output: int
    flipped: bool
    """Whether its rows are the inputs."""


class Observer:
    """Watches `matrices`, which may be views that the model does not take, such as one half of an expert's stack.

    They are therefore found by where their bytes lie, not by name.
    """

    def __init__(self, matrices: Sequence[Weight]) -> None:
        self.matrices = matrices
        self.inputs: dict[int, Inputs] = {}
        self.flipped: dict[int, bool] = {}
        self.counting = True
        """False while inputs that were counted pass a second time."""
        self.wants_hessian: Collection[int] = ()
        self._places: dict[str, list[tuple[int, int]]] = defaultdict(list)
        for index, matrix in enumerate(matrices):
            self._places[main_part(matrix).path].append((main_part(matrix).offset, index))
        for places in self._places.values():
            places.sort()
        self._last: tuple[Callable[[], Tensor | None], int, Inputs] | None = None
        self._multiplied = False

    def within(self, weights: Iterable[Weight]) -> list[int]:
        return sorted({use.matrix for each in weights if len(each.shape) == 2 for use in self.uses(Matrix((each,)))})

    def uses(self, product: Matrix) -> list[Use]:
        found, top = [], 0
        for weight in product.weights:
            stored = main_part(weight)
            itemsize, places = DTYPES[stored.dtype].itemsize, self._places[stored.path]
            first, last = (bisect_left(places, (edge,)) for edge in stored.span)
            for offset, index in places[first:last]:
                skipped = (offset - stored.offset) // itemsize // stored.steps[product.flipped]
                turned = _is_transposed(stored) != _is_transposed(main_part(self.matrices[index]))
                found.append(Use(index, top + skipped, product.flipped != turned))
            top += weight.shape[0]
        return found

    def watch(self, values: Tensor, product: Matrix, multiply: Callable[[Tensor], Tensor | None]) -> Tensor | None:
        uses = self.uses(product)
        if uses and values.numel():
            flat = values.reshape(-1, values.shape[-1])
            if not (self._last and self._last[0]() is values and self._last[1] == values._version):
                inputs = self.inputs.get(uses[0].matrix) or Inputs(flat.shape[1], flat.device)
                self._last, self._multiplied = (weakref.ref(values), values._version, inputs), False
                if self.counting:
                    inputs.add(flat)
            inputs = self._last[2]
            for use in uses:
                self.inputs[use.matrix], self.flipped[use.matrix] = inputs, use.flipped
            if not self._multiplied and any(use.matrix in self.wants_hessian for use in uses):
                inputs.add_to_hessian(flat)
                self._multiplied = True
        return multiply(values)


def _is_transposed(stored: StoredTensor) -> bool:
    return stored.steps[0] < stored.steps[-1]
