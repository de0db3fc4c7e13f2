"""Estimate the KL divergence that each unit of weights would add in each of its candidate types.

To second order, independent errors e in a matrix add ½ Σᵢⱼ Fᵢⱼ eᵢⱼ², where F is the diagonal of the Fisher information.
Fᵢⱼ is the mean over tokens of gᵢ² xⱼ², for a matmul's inputs x and the gradient g at its outputs. F is taken as the
outer product of its row and column sums. The errors come from running each candidate's encoder on a sample of the rows.
"""

import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import isfinite

import torch
from torch import Tensor

from quantkit.calibration.matrices import MatrixFinder
from quantkit.core.checkpoint import Checkpoint
from quantkit.core.dtypes import torch_dtype
from quantkit.core.encoding import Band, Encoding, Statistics
from quantkit.core.errors import CheckpointError
from quantkit.core.units import Costs, Unit
from quantkit.executor.outcome import Progress
from quantkit.runner.gradients import GradientRunner
from quantkit.runner.store import opened_store
from quantkit.runner.views import Matrix

_TOKENS = 8192
_BATCH_TOKENS = 2048
"""Each batch reads every weight twice. A mixture takes twice as many, since an expert gets only a share of them."""
_PROBES, _PROBE_ROWS = 4, 32
"""How many of a unit's matmuls have some of their rows encoded. The relative error varies little among rows."""
_COMPONENTS, _LEAST_SHARE = 8, 0.1
"""GPTQ cancels most of the error along the inputs' first principal components, so only the rest counts in full."""


@dataclass
class _Sums:
    fisher: float = 0.0
    """Σᵢⱼ Fᵢⱼ × the mean square of row i, summed over tokens: the cost of a relative squared error of 1."""
    probed: list[float] = field(default_factory=list)
    """The part of `fisher` from each matmul that was probed."""
    errors: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """For each type, the sum over the probes of their part of `fisher` times their relative squared error."""


class _Meter:
    def __init__(self, units: Sequence[Unit]) -> None:
        self._units, self.sums = units, [_Sums() for _ in units]
        owned = [(number, weight) for number, unit in enumerate(units) for weight in unit.weights]
        self._owners = [number for number, _ in owned]
        self._finder = MatrixFinder([weight for _, weight in owned])

    def matmul(self, operand: Matrix, values: Tensor, inputs: Tensor, gradient: Tensor) -> None:
        if not (uses := self._finder.uses(operand)):
            return
        inputs, squares = inputs.float(), gradient.float().square()
        energy = inputs.square()
        by_row, by_column = energy.sum(1) @ squares, squares.sum(1) @ energy
        remaining = by_column * (_unexplained_shares(inputs) + _LEAST_SHARE)
        by_row *= remaining.sum() / by_column.sum().clamp_min(torch.finfo().tiny)
        for use in uses:  # interleaved matrices, such as gpt-oss's gate and up, each get a mixture of both's rows
            rows = slice(use.first_output, use.first_output + self._finder.matrices[use.matrix].shape[use.transposed])
            self._add(use.matrix, values[rows], by_row[rows], remaining)

    def lookup(self, operand: Matrix, ids: Tensor, rows: Tensor, gradient: Tensor) -> None:
        """A token has the same error wherever it stands, so its gradients add up before they are squared."""
        distinct, places = torch.unique(ids, return_inverse=True)
        squares = rows.new_zeros(len(distinct), rows.shape[1], dtype=torch.float32)
        squares.index_put_((places,), gradient.float(), accumulate=True).square_()
        values = rows.new_empty(squares.shape).index_copy_(0, places, rows)
        for use in self._finder.uses(operand):
            self._add(use.matrix, values, squares.sum(1), squares.sum(0))

    def _add(self, matrix: int, values: Tensor, by_row: Tensor, by_column: Tensor) -> None:
        unit, sums = self._units[self._owners[matrix]], self.sums[self._owners[matrix]]
        cumulative = (by_row * torch.linalg.vector_norm(values, dim=1).float().square()).double().cumsum(0)
        if not isfinite(fisher := float(cumulative[-1]) / values.shape[1]):
            raise CheckpointError(
                f"The gradient at {unit.names[0]} is not finite, so --size cannot weigh it. `quantkit validate --deep` "
                "finds damaged weights; a float16 model may overflow where bf16 would not."
            )
        sums.fisher += fisher
        if fisher > 0 and len(sums.probed) < _PROBES:
            sums.probed.append(fisher)
            # Rows are drawn in proportion to their cost, so the plain mean of their relative errors is unbiased.
            steps = (torch.arange(_PROBE_ROWS, device=values.device) + 0.5) / _PROBE_ROWS
            rows = values[torch.searchsorted(cumulative, steps * cumulative[-1])].float()
            importance = by_column / by_column.mean()
            for type, candidate in unit.candidates.items():
                error = 0.0 if candidate.is_exact else _relative_error(candidate.encoding, rows, importance)
                sums.errors[type] += fisher * error


