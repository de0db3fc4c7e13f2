"""`convert`: open, plan, execute, check, publish."""

import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from quantkit import page, vetting
from quantkit.engine.destination import as_place
from quantkit.engine.devices import check_device_name
from quantkit.engine.fingerprint import take_fingerprint
from quantkit.engine.outcome import Progress
from quantkit.engine.staging import recover, staged
from quantkit.errors import QualityError
from quantkit.evaluation import excess
from quantkit.order import Order, as_corpus, as_request, as_size, as_tuple
from quantkit.planning import Plan, plan_conversion
from quantkit.reports import ConvertReport
from quantkit.source import resolve
from quantkit.summary import as_dry_run, describe_plan, with_outcome


def convert(
    src: str | os.PathLike[str],
    dst: str | os.PathLike[str],
    to: str,
    *,
    options: Mapping[str, object] | None = None,
    skip: Iterable[str] = (),
    device: str = "auto",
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
    limit = as_size(max_memory, "--max-memory")
    order = Order(format, request, check_device_name(device), limit, overwrite, as_tuple(allow), corpus)
    order = order.with_check(check, text, context, windows, max_increase)
    page_path, place = page.check_path(html), as_place(dst)

    recovered = [] if dry_run else recover(place)  # first, since `dst` may lie inside the source
    plan = plan_conversion(order, resolve(src), place)
    destination = plan.check_destination()
    warnings = [*recovered, *destination.warnings]
    report = describe_plan(plan.source, plan.checkpoint, plan.layout, plan.jobs, order.to, order.device, warnings)
    if order.trial:
        from quantkit import checking  # brings in torch and transformers

        checking.check_source(plan.checkpoint, order.trial)
    report = (
        as_dry_run(report, plan.jobs, destination) if dry_run else _write(order, plan, report, progress, check_progress)
    )
    report = report.model_copy(update={"seconds": time.perf_counter() - started})
    return _conclude(report, str(src), page_path, None if format.suffix else place)


def _write(
    order: Order, plan: Plan, report: ConvertReport, progress: Progress | None, check_progress: Progress | None
) -> ConvertReport:
    from quantkit.engine.execute import execute  # brings in numpy, which planning does without

    source, stamps, checkpoint, layout, jobs, check_destination = plan
    calibrator = None
    if order.corpus:
        from quantkit.calibration.calibrator import Calibrator  # brings in torch and transformers

        calibrator = Calibrator(checkpoint, layout, jobs, order.corpus, order.max_memory)
    fingerprint = take_fingerprint(source, stamps, checkpoint, order.to, order.request, layout.files, jobs)
    with staged(check_destination, layout.files, jobs, fingerprint) as stage:
        prelude = calibrator.run if calibrator else None
        outcome = execute(jobs, stage.locate, stage.ledger, order.device, order.budget_bytes, progress, prelude)
        report = with_outcome(calibrator.added_to(report) if calibrator else report, jobs, outcome)
        stage.check_intact()  # or validation would blame the output
        with vetting.opened_output(layout.files, stage.locate, bool(order.format.suffix), order.allow) as output:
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
