"""`--deep`: decode every weight in fixed memory, to find NaN, infinity, zero scales, empty matrices and untrue ties."""

from collections.abc import Iterator
from math import isfinite, isnan, nan

from quantkit.architectures.roles import Role, is_matrix, role_of
from quantkit.commands.checks.head import head_differs, tied_pair
from quantkit.core.checkpoint import Checkpoint, Weight
from quantkit.core.dtypes import FLOATS
from quantkit.core.errors import Finding
from quantkit.executor.devices import Device
from quantkit.executor.encoder import BandBuffer
from quantkit.executor.finite import all_finite, may_be_infinite, not_finite_error
from quantkit.executor.outcome import Progress, relative_error
from quantkit.executor.scan import flat_values, measure_error_sums, scan_weights
from quantkit.executor.tasks import Task, plan_comparisons
from quantkit.executor.zero_scales import find_zero_scale, has_zero

_MAX_ROUNDING_ERROR = 0.1
"""The largest relative error between an embedding and a tied head that is only a copy of it in another encoding."""


def check_values(
    checkpoint: Checkpoint, device: Device, budget_bytes: int, progress: Progress | None
) -> Iterator[Finding]:
    weights = [w for w in checkpoint.weights.values() if w.encoding.value_dtype in (None, *FLOATS, "F64")]
    jobs = plan_comparisons((w, w) for w in weights)
    with_zero_scales: dict[int, Weight] = {}

    def measure(task: Task, buffer: BandBuffer) -> float:
        [placed] = buffer.place(task.source)
        low, high = flat_values(buffer.load(placed)).aminmax()
        scales = buffer.scales_on_host(placed)
        if any(has_zero(*each) for each in scales):
            with_zero_scales[id(task.job)] = task.job.source
        return float(high.abs().maximum(low.abs())) if all(all_finite(*each) for each in scales) else nan

    absmax = scan_weights(jobs, measure, device, budget_bytes, progress)
    yield from filter(None, map(find_zero_scale, with_zero_scales.values()))
    finite = {name: all(map(isfinite, bands)) for name, bands in absmax.items()}
    for weight in (weight for weight in weights if weight.name in absmax):
        if any(map(isnan, absmax[weight.name])) or not (finite[weight.name] or may_be_infinite(weight.name)):
            yield from not_finite_error(weight.name).findings
        elif not any(absmax[weight.name]) and is_matrix(weight) and role_of(weight) != Role.EXPERT:
            message = f"{weight.name} is all zeros, as in a file that was never filled."
            yield Finding("all-zero", weight.name, message, "Unless that is intended, export it again.", "warning")
    if (pair := tied_pair(checkpoint)) and all(finite.get(weight.name) for weight in pair):
        yield from _compare_head(*pair, device, budget_bytes)


def _compare_head(embedding: Weight, head: Weight, device: Device, budget_bytes: int) -> Iterator[Finding]:
    errors = measure_error_sums(plan_comparisons([(embedding, head)]), ("the model",) * 2, device, budget_bytes, None)
    if relative_error(errors.values()) > (0 if embedding.encoding == head.encoding else _MAX_ROUNDING_ERROR):
        yield head_differs(embedding, head)
