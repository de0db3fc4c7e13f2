"""How far each of a layer's folds goes, and what that does to its tensors."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from quantkit.calibration.folds import Fold, Norm
from quantkit.calibration.observer import Inputs, Observer
from quantkit.calibration.sampling import MIN_TOKENS
from quantkit.core.checkpoint import Weight
from quantkit.core.dtypes import torch_dtype
from quantkit.encodings.dense import as_values
from quantkit.executor.tasks import Job
from quantkit.runner.model import Runner

_WIDEST = 256.0
"""No channel's size counts for more than this times the median, or for less than its inverse."""


@dataclass
class Folded:
    columns: dict[int, Tensor] = field(default_factory=dict)
    rows: dict[int, Tensor] = field(default_factory=dict)
    """What the columns and the rows of the observer's matrices are multiplied by."""
    vectors: dict[str, Tensor] = field(default_factory=dict)
    """The new values of norms and biases, by name, in their output's dtype."""


def apply_folds(
    folds: Iterable[Fold], runner: Runner, observer: Observer, vector_jobs: Mapping[str, Job], strength: float
) -> Folded:
    folded = Folded()

    def output_dtype(vector: Weight) -> torch.dtype:
        return torch_dtype(str(vector_jobs[vector.name].target.encoding.value_dtype))

    def divide(weight: Weight, divisors: Tensor, shift: float = 0.0) -> tuple[Tensor, Tensor]:
        """The vector's new values, and the divisors that those stand for once they are rounded."""
        dtype = output_dtype(weight)
        old = runner.store.values(weight, torch.float32) + shift
        new = (old / divisors - shift).to(dtype)
        # A value that its type cannot hold, or that would vanish beside the shift, stays as it is.
        exact = old / (new.float() + shift)
        usable = (exact / divisors - 1).abs() < 0.25
        return torch.where(usable | (old == 0), new, (old - shift).to(dtype)), torch.where(usable, exact, 1.0)

    for fold in folds:
        inputs = observer.inputs.get(fold.consumers[0])
        gains, bias = _vectors(fold, runner, observer)
        if not inputs or inputs.tokens < MIN_TOKENS or any(w and w.name not in vector_jobs for w in (gains, bias)):
            continue
        bands = (band for index in fold.consumers for _, band in runner.store.bands(observer.matrices[index]))
        norms = [torch.linalg.vector_norm(as_values(band, runner.dtype), dim=0, dtype=torch.float32) for band in bands]
        divisors = _choose_divisors(fold, inputs, torch.stack(norms).square().sum(0), strength)
        if isinstance(fold.producer, Norm):
            assert gains
            folded.vectors[gains.name], divisors = divide(gains, divisors, fold.producer.shift)
            everywhere = divisors
        else:
            rows = observer.matrices[fold.producer].shape[0]
            everywhere = torch.cat([divisors.new_ones(rows - len(divisors)), divisors])
            folded.rows[fold.producer] = 1 / everywhere
        if bias:
            folded.vectors[bias.name] = (runner.store.values(bias, torch.float32) / everywhere).to(output_dtype(bias))
        folded.columns |= dict.fromkeys(fold.consumers, divisors[fold.channels])
    return folded


def _choose_divisors(fold: Fold, inputs: Inputs, column_squares: Tensor, strength: float) -> Tensor:
    """For each channel, from the sums of squares of its inputs and of the consumers' columns.

    Root mean squares serve better than maxima, which a few tokens decide. Channels below the median count as the
    median: what this text leaves quiet may be loud in another.
    """

    def by_channel(squares: Tensor) -> Tensor:
        sizes = squares.new_zeros(fold.width).scatter_reduce_(0, fold.channels, squares, "amax").sqrt()
        return (sizes / sizes.median().clamp_min(1e-30)).clamp(1 / _WIDEST, _WIDEST)

    return by_channel(inputs.squares).clamp_min(1) ** strength / by_channel(column_squares) ** (1 - strength)


def _vectors(fold: Fold, runner: Runner, observer: Observer) -> tuple[Weight | None, Weight | None]:
    """The producer's gains if it is a norm, and its bias if it has one."""
    if not isinstance(fold.producer, Norm):
        return None, runner.checkpoint.weights.get(f"{observer.matrices[fold.producer].module}.bias")
    gains, bias = (runner.views.get(f"{fold.producer.name}.{leaf}") for leaf in ("weight", "bias"))
    return gains.weights[0] if gains else None, bias.weights[0] if bias else None
