"""`convert`: write a checkpoint in another format. `run` is the pipeline, and each step has a module of its own."""

import os
import time
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from quantkit.commands import html_page
from quantkit.commands.convert.args import (
    ConvertArgs,
    SourceArgs,
    as_tuple,
    is_plain_rounding,
    parse_corpus,
    parse_request,
)
from quantkit.commands.convert.check import check_output
from quantkit.commands.convert.execute import execute, stage_output
from quantkit.commands.convert.measure import measure
from quantkit.commands.convert.open import locate_source, open_checkpoint, preflight
from quantkit.commands.convert.plan import make_plan, try_plan
from quantkit.commands.convert.report import ConvertReport, describe_plan, render_page
from quantkit.commands.perplexity.report import describe_failed_gate
from quantkit.commands.transform import transform
from quantkit.core.errors import QualityError
from quantkit.core.sizes import parse_optional_size
from quantkit.executor.devices import check_device_names
from quantkit.executor.outcome import Progress
from quantkit.executor.output.destination import resolve_destination
from quantkit.executor.output.fingerprint import stamp_source
from quantkit.executor.output.staging import recover


def run(args: ConvertArgs, progress: Progress | None, check_progress: Progress | None) -> ConvertReport:
    # An interrupted publication is rolled back first, because the destination may lie inside the source.
    recovered = [] if args.dry_run else recover(args.destination)
    with locate_source(args) as source:
        stamps = stamp_source(source, args.request.imatrix)
        checkpoint, findings = open_checkpoint(source)  # 1. Open
        checkpoint = preflight(transform(checkpoint), findings, args.allow)  # 2. Transform
        measurements = measure(args, checkpoint, partial(try_plan, args, source, checkpoint))  # 3. Measure
        plan = make_plan(args, source, checkpoint, measurements)  # 4. Plan
        report = describe_plan(args, plan, recovered)
        if not args.dry_run:
            with stage_output(args, plan, stamps) as stage:
                report = execute(args, plan, stage, report, progress)  # 5. Execute
                report = check_output(args, plan, stage, report, check_progress)  # 6. Check
                if report.check is None or report.check.passed:
                    stage.publish()  # 7. Publish
            report.warnings.extend(stage.warnings)
        return source.with_hub_paths(report)


def convert(
    src: str | os.PathLike[str],
    dst: str | os.PathLike[str],
    to: str,
    *,
    options: Mapping[str, object] | None = None,
    skip: Iterable[str] = (),
    include: Iterable[str] = (),
    device: str = "auto",
    ray: str | None = None,
    stream: bool = False,
    revision: str | None = None,
    token: str | None = None,
    max_memory: int | str | None = None,
    max_shard_size: int | str | None = None,
    imatrix: str | os.PathLike[str] | None = None,
    calibrate: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
    calibration_windows: int | None = None,
    calibration_context: int | None = None,
    calibration_method: str | None = None,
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

    `skip` leaves modules unquantized, and `include` quantizes linear layers that would be left out. Both take patterns.
    `device` may list GPUs, as "cuda:0,cuda:1". `ray` is a cluster's address, or "local".
    With `stream`, a hub id's weights are fetched as they are needed and never stored.
    `max_memory` bounds the buffers on the host and on the GPU (default: 2GB). The output does not depend on it.
    `calibrate` is a file or folder of text or chats, or a list of them. The weights are then rounded with GPTQ.
    "auto" is a built-in sample. "none" rounds plainly, also where the format runs the model by default, as `int8` does.
    `calibration_method="qep"` also corrects each layer for the error of the earlier ones, which takes longer.
    Raises a `QuantkitError`, and leaves `dst` as it was, if the result would not be valid.
    With `check`, it also raises if perplexity on `text` is more than `max_increase` percent above the source's.
    `allow` lists the codes of `validate` errors that should not stop the conversion.
    After a kill, an interrupt or a failed write, the same call resumes from the bytes that are safely on disk.
    """
    started = time.perf_counter()
    corpus = parse_corpus(calibrate, calibration_windows, calibration_context, calibration_method)
    plain_rounding = is_plain_rounding(calibrate)
    format, request = parse_request(to, options, skip, include, max_shard_size, imatrix, corpus, plain_rounding)
    args = ConvertArgs(
        source=SourceArgs(src, revision, token, stream),
        destination=resolve_destination(dst),
        format=format,
        request=request,
        max_memory=parse_optional_size(max_memory, "--max-memory"),
        devices=check_device_names(device),
        corpus=corpus,
        allow=as_tuple(allow),
        overwrite=overwrite,
        dry_run=dry_run,
        html=html_page.check_path(html),
    )
    args = args.with_check(check, text, context, windows, max_increase).with_ray(ray)
    report = run(args, progress, check_progress)
    return _finish(args, report.model_copy(update={"seconds": time.perf_counter() - started}))


def _finish(args: ConvertArgs, report: ConvertReport) -> ConvertReport:
    """Write the HTML page if one was asked for, and raise `QualityError` if `--check` failed."""
    failed = report.check if report.check and not report.check.passed else None
    if args.html:
        if (report.dry_run or failed) and not args.format.suffix and args.html.is_relative_to(args.destination):
            report.warnings.append(f"{args.html} was not written, since it is inside DST and no output was written.")
        else:
            html_page.write(args.html, render_page(report, str(args.source.src)))
    if failed:
        advice = "Nothing was published. Raise the limit, or use --skip."
        raise QualityError(f"{describe_failed_gate(failed)}. {advice}", report)
    return report
