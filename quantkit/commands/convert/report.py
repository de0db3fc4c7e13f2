"""The report of `convert`: its fields, how the plan and the outcome fill them, and its summary and HTML page."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from quantkit.calibration.report import CalibrationReport
from quantkit.commands import html_page
from quantkit.commands.convert.args import ConvertArgs
from quantkit.commands.convert.plan import Plan
from quantkit.commands.convert.size import describe_shortfall
from quantkit.commands.perplexity.report import PerplexityReport, quality_cells, quality_facts
from quantkit.core.layout import Transfer
from quantkit.core.names import by_reason, listed, some_of
from quantkit.core.reports import FrozenModel, Omitted, omitted, warn_of_dropped
from quantkit.core.sizes import format_count, format_size
from quantkit.executor.devices import Device
from quantkit.executor.outcome import ClusterReport, Outcome, relative_error
from quantkit.executor.output.destination import Destination, free_space_message, has_free_space
from quantkit.executor.tasks import Job, Step
from quantkit.formats import registry
from quantkit.io.files import size_of
from quantkit.io.model_source import describe_merge
from quantkit.io.source import Source


class FileReport(FrozenModel):
    name: str
    bytes: int


class Change(FrozenModel):
    """Totals over the weights that have the same source encoding and the same target encoding."""

    source: str
    target: str
    tensors: int
    parameters: int
    bytes: int
    """Size in the output."""
    copied: bool
    """Whether the values are carried over exactly, with no rounding."""


class ConvertReport(FrozenModel):
    path: str
    """The output's folder, or the GGUF file that llama.cpp is given."""
    format: str
    source_format: str
    engines: list[str]
    """The engines that the format is for, without those that a warning says the output is not for."""
    options: dict[str, Any]
    dry_run: bool
    device: str
    """The device that ran the kernels. In a dry run, the device that was requested."""
    device_name: str | None = None
    kernels: str | None = None
    """Such as "triton", "numba" or "torch", or "numpy" if everything was copied."""
    bytes_in: int
    bytes_out: int
    """The exact size of all output files."""
    seconds: float = 0.0
    resumed_bytes: int = 0
    """The bytes of weights that an interrupted run had already written. 0 in a dry run."""
    parameters: int
    quantized_share: float
    """The fraction of the parameters that are quantized in the output."""
    relative_error: float | None = None
    """‖written − source‖ / ‖source‖ over the weights that were encoded; None in a dry run."""
    tensor_errors: dict[str, float]
    changes: list[Change]
    types: dict[str, str]
    """The type of each tensor or module, as in a recipe. Empty for a format that cannot mix types."""
    size: str | None = None
    """The `--size` that the output keeps."""
    files: list[FileReport]
    kept: list[Omitted]
    """Matrices left unquantized in a quantized output."""
    dropped: list[Omitted]
    """Source tensors and files that the output lacks."""
    cluster: ClusterReport | None = None
    calibration: CalibrationReport | None = None
    check: PerplexityReport | None = None
    """With `--check`, the perplexity of the output against that of the source."""
    notes: list[str]
    warnings: list[str]


class ReleaseReport(FrozenModel):
    """The report of a run with several outputs."""

    ok: bool
    """Whether every output passed `--check`, if that was given."""
    outputs: list[ConvertReport]
    card: str | None = None
    """The path of the model card. None if none was written."""
    dry_run: bool
    seconds: float = 0.0
    warnings: list[str]
    """Those of all the outputs, and of the card."""


