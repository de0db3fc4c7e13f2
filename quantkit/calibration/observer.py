"""The observer, which accumulates statistics of each matmul's inputs: sums of squares, absmax and the Hessian."""

import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from quantkit.calibration.matrices import MatrixFinder
from quantkit.calibration.token_weights import TokenWeights
from quantkit.core.checkpoint import Weight
from quantkit.runner.views import Matrix

_PANELS = {"cpu": 512, "cuda": 1024}  # rows of the Hessian that are computed at once, and only up to its diagonal
_CHUNK_TOKENS = 1024  # each update reads and writes the whole Hessian, so small batches are joined first


class InputStats:
    """Per-channel statistics of one input tensor, over all tokens. q, k and v share an instance, as do gate and up."""

    def __init__(self, columns: int, device: torch.device) -> None:
        self._tokens = torch.zeros((), dtype=torch.long, device=device)
        self.squares = torch.zeros(columns, device=device)
        self.absmax = torch.zeros(columns, device=device)
        self.extra_tokens = 0
        """Tokens that only the Hessian has seen."""
        self._hessian: Tensor | None = None
        self._panel = _PANELS[device.type]
        self._waiting: list[Tensor] = []

    @property
    def tokens(self) -> int:
        """The token count, without all-zero rows: Llama 4 sends those to the experts that a token skips."""
        return int(self._tokens)

    def add(self, values: Tensor, with_squares: bool) -> None:
        magnitudes = values.abs()
        self._tokens += magnitudes.amax(1).count_nonzero()
        self.absmax = torch.maximum(self.absmax, magnitudes.amax(0))
        if with_squares:
            self.squares += torch.linalg.vector_norm(values, dim=0, dtype=torch.float32).square_()

    def add_to_hessian(self, values: Tensor) -> None:
        """The caller must not change `values` afterwards."""
        self._waiting.append(values)
        if sum(map(len, self._waiting)) >= _CHUNK_TOKENS:
            self._update_hessian()

    def take_hessian(self) -> Tensor:
        """Return the Hessian XᵀX as float32 [columns, columns], and release it."""
        if self._waiting:
            self._update_hessian()
        assert self._hessian is not None
        hessian, self._hessian = self._hessian, None
        for start in range(self._panel, len(hessian), self._panel):
            panel = slice(start, start + self._panel)
            hessian[:start, panel] = hessian[panel, :start].T
        return hessian

    def _update_hessian(self) -> None:
        values = self._waiting[0] if len(self._waiting) == 1 else torch.cat(self._waiting)
        self._waiting, columns = [], values.shape[1]
        if self._hessian is None:
            self._hessian = values.new_zeros(columns, columns, dtype=torch.float32)
        for start in range(0, columns, self._panel):
            stop = min(start + self._panel, columns)
            add_product(self._hessian[start:stop, :stop], values[:, start:stop].T, values[:, :stop])


def hessian_bytes(columns: int, dtype: torch.dtype) -> int:
    """Return the most that an `InputStats` holds between batches: its Hessian, and the inputs that wait to enter it."""
    return (4 * columns + _CHUNK_TOKENS * dtype.itemsize) * columns


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add left @ right to float32 `total`. A CPU rounds a bf16 product once, which the damping covers many times."""
    if left.dtype == torch.float32:
        total.addmm_(left, right)
    else:
        total.add_(torch.mm(left, right, out_dtype=torch.float32) if left.is_cuda else left @ right)


class Observer(MatrixFinder):
    """Collects `InputStats` for each of `matrices`, by its index."""

    def __init__(self, matrices: Sequence[Weight]) -> None:
        super().__init__(matrices)
        self.inputs: dict[int, InputStats] = {}
        self.transposed: dict[int, bool] = {}
        self.counting = True
        """False while the same inputs pass again for more Hessians, so that they are not counted twice."""
        self.wants_squares = True
        self.wants_hessian: Collection[int] = ()
        self.token_weights = TokenWeights()
        self._last: tuple[Callable[[], Tensor | None], int, InputStats] | None = None
        self._in_hessian = self._adding_tokens = False

    @contextmanager
    def adding_tokens(self) -> Iterator[None]:
        """Add inputs to the Hessians alone. Static scales and smoothing cover only what the model really computes."""
        self.counting, self._adding_tokens = False, True
        yield
        self._adding_tokens = False

    def observe(self, values: Tensor, operand: Matrix, multiply: Callable[[Tensor], Tensor]) -> Tensor:
        uses = self.uses(operand)
        if uses and values.numel():
            flat = values.reshape(-1, values.shape[-1])
            if not (self._last and self._last[0]() is values and self._last[1] == values._version):
                inputs = self.inputs.get(uses[0].matrix) or InputStats(flat.shape[1], flat.device)
                self._last, self._in_hessian = (weakref.ref(values), values._version, inputs), False
                if self.counting:
                    inputs.add(flat, self.wants_squares)
            inputs = self._last[2]
            for use in uses:
                self.inputs[use.matrix], self.transposed[use.matrix] = inputs, use.transposed
            if not self._in_hessian and any(use.matrix in self.wants_hessian for use in uses):
                inputs.add_to_hessian(self.token_weights.apply(operand, flat))
                inputs.extra_tokens += len(flat) * self._adding_tokens
                self._in_hessian = True
        return multiply(values)
