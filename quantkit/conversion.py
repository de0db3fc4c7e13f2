"""`convert`: open, plan, execute, check, publish."""

import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from quantkit import page, vetting
from quantkit.engine.destination import as_place
from quantkit.engine.devices import check_device_names
from quantkit.engine.fingerprint import take_fingerprint
from quantkit.engine.outcome import Progress
from quantkit.engine.staging import recover, staged
from quantkit.errors import QualityError, UsageError
from quantkit.evaluation import excess
from quantkit.hub.cache import is_offline
from quantkit.order import Order, as_corpus, as_request, as_tuple
from quantkit.planning import Plan, plan_conversion
from quantkit.reports import ConvertReport
from quantkit.sizes import parse_limit
from quantkit.source import hub_address, reach
from quantkit.summary import as_dry_run, describe_plan, with_outcome


def convert(
    src: str | os.PathLike[str],
    dst: str | os.PathLike[str],
    to: str,
    *,
    options: Mapping[str, object] | None = None,
    skip: Iterable[str] = (),
    device: str = "auto",
    ray: str | None = None,
    stream: bool = False,
    revision: str | None = None,
    token: str | None = None,
    max_memory: int | str | None = None,
    max_shard_size: int | str | None = None,
    imatrix: str | os.PathLike[str] | None = None,
    calibrate: str | os.PathLike[str] | None = None,
    calibration_windows: int | None = None,
    calibration_context: int | None = None,
    dry_run: bool = False,
    overwrite: bool = False,
    allow: Iterable[str] = (),
    check: bool = False,
    text: str | os.PathLike[str] | None = None,
    context: int | None = None,
    windows: int | None = None,
    max_increase: float | None = None,
    html: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
    check_progress: Progress | None = None,
) -> ConvertReport:
    """Write the checkpoint `src`, a folder, file or hub id, to `dst` in the format `to`.

    `device` may list GPUs, as "cuda:0,cuda:1". `ray` is a cluster's address, or "local".
    With `stream`, a hub id's weights are fetched as they are needed and never stored.
    `max_memory` bounds the buffers on the host and on the GPU, by default to 2GB; no byte depends on it.
    `calibrate` is a file of text or chats, against whose activations the weights are then rounded.
    Raises a `QuantkitError`, and leaves `dst` as it was, if the result would not be sound.
    With `check`, that includes a perplexity on `text` more than `max_increase` percent above the source's.
    `allow` names the codes of `validate`'s errors that are to be let through.
    After a kill, an interrupt or a failed write, the same call continues from what is safely on disk.
    """
    started = time.perf_counter()
    corpus = as_corpus(calibrate, calibration_windows, calibration_context)
    format, request = as_request(to, options, skip, max_shard_size, imatrix, corpus)
    limit = parse_limit(max_memory, "--max-memory")
    order = Order(format, request, check_device_names(device), limit, overwrite, as_tuple(allow), corpus)
    order = order.with_check(check, text, context, windows, max_increase).placed(ray, stream)
    page_path, place = page.check_path(html), as_place(dst)

    recovered = [] if dry_run else recover(place)  # first, since `dst` may lie inside the source
    _check_reach(order, src, revision, stream, dry_run)
    with reach(src, revision, token, download=not (dry_run or stream), to_copy=not dry_run) as source:
        plan = plan_conversion(order, source, place)
        report = _describe(order, plan, recovered, dry_run)
        report = source.retold(report if dry_run else _write(order, plan, report, progress, check_progress))
    report = report.model_copy(update={"seconds": time.perf_counter() - started})
    return _conclude(report, str(src), page_path, None if format.suffix else place)


def _check_reach(order: Order, src: str | os.PathLike[str], revision: str | None, stream: bool, dry_run: bool) -> None:
    on_hub = hub_address(src, revision)
    if stream and not on_hub:
        raise UsageError(f"--stream is for a hub id, and {src} is a path here. Leave it out.")
    if order.ray and on_hub and not (stream or dry_run or is_offline()):
        from quantkit.cluster.dispatch import check_before_download  # brings in numpy

        check_before_download(order.ray, order.devices[0])


def _describe(order: Order, plan: Plan, warnings: list[str], dry_run: bool) -> ConvertReport:
    """The report as far as it is known beforehand. Refuses what would fail only after the work."""
    destination = plan.check_destination()
    device, warnings = ",".join(order.devices), [*warnings, *destination.warnings]
    report = describe_plan(plan.source, plan.checkpoint, plan.layout, plan.jobs, order.to, device, warnings)
    report.notes.extend(order.notes)
    if order.trial:
        from quantkit import checking  # brings in torch and transformers

        checking.check_source(plan.checkpoint, order.trial)
    return as_dry_run(report, plan.jobs, destination) if dry_run else report


def _write(
    order: Order, plan: Plan, report: ConvertReport, progress: Progress | None, check_progress: Progress | None
) -> ConvertReport:
    from quantkit.cluster.dispatch import execute_on_cluster
    from quantkit.engine.execute import execute  # both bring in numpy, which planning does without

    source, stamps, checkpoint, layout, jobs, check_destination = plan
    calibrator = None
    if order.corpus:
        from quantkit.calibration.calibrator import Calibrator  # brings in torch and transformers

        calibrator = Calibrator(checkpoint, layout, jobs, order.corpus, order.max_memory)
    fingerprint = take_fingerprint(source, stamps, checkpoint, order.to, order.request, layout.files, jobs)
    with staged(check_destination, layout.files, jobs, fingerprint) as stage:
        if order.ray:
            device, budget_bytes = order.devices[0], order.budget_bytes
            outcome = execute_on_cluster(order.ray, jobs, layout.files, stage, device, budget_bytes, progress)
        else:
            prelude = calibrator.run if calibrator else None
            outcome = execute(jobs, stage.locate, stage.ledger, order.devices, order.budget_bytes, progress, prelude)
        report = with_outcome(calibrator.added_to(report) if calibrator else report, jobs, outcome)
        stage.check_intact()  # or validation would blame the output
        with vetting.opened_output(layout.files, stage.locate, bool(order.format.suffix), order.allow) as output:
            report.warnings.extend(output.warnings)
            if order.trial:
                from quantkit import checking

                report = checking.check_output(report, checkpoint, output, order.trial, check_progress)
        if report.check is None or report.check.passed:
            stage.publish()
    report.warnings.extend(stage.warnings)
    return report


def _conclude(report: ConvertReport, src: str, page_path: Path | None, folder: Path | None) -> ConvertReport:
    """Write the page, and raise if the check failed. `folder` is the destination, if the output is all of it."""
    failed = report.check if report.check and not report.check.passed else None
    if page_path:
        if (report.dry_run or failed) and folder and page_path.is_relative_to(folder):
            report.warnings.append(f"{page_path} was not written, since it would be alone in the destination.")
        else:
            page.write(page_path, page.of_conversion(report, src))
    if failed:
        raise QualityError(f"{excess(failed)}. Nothing was published. Raise the limit, or use --skip.", report)
    return report
