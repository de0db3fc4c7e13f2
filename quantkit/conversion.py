"""`convert`: open, plan, execute, check, publish."""

import os
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from quantkit import page, registry, vetting
from quantkit.checkpoint import Checkpoint, Json
from quantkit.engine.destination import Destination, as_place, check_file, check_folder
from quantkit.engine.devices import check_device_name
from quantkit.engine.fingerprint import stamp_source, take_fingerprint
from quantkit.engine.outcome import Progress
from quantkit.engine.plan import plan_jobs
from quantkit.engine.staging import recover, staged
from quantkit.errors import QualityError, UsageError
from quantkit.evaluation import excess
from quantkit.format import Format, Request
from quantkit.inventory import PROVENANCE, is_weight_file
from quantkit.jsonfiles import dump_json
from quantkit.layout import Layout, OutputFile
from quantkit.reports import ConvertReport
from quantkit.sizes import parse_size
from quantkit.source import Source, resolve
from quantkit.summary import as_dry_run, describe_plan, with_outcome
from quantkit.trial import FULL, Trial, read_text
from quantkit.version import __version__

PROVENANCE_VERSION = 1
MAX_INCREASE = 25.0
"""The default gate of a check, in percent: above what a usable conversion loses, and far below a broken one."""


def convert(
    src: str | os.PathLike[str],
    dst: str | os.PathLike[str],
    to: str,
    *,
    options: Mapping[str, object] | None = None,
    skip: Iterable[str] = (),
    device: str = "auto",
    max_memory: int | str = "2GB",
    max_shard_size: int | str | None = None,
    imatrix: str | os.PathLike[str] | None = None,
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

    `max_memory` bounds the buffers on the host and on the GPU; the output's bytes do not depend on it.
    Raises a `QuantkitError`, and leaves `dst` as it was, if the result would not be sound.
    `allow` names the codes of `validate`'s errors that are to be let through.
    With `check`, that includes a perplexity on `text` more than `max_increase` percent above the source's.
    After a kill, an interrupt or a failed write, the same call continues from what is safely on disk.
    """
    started = time.perf_counter()
    format, variant = registry.find_target(to)
    request = _request(format, variant, options or {}, skip, max_shard_size, imatrix)
    budget_bytes = parse_size(max_memory, "--max-memory")
    device = check_device_name(device)
    page_path = page.check_path(html)
    if check:
        limit = MAX_INCREASE if max_increase is None else max_increase
        trial = Trial(read_text(text), device, budget_bytes, FULL, context, windows, max_increase=limit).checked()
    elif any(each is not None for each in (text, context, windows, max_increase)):
        raise UsageError("--text, --context, --windows and --max-increase belong to --check. Add it.")

    to, place = format.spell(variant), as_place(dst)
    recovered = [] if dry_run else recover(place)  # first, since `dst` may lie inside the source
    source = resolve(src)
    stamps = stamp_source(source, request.imatrix)
    checkpoint = vetting.open_source(source, allowed := _as_tuple(allow))
    layout, check_destination = _lay_out(format, request, source, checkpoint, place, overwrite)
    jobs = plan_jobs(layout.transfers)
    destination = check_destination()
    report = describe_plan(source, checkpoint, layout, jobs, to, device, [*recovered, *destination.warnings])
    if check:
        from quantkit import checking  # brings in torch and transformers

        checking.check_source(checkpoint, trial)

    if dry_run:
        report = as_dry_run(report, jobs, destination)
    else:
        from quantkit.engine.execute import execute  # brings in numpy, which planning does without

        fingerprint = take_fingerprint(source, stamps, checkpoint, to, request, layout.files, jobs)
        with staged(check_destination, layout.files, jobs, fingerprint) as stage:
            outcome = execute(jobs, stage.locate, stage.ledger, device, budget_bytes, progress)
            report = with_outcome(report, jobs, outcome)
            with vetting.opened_output(layout.files, stage.locate, bool(format.suffix), allowed) as output:
                if check:
                    report = checking.check_output(report, checkpoint, output, trial, check_progress)
            if report.check is None or report.check.passed:
                stage.publish()
        report.warnings.extend(stage.warnings)
    report = report.model_copy(update={"seconds": time.perf_counter() - started})
    return _conclude(report, str(src), page_path, None if format.suffix else place)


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


def _as_tuple(texts: Iterable[str]) -> tuple[str, ...]:
    return (texts,) if isinstance(texts, str) else tuple(texts)


def _request(
    format: Format,
    variant: str,
    options: Mapping[str, object],
    skip: Iterable[str],
    max_shard_size: int | str | None,
    imatrix: str | os.PathLike[str] | None,
) -> Request:
    if imatrix is not None and not format.takes_imatrix:
        raise UsageError(f"{format.name} has no use for --imatrix.")
    return Request(
        variant,
        registry.parse_options(format, options),
        _as_tuple(skip),
        None if max_shard_size is None else parse_size(max_shard_size, "--max-shard-size"),
        None if imatrix is None else Path(imatrix).expanduser().absolute(),
    )


def _lay_out(
    format: Format, request: Request, source: Source, checkpoint: Checkpoint, dst: Path, overwrite: bool
) -> tuple[Layout, Callable[[], Destination]]:
    """The layout with its provenance, which holds no timings or paths, and the check of where it goes."""
    record: Json = {
        "provenance_version": PROVENANCE_VERSION,
        "quantkit_version": __version__,
        "format": format.spell(request.variant),
        "options": request.options.model_dump(mode="json", exclude_none=True),
        "skip": list(request.skip),
        "source": {"name": source.name, "format": checkpoint.format},
    }
    request = replace(request, model_name=source.model_name, provenance=record)
    if suffix := format.suffix:
        folder, stem = dst, f"{source.model_name}-{request.variant.upper()}"
        if dst.suffix == suffix and not dst.is_dir():
            folder, stem = dst.parent, dst.stem
        elif is_weight_file(dst.name.lower()) and not dst.is_dir():
            raise UsageError(f"{dst.name} is named like another kind of file. End it in {suffix}, or name a folder.")
        inputs = checkpoint.files | {file for file in (request.imatrix,) if file}
        layout = format.layout(checkpoint, replace(request, stem=stem))
        return layout, partial(check_file, dst, folder, stem, suffix, source.path, inputs, overwrite)
    layout = format.layout(checkpoint, request)
    content = dump_json(record | {"options": record["options"] | layout.options})
    layout = replace(layout, files=[OutputFile(PROVENANCE, len(content), content), *layout.files])
    return layout, partial(check_folder, dst, source.path, checkpoint.files, layout.files, overwrite)
