"""`--deep`: decode every weight in fixed memory, to find NaN, infinity, all-zero matrices and tied-head mismatches."""

from collections.abc import Iterator
from math import isfinite, isnan

from quantkit.architectures.roles import Role, is_matrix, role_of
from quantkit.commands.validate.checks.head import head_differs, tied_pair
from quantkit.core.checkpoint import Checkpoint, Weight
from quantkit.core.dtypes import FLOATS
from quantkit.core.errors import Finding
from quantkit.executor.devices import Device
from quantkit.executor.encoder import BandBuffer
from quantkit.executor.finite import may_be_infinite, not_finite_error
from quantkit.executor.outcome import Progress, relative_error
from quantkit.executor.scan import flat_values, measure_error_sums, scan_weights
from quantkit.executor.tasks import Task, plan_comparisons

_MAX_ROUNDING_ERROR = 0.1
"""The largest relative error between an embedding and a tied head that is only a copy of it in another encoding."""


def check_values(
    checkpoint: Checkpoint, device: Device, budget_bytes: int, progress: Progress | None
) -> Iterator[Finding]:
    weights = [w for w in checkpoint.weights.values() if w.encoding.value_dtype in (None, *FLOATS, "F64")]
    absmax = scan_weights(plan_comparisons((w, w) for w in weights), _band_absmax, device, budget_bytes, progress)
    finite = {name: all(map(isfinite, bands)) for name, bands in absmax.items()}
    for weight in (weight for weight in weights if weight.name in absmax):
        if any(map(isnan, absmax[weight.name])) or not (finite[weight.name] or may_be_infinite(weight.name)):
            yield from not_finite_error(weight.name).findings
        elif not any(absmax[weight.name]) and is_matrix(weight) and role_of(weight) != Role.EXPERT:
            message = f"{weight.name} is all zeros, as in a file that was never filled."
            yield Finding("all-zero", weight.name, message, "Unless that is intended, export it again.", "warning")
    if (pair := tied_pair(checkpoint)) and all(finite.get(weight.name) for weight in pair):
        yield from _compare_head(*pair, device, budget_bytes)


def _band_absmax(task: Task, buffer: BandBuffer) -> float:
    [placed] = buffer.place(task.source)
    low, high = flat_values(buffer.load(placed)).aminmax()
    return float(high.abs().maximum(low.abs()))


def _compare_head(embedding: Weight, head: Weight, device: Device, budget_bytes: int) -> Iterator[Finding]:
    errors = measure_error_sums(plan_comparisons([(embedding, head)]), ("the model",) * 2, device, budget_bytes, None)
    if relative_error(errors.values()) > (0 if embedding.encoding == head.encoding else _MAX_ROUNDING_ERROR):
        yield head_differs(embedding, head)
