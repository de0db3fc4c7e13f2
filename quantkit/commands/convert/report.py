"""Puts a conversion's plan and outcome into its report."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from quantkit.commands.reports import Change, ConvertReport, FileReport, Omitted
from quantkit.core import plugins
from quantkit.core.checkpoint import Checkpoint, Omission
from quantkit.core.layout import Layout, Transfer
from quantkit.core.names import by_reason, listed, some_of
from quantkit.executor.devices import Device
from quantkit.executor.outcome import Outcome, relative_error
from quantkit.executor.output.destination import Destination
from quantkit.executor.output.free_space import has_room, space_needed
from quantkit.executor.tasks import Job, Step
from quantkit.io.files import size_of
from quantkit.io.source import Source


def describe_plan(
    source: Source,
    checkpoint: Checkpoint,
    layout: Layout,
    jobs: Sequence[Job],
    to: str,
    device: str,
    warnings: list[str],
) -> ConvertReport:
    parameters = sum(weight.parameters for weight in checkpoint.weights.values())
    quantized = sum(each.target.parameters for each in layout.transfers if each.target.encoding.quantized)
    # A copy of a whole file has what its reader drops.
    written = {each.source.name for each in layout.transfers} - checkpoint.weights.keys() if checkpoint.dropped else ()
    dropped = [*(each for each in checkpoint.dropped if each.name not in written), *layout.dropped]
    left_behind = source.inventory.left_behind if source.inventory.shards else ()
    files_in = checkpoint.files | source.descriptions
    return ConvertReport(
        format=to,
        source_format=checkpoint.format,
        options=layout.options,
        dry_run=True,
        device=device,
        device_name=None,
        kernels=None,
        bytes_in=sum(size_of(file) for file in files_in if file.exists()),
        bytes_out=layout.size,
        seconds=0.0,
        resumed_bytes=0,
        parameters=parameters,
        quantized_share=quantized / parameters if parameters else 0.0,
        relative_error=None,
        tensor_errors={},
        changes=_changes(layout.transfers, jobs),
        files=[FileReport(name=file.name, bytes=file.size) for file in layout.files],
        kept=omitted(layout.kept),
        dropped=omitted([*dropped, *left_behind]),
        notes=layout.notes,
        warnings=[
            *checkpoint.warnings,
            *_offline_warnings(source),
            *layout.warnings,
            *warn_of_dropped(dropped, "Left out"),
            *(f"Left behind {listed(names)}: {reason}." for reason, names in by_reason(left_behind).items()),
            *warnings,
            *plugins.problems(),
        ],
    )


def _offline_warnings(source: Source) -> Iterator[str]:
    if source.offline and source.inventory.shards:
        names = ", ".join(source.inventory.side_files) or "none"
        yield f"HF_HUB_OFFLINE is set, so the side files are those that the cache has: {names}. The hub may have more."


def as_dry_run(report: ConvertReport, jobs: Sequence[Job], destination: Destination) -> ConvertReport:
    """Add what a real run would find out for itself."""
    warnings = list(report.warnings)
    if _rounded_again(jobs):
        warnings.append(_rounds_again(""))
    if not has_room(destination, report.bytes_out):
        warnings.append(space_needed(destination, report.bytes_out))
    return report.model_copy(update={"warnings": warnings})


def with_outcome(report: ConvertReport, jobs: Sequence[Job], outcome: Outcome) -> ConvertReport:
    warnings = list(report.warnings)
    if added := relative_error(outcome.errors[name] for name in _rounded_again(jobs)):
        warnings.append(_rounds_again(f", adding {added:.2%} relative error to what they had"))
    update = {
        "dry_run": False,
        "device": outcome.device.name,
        "device_name": outcome.device.description,
        "kernels": _kernels(jobs, outcome.device),
        "cluster": outcome.cluster,
        "resumed_bytes": outcome.resumed_bytes,
        "relative_error": relative_error(outcome.errors.values()),
        "tensor_errors": {name: relative_error([error]) for name, error in outcome.errors.items()},
        "warnings": [*warnings, *outcome.warnings],
    }
    return report.model_copy(update=update)


def _kernels(jobs: Iterable[Job], device: Device) -> str:
    encodings = {weight.encoding for job in jobs for weight in (job.source, job.target) if weight.encoding.quantized}
    names = {encoding.cpu_kernels for encoding in encodings} if device.name == "cpu" else ()
    return " and ".join(sorted(names)) or device.kernels


def omitted(omissions: Iterable[Omission]) -> list[Omitted]:
    return [Omitted(name=name, reason=reason) for name, reason in omissions]


def warn_of_dropped(dropped: Iterable[Omission], verb: str) -> Iterator[str]:
    return (f"{verb} {some_of(names)}: {reason}." for reason, names in by_reason(dropped).items())


def _rounded_again(jobs: Iterable[Job]) -> list[str]:
    return [job.source.name for job in jobs if job.quantizes and job.source.encoding.quantized]


def _rounds_again(figure: str) -> str:
    return (
        f"This requantizes weights that were already rounded{figure}. "
        "Converting from the original unquantized model is more accurate."
    )


def _changes(transfers: Iterable[Transfer], jobs: Iterable[Job]) -> list[Change]:
    encoded = {job.source.name for job in jobs if job.step == Step.ENCODE and not job.lossless}
    groups = defaultdict(list)
    for source, target, *_ in transfers:
        groups[source.encoding.label, target.encoding.label, source.name not in encoded].append(target)
    changes = [
        Change(
            source=source,
            target=target,
            tensors=len(weights),
            parameters=sum(weight.parameters for weight in weights),
            bytes=sum(weight.nbytes for weight in weights),
            copied=copied,
        )
        for (source, target, copied), weights in groups.items()
    ]
    return sorted(changes, key=lambda change: -change.parameters)
