"""`convert`: open, plan, execute, check, publish."""

import os
import time
from collections.abc import Iterable, Mapping

from quantkit.commands import html_page
from quantkit.commands.convert import execute
from quantkit.commands.convert.args import ConvertArgs, SourceArgs, as_corpus, as_request, as_tuple
from quantkit.commands.convert.plan import plan_conversion
from quantkit.commands.convert.report import ConvertReport
from quantkit.core.sizes import parse_limit
from quantkit.executor.devices import check_device_names
from quantkit.executor.outcome import Progress
from quantkit.executor.output.destination import resolve_destination
from quantkit.executor.output.staging import recover


def carry_out(args: ConvertArgs, progress: Progress | None, check_progress: Progress | None) -> ConvertReport:
    recovered = (
        [] if args.dry_run else recover(args.destination)
    )  # first, since the destination may lie inside the source
    with execute.reached_source(args) as source:
        plan = plan_conversion(args, source)
        report = execute.describe(args, plan, recovered)
        if args.dry_run:
            return source.with_hub_paths(report)
        calibrator = execute.calibrator_for(args, plan)
        with execute.staged_output(args, plan) as stage:
            report = execute.execute(args, plan, calibrator, stage, report, progress)
            report = execute.check(args, plan, stage, report, check_progress)
            if report.check is None or report.check.passed:
                stage.publish()
        report.warnings.extend(stage.warnings)
        return source.with_hub_paths(report)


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
    args = ConvertArgs(
        origin=SourceArgs(src, revision, token, stream),
        destination=resolve_destination(dst),
        format=format,
        request=request,
        max_memory=parse_limit(max_memory, "--max-memory"),
        devices=check_device_names(device),
        corpus=corpus,
        allow=as_tuple(allow),
        overwrite=overwrite,
        dry_run=dry_run,
        page=html_page.check_path(html),
    )
    args = args.with_check(check, text, context, windows, max_increase).placed(ray)
    report = carry_out(args, progress, check_progress)
    return execute.conclude(args, report.model_copy(update={"seconds": time.perf_counter() - started}))
