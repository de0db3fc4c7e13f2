"""`--deep`: every weight decoded, in fixed memory."""

from collections.abc import Iterator
from math import isfinite, isnan

from quantkit.architectures.roles import Role, is_matrix, role_of
from quantkit.commands.validate.checks.head import head_differs, tied_pair
from quantkit.core.checkpoint import Checkpoint, Weight
from quantkit.core.dtypes import FLOATS
from quantkit.core.errors import Finding
from quantkit.executor.buffer import BandBuffer
from quantkit.executor.devices import Device
from quantkit.executor.finite import may_be_infinite, not_finite
from quantkit.executor.outcome import Progress, relative_error
from quantkit.executor.scan import flat_values, measure_distances, scan_weights
from quantkit.executor.tasks import Task, plan_comparisons

_ROUNDING = 0.1
"""A head that is the embedding, rounded to another type, stays within this relative error."""


def check_values(
    checkpoint: Checkpoint, device: Device, budget_bytes: int, progress: Progress | None
) -> Iterator[Finding]:
    weights = [w for w in checkpoint.weights.values() if w.encoding.value_dtype in (None, *FLOATS, "F64")]
    largest = scan_weights(plan_comparisons((w, w) for w in weights), _largest, device, budget_bytes, progress)
    finite = {name: all(map(isfinite, bands)) for name, bands in largest.items()}
    for weight in (weight for weight in weights if weight.name in largest):
        if any(map(isnan, largest[weight.name])) or not (finite[weight.name] or may_be_infinite(weight.name)):
            yield from not_finite(weight.name).findings
        elif not any(largest[weight.name]) and is_matrix(weight) and role_of(weight) != Role.EXPERT:
            message = f"{weight.name} is all zeros, as in a file that was never filled."
            yield Finding("all-zero", weight.name, message, "Unless that is meant, export it again.", "warning")
    if (pair := tied_pair(checkpoint)) and all(finite.get(weight.name) for weight in pair):
        yield from _compare_head(*pair, device, budget_bytes)


def _largest(task: Task, buffer: BandBuffer) -> float:
    [placed] = buffer.place(task.source)
    low, high = flat_values(buffer.load(placed)).aminmax()
    return float(high.abs().maximum(low.abs()))


def _compare_head(embedding: Weight, head: Weight, device: Device, budget_bytes: int) -> Iterator[Finding]:
    errors = measure_distances(plan_comparisons([(embedding, head)]), ("the model",) * 2, device, budget_bytes, None)
    if relative_error(errors.values()) > (0 if embedding.encoding == head.encoding else _ROUNDING):
        yield head_differs(embedding, head)