def _unexplained_shares(inputs: Tensor) -> Tensor:
    """Return the share of each column's energy that the first principal components leave, by subspace iteration."""
    if len(inputs) < 8 * _COMPONENTS:  # the components would explain so few tokens by chance
        return inputs.new_ones(inputs.shape[1])
    inputs = inputs[:: max(len(inputs) // (32 * _COMPONENTS), 1) | 1]  # an odd step, so that it meets every position
    normalized = torch.nn.functional.normalize(torch.nn.functional.normalize(inputs, dim=1), dim=0)
    start = normalized[:: len(inputs) // _COMPONENTS][:_COMPONENTS]
    basis = torch.linalg.qr(normalized @ (start @ normalized.T @ normalized).T).Q
    shares: Tensor = (1 - (basis.T @ normalized).square().sum(0)).clamp_min(0)
    return shares


def _relative_error(encoding: Encoding, rows: Tensor, importance: Tensor) -> float:
    """Return the mean over the rows of their squared error, weighted by `importance`, over their mean square."""
    rows = rows.repeat(-(-encoding.multiples[0] // len(rows)), 1)
    shape = len(rows), rows.shape[1]
    parts = {
        key: rows.new_empty(each.shape, dtype=torch_dtype(each.dtype)) for key, each in encoding.parts(shape).items()
    }
    # As in GPTQ's scale search, the importance has a floor, since other text uses other channels.
    statistics = Statistics(float(rows.abs().max()), importance + _LEAST_SHARE * importance.median() + 1e-6, shape)
    encoding.encode(rows, band := Band(encoding, shape, parts), statistics)
    return float((((band.decode() - rows).square_() @ importance) / rows.square().sum(1)).mean())


def measure_costs(
    checkpoint: Checkpoint, units: Sequence[Unit], windows: Tensor, device_name: str, progress: Progress | None
) -> list[Costs | None]:
    """Run some of the calibration `windows` forward and backward through the source.

    A unit that no gradient reaches has no costs: an MTP layer, or the indexer that only picks keys for attention.
    """
    count = min(len(windows), -(-_TOKENS // windows.shape[1]))
    windows = windows[(2 * torch.arange(count) + 1) * len(windows) // (2 * count)]
    meter, generator = _Meter(units), torch.Generator().manual_seed(0)
    with opened_store(device_name) as (_, store):
        store.capacity_bytes = sys.maxsize  # the runner clears the store before each layer
        runner = GradientRunner("the source", checkpoint, store, meter)
        batch_tokens = _BATCH_TOKENS * (2 if runner.grouped_experts else 1)
        batches = torch.split(windows, -(-batch_tokens // windows.shape[1]))
        for done, batch in enumerate(batches):
            if progress:
                progress(done, len(batches))
            runner.backpropagate(batch, generator)
    if progress:
        progress(len(batches), len(batches))
    return [_costs(sums, windows.numel()) for sums in meter.sums]


def _costs(sums: _Sums, tokens: int) -> Costs | None:
    if not sums.probed:
        return None
    return {type: error / sum(sums.probed) * sums.fisher / (2 * tokens) for type, error in sums.errors.items()}