def describe_plan(plan: Plan, warnings: list[str]) -> ConvertReport:
    """Build the report of a dry run, which `with_outcome` completes. Raises if the destination may not be written."""
    args, source, checkpoint, layout, jobs = plan.args, plan.source, plan.checkpoint, plan.layout, plan.jobs
    destination = plan.check_destination()
    parameters = sum(weight.parameters for weight in checkpoint.weights.values())
    quantized = sum(each.target.parameters for each in layout.transfers if each.target.encoding.quantized)
    # A file that is copied whole keeps the tensors that its reader dropped, so do not report those as dropped.
    written = {each.source.name for each in layout.transfers} - checkpoint.weights.keys() if checkpoint.dropped else ()
    dropped = [*(each for each in checkpoint.dropped if each.name not in written), *layout.dropped]
    left_behind = source.inventory.left_behind if source.inventory.shards else ()
    files_in = checkpoint.files | source.metadata_files
    return ConvertReport(
        path=str(plan.path),
        format=args.to,
        types=layout.types,
        size=args.target.size and args.target.size.text,
        source_format=checkpoint.format,
        engines=[each for each in args.format.engines if each not in layout.unfit_engines],
        options=layout.options,
        dry_run=True,
        device=",".join(args.devices),
        bytes_in=sum(size_of(file) for file in files_in if file.exists()),
        bytes_out=layout.size,
        parameters=parameters,
        quantized_share=quantized / parameters if parameters else 0.0,
        tensor_errors={},
        changes=_group_changes(layout.transfers, jobs),
        files=[FileReport(name=file.name, bytes=file.size) for file in layout.files],
        kept=omitted(layout.kept),
        dropped=omitted([*dropped, *left_behind]),
        calibration=plan.measurements.smoothed.report if plan.measurements.smoothed else None,
        notes=[
            *describe_merge(source),
            *layout.notes,
            *_size_notes(plan),
            *_smoothing_notes(args, plan),
            *_sink_notes(plan),
            *args.notes,
        ],
        warnings=[
            *checkpoint.warnings,
            *_offline_warnings(source),
            *layout.warnings,
            *(args.recipe.warnings(layout.types) if args.recipe and args.target.takes_recipe else ()),
            *warn_of_dropped(dropped, "Left out"),
            *(f"Left behind {listed(names)}: {reason}." for reason, names in by_reason(left_behind).items()),
            *warnings,
            *destination.warnings,
            *registry.plugin_problems(),
            *(_dry_run_warnings(plan, destination) if args.dry_run else ()),
        ],
    )


def _size_notes(plan: Plan) -> Iterator[str]:
    if not (size := plan.args.target.size):
        return
    if plan.args.dry_run:
        yield f"--size {size.text} can be met. A dry run measures nothing, so the real run will choose other types."
    elif unseen := [
        unit.names[0] for unit, costs in zip(plan.units, plan.measurements.costs, strict=True) if not costs
    ]:
        yield f"No gradient reached {some_of(unseen)}, so the search took each for a sensitive tensor."
    yield from filter(None, [describe_shortfall(size, plan.units, plan.layout)])


def _smoothing_notes(args: ConvertArgs, plan: Plan) -> Iterator[str]:
    if args.corpus or not plan.layout.smoothing:
        return
    if not (smoothed := plan.measurements.smoothed):
        yield "The conversion runs the model on a short text to smooth it. A dry run does not try that."
    elif smoothed.unsmoothed:
        yield f"The inputs of {some_of(smoothed.unsmoothed)} could not be smoothed, so rounding them may lose more."
    if args.ray:
        yield "The smoothing pass runs on this machine, not on the cluster."
    if args.source.stream:
        yield "The smoothing pass fetches the weights too: once if a layer fits in half of --max-memory, or else more."


def _sink_notes(plan: Plan) -> Iterator[str]:
    if plan.args.dry_run and plan.spares_sink_mlps:
        yield "Calibration may leave a few MLPs unquantized, and the output is then larger. A dry run measures nothing."
    elif plan.measurements.sink_mlps and (modules := [name for unit in plan.units for name in unit.names]):
        to = plan.args.format.name
        added = sum(u.candidates[u.largest_type].nbytes - u.candidates[u.smallest_type].nbytes for u in plan.units)
        yield (
            f"Left unquantized, for {format_size(added)} more: {some_of(modules)}. These MLPs add or cancel massive "
            f"activations, and amplify the rounding of their inputs. -o '{to}.types=re:.*={to}' quantizes them too."
        )


def _offline_warnings(source: Source) -> Iterator[str]:
    for each, files in ((source, "side files"), (source.adapter, "adapter's side files")):
        if each and each.offline and each.inventory.shards:
            names = ", ".join(each.inventory.side_files) or "none"
            yield f"Without the hub, the {files} are those that the cache has: {names}. The hub may have more."


def _dry_run_warnings(plan: Plan, destination: Destination) -> Iterator[str]:
    """Warn of requantization and of too little free space. A real run measures the first and refuses the second."""
    if _requantized_names(plan.jobs):
        yield _requantization_warning("")
    if not has_free_space(destination, plan.layout.size):
        yield free_space_message(destination, plan.layout.size)


def with_outcome(report: ConvertReport, jobs: Sequence[Job], outcome: Outcome) -> ConvertReport:
    warnings = list(report.warnings)
    if added := relative_error(outcome.errors[name] for name in _requantized_names(jobs)):
        warnings.append(_requantization_warning(f", adding {added:.2%} relative error to what they had"))
    update = {
        "dry_run": False,
        "device": outcome.device.name,
        "device_name": outcome.device.description,
        "kernels": _kernel_names(jobs, outcome.device),
        "cluster": outcome.cluster,
        "resumed_bytes": outcome.resumed_bytes,
        "relative_error": relative_error(outcome.errors.values()),
        "tensor_errors": {name: relative_error([error]) for name, error in outcome.errors.items()},
        "warnings": [*warnings, *outcome.warnings],
    }
    return report.model_copy(update=update)


