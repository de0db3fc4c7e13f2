"""`diff`: measure the error between two checkpoints in any formats, tensor by tensor."""

import os
import time
from math import prod

from quantkit.architectures.embeddings import ties_embeddings
from quantkit.architectures.experts import find_stacks
from quantkit.architectures.roles import Role, role_of
from quantkit.commands import html_page
from quantkit.commands.transform import transform
from quantkit.core.checkpoint import Checkpoint, Weight
from quantkit.core.errors import CheckpointError
from quantkit.core.names import natural_key, some_of, without_wrappers
from quantkit.core.reports import FrozenModel
from quantkit.core.sizes import format_size, parse_max_memory
from quantkit.encodings.dense import dense_weight
from quantkit.executor.devices import check_device_name, open_device
from quantkit.executor.outcome import Progress, relative_error
from quantkit.executor.tasks import plan_comparisons
from quantkit.formats import registry
from quantkit.io.model_source import open_model


class TensorDifference(FrozenModel):
    name: str
    relative_error: float
    parameters: int
    encoding_a: str
    encoding_b: str


class DiffSide(FrozenModel):
    name: str
    format: str
    bytes: int
    """Size of the weights and their scales."""
    parameters: int
    only_here: list[str]


class DiffReport(FrozenModel):
    relative_error: float
    """‖B − A‖ / ‖A‖ over all the tensors compared."""
    changed_relative_error: float
    """The same ratio over only the tensors that differ, which is the error that `convert` reports."""
    tensors: list[TensorDifference]
    """Sorted with the largest error first."""
    a: DiffSide
    b: DiffSide
    different_shapes: list[str]
    device: str
    seconds: float
    warnings: list[str]


def diff(
    a: str | os.PathLike[str],
    b: str | os.PathLike[str],
    *,
    device: str = "auto",
    max_memory: int | str | None = None,
    token: str | None = None,
    html: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
) -> DiffReport:
    """Decode every tensor that both checkpoints have, and report its relative error ‖b − a‖ / ‖a‖, worst first.

    To choose the revision of a hub model, put it in the id, as in "owner/model@v2".
    """
    started = time.perf_counter()
    budget_bytes = parse_max_memory(max_memory)
    device = check_device_name(device)
    page_path = html_page.check_path(html)
    (first, fetching_a), (second, fetching_b) = _open(a, token), _open(b, token)
    ours, theirs = _comparable_weights(first, second), _comparable_weights(second, first)
    shared = sorted(ours.keys() & theirs.keys(), key=natural_key)
    pairs = [(ours[name], theirs[name]) for name in shared if ours[name].shape == theirs[name].shape]
    if not pairs:
        raise CheckpointError(f"{a} and {b} have no tensor with the same name and shape. Are they the same model?")

    from quantkit.executor.scan import measure_error_sums  # imports torch

    opened = open_device(device)
    errors = measure_error_sums(plan_comparisons(pairs), (str(a), str(b)), opened, budget_bytes, progress)
    tensors = [
        TensorDifference(
            name=one.name,
            relative_error=relative_error([errors[one.name]]),
            parameters=one.parameters,
            encoding_a=one.encoding.label,
            encoding_b=other.encoding.label,
        )
        for one, other in pairs
    ]
    sides = _describe_side(str(a), first, ours, theirs), _describe_side(str(b), second, theirs, ours)
    reshaped = [ours[name].name for name in shared if ours[name].shape != theirs[name].shape]
    warnings = [f"Not compared, since only {s.name} has it: {some_of(s.only_here)}." for s in sides if s.only_here]
    if reshaped:
        warnings.append(f"Not compared, since the shapes differ: {some_of(reshaped)}.")
    report = DiffReport(
        relative_error=relative_error(errors.values()),
        changed_relative_error=relative_error(error for error in errors.values() if error.squared_error),
        tensors=sorted(tensors, key=lambda tensor: -tensor.relative_error),
        a=sides[0],
        b=sides[1],
        different_shapes=reshaped,
        device=opened.name,
        seconds=time.perf_counter() - started,
        warnings=[*dict.fromkeys([*fetching_a, *fetching_b]), *warnings, *filter(None, [opened.warning])],
    )
    if page_path:
        html_page.write(page_path, _render_page(report))
    return report


def _open(src: str | os.PathLike[str], token: str | None) -> tuple[Checkpoint, tuple[str, ...]]:
    """Return the repaired checkpoint and the warnings about fetching it. Repairs do not matter to a comparison."""
    with open_model(src, None, token, None, download=True) as source:
        return transform(registry.open_checkpoint(source), source), source.warnings


def _comparable_weights(checkpoint: Checkpoint, other: Checkpoint) -> dict[str, Weight]:
    """Return the weights and calibrated scales, unwrapped by names that can be matched with those of `other`.

    Stacked experts are split unless `other` stacks them alike. A tied embedding is also listed as `other`'s head.
    """
    scales = checkpoint.calibrated_scales
    weights = {name: dense_weight(name, scale.reshaped((prod(scale.shape),))) for name, scale in scales.items()}
    weights |= checkpoint.weights
    for stacks in find_stacks(checkpoint.weights):
        counterpart = other.weights.get(stacks.weights[0].name)
        if counterpart is None or counterpart.shape != stacks.weights[0].shape:
            stacks.split_in(weights)
    if ties_embeddings(checkpoint.config, weights):
        embeddings = [weight for weight in weights.values() if role_of(weight) == Role.EMBEDDING]
        for head in (weight for weight in other.weights.values() if role_of(weight) == Role.HEAD):
            if embedding := next((each for each in embeddings if each.shape == head.shape), None):
                weights.setdefault(head.name, embedding._replace(name=head.name))
    unwrapped = {without_wrappers(name): weight for name, weight in weights.items()}
    return unwrapped if len(unwrapped) == len(weights) else weights


def _describe_side(name: str, checkpoint: Checkpoint, ours: dict[str, Weight], theirs: dict[str, Weight]) -> DiffSide:
    weights = checkpoint.weights.values()
    return DiffSide(
        name=name,
        format=checkpoint.format,
        bytes=sum(weight.nbytes for weight in weights),
        parameters=sum(weight.parameters for weight in weights),
        only_here=sorted((ours[name].name for name in ours.keys() - theirs.keys()), key=natural_key),
    )


def diff_facts(report: DiffReport) -> html_page.Facts:
    changed = sum(tensor.relative_error > 0 for tensor in report.tensors)
    facts = [
        (label, f"{side.name} ({side.format}, {format_size(side.bytes)})")
        for label, side in (("A", report.a), ("B", report.b))
    ]
    facts.append(("tensors", f"{len(report.tensors):,} compared, {changed:,} differ"))
    errors = f"{report.relative_error:.3%} overall, {report.changed_relative_error:.3%} in those that differ"
    return [*facts, ("error", errors if changed else "none")]


def _render_page(report: DiffReport) -> str:
    return html_page.render(
        f"{report.b.name} against {report.a.name}",
        html_page.facts_section("Difference", diff_facts(report)),
        html_page.sizes_section([(f"A, {report.a.format}", report.a.bytes), (f"B, {report.b.format}", report.b.bytes)]),
        *html_page.error_sections({tensor.name: tensor.relative_error for tensor in report.tensors}),
        html_page.notes_section(report.warnings),
    )