def _kernel_names(jobs: Iterable[Job], device: Device) -> str:
    if device.name != "cpu":
        return device.kernels
    names = set()
    for job in (job for job in jobs if job.step != Step.COPY):
        encodings = [each.encoding for each in (job.source, job.target) if each.encoding.quantized]
        names |= {"numba"} if job.compiled_speed else {each.cpu_kernels for each in encodings} or {"torch"}
    return " and ".join(sorted(names)) or "numpy"


def _requantized_names(jobs: Iterable[Job]) -> list[str]:
    return [job.source.name for job in jobs if job.quantizes and job.source.encoding.quantized]


def _requantization_warning(added_error: str) -> str:
    return (
        f"This requantizes weights that were already rounded{added_error}. "
        "Converting from the original unquantized model is more accurate."
    )


def _group_changes(transfers: Iterable[Transfer], jobs: Iterable[Job]) -> list[Change]:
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


def conversion_facts(report: ConvertReport) -> html_page.Facts:
    exact = f" ({report.bytes_out:,} bytes in {len(report.files)} file{'s' * (len(report.files) > 1)})"
    facts = [
        ("size", f"{format_size(report.bytes_in)} -> {format_size(report.bytes_out)}{exact}"),
        ("quantized", f"{report.quantized_share:.1%} of {format_count(report.parameters)} parameters"),
    ]
    if report.resumed_bytes:
        share = f"{report.resumed_bytes / report.bytes_out:.0%} of the output"
        facts.append(("resumed", f"{format_size(report.resumed_bytes)} from an earlier run, {share}"))
    if report.relative_error is not None:
        rate = "for the rest" if report.resumed_bytes else f"{format_size(report.bytes_in / report.seconds)}/s"
        rate = "with the check" if report.check else rate
        facts += [
            ("time", f"{report.seconds:.1f} s, {rate}"),
            ("device", f"{html_page.device_label(report.device, report.device_name)}, {report.kernels} kernels"),
            ("error", f"{report.relative_error:.3%} of the encoded weights" if report.relative_error else "none"),
        ]
    if cluster := report.cluster:
        nodes, workers = cluster.nodes, cluster.workers
        facts.append(("cluster", f"{workers} worker{'s' * (workers != 1)} on {nodes} node{'s' * (nodes != 1)}"))
    if done := report.calibration:
        counts = {"weights": done.calibrated, "smoothed": done.smoothed, "static scales": done.static_scales}
        what = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
        facts.append(
            ("calibrated", f"{what}, on {done.windows:,} window{'s' * (done.windows > 1)} of {done.context:,}")
        )
    if report.relative_error:
        worst = max(report.tensor_errors, key=report.tensor_errors.__getitem__)
        facts.append(("worst", f"{report.tensor_errors[worst]:.3%} in {worst}"))
    return facts


def release_table(outputs: Sequence[ConvertReport]) -> list[list[str]]:
    """Return a header, and a row for each output. The first two columns are text."""
    rows = [
        {
            "output": Path(each.path).name,
            "format": f"{each.format}, mixed" if each.size else each.format,
            "size": format_size(each.bytes_out),
            "bits per weight": f"{8 * each.bytes_out / sum(change.parameters for change in each.changes):.2f}",
        }
        | quality_cells(each.check)
        for each in outputs
    ]
    return html_page.with_header(rows)


def render_page(report: ConvertReport | ReleaseReport, name: str) -> str:
    if isinstance(report, ReleaseReport):
        header, *rows = release_table(report.outputs)
        return html_page.render(
            f"{name}: {len(rows)} outputs{' (dry run)' if report.dry_run else ''}",
            html_page.table_section("Outputs", header, rows, text_columns=2, wide=True),
            *(part for each in report.outputs for part in html_page.type_sections(each.types, Path(each.path).name)),
            html_page.notes_section(report.warnings),
        )
    changes = [(c.source, c.target, *html_page.size_cells(c.tensors, c.parameters, c.bytes)) for c in report.changes]
    return html_page.render(
        f"{name}: {report.source_format} → {report.format}{' (dry run)' if report.dry_run else ''}",
        html_page.facts_section("Conversion", conversion_facts(report)),
        html_page.facts_section("Quality", quality_facts(report.check)) if report.check else "",
        html_page.sizes_section([(report.source_format, report.bytes_in), (report.format, report.bytes_out)]),
        html_page.table_section("Encodings", ("from", "to", "tensors", "parameters", "size"), changes, text_columns=2),
        *html_page.type_sections(report.types, Path(report.path).name),
        *html_page.error_sections(report.tensor_errors),
        html_page.notes_section([*report.warnings, *report.notes]),
    )
