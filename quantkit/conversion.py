"""`convert`: open, plan, execute, check, publish."""

import os
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from quantkit import page, registry
from quantkit.checkpoint import Checkpoint
from quantkit.engine.destination import check_destination
from quantkit.engine.devices import check_device_name
from quantkit.engine.outcome import Progress
from quantkit.engine.plan import plan_jobs
from quantkit.errors import UsageError
from quantkit.format import Request
from quantkit.inventory import PROVENANCE
from quantkit.jsonfiles import dump_json
from quantkit.layout import Layout, OutputFile
from quantkit.reports import ConvertReport
from quantkit.sizes import parse_size
from quantkit.source import Source, resolve
from quantkit.summary import as_dry_run, describe_plan, with_outcome
from quantkit.trial import Trial, read_text
from quantkit.version import __version__

PROVENANCE_VERSION = 1
MAX_INCREASE = 25.0
"""The default gate of a check, in percent: far above what sound 8-bit models lose, and far below a broken one."""


def convert(
    src: str | os.PathLike[str],
    dst: str | os.PathLike[str],
    to: str,
    *,
    options: Mapping[str, object] | None = None,
    skip: Iterable[str] = (),
    device: str = "auto",
    max_memory: int | str = "2GB",
    max_shard_size: int | str = "5GB",
    dry_run: bool = False,
    overwrite: bool = False,
    check: bool = False,
    text: str | os.PathLike[str] | None = None,
    context: int | None = None,
    windows: int | None = None,
    max_increase: float | None = None,
    html: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
    check_progress: Progress | None = None,
) -> ConvertReport:
    """Write the checkpoint `src`, a folder, file or hub id, to the folder `dst` in the format `to`.

    `max_memory` bounds the buffers on the host and on the GPU; the output's bytes depend on neither it nor
    the device. Raises a `QuantkitError`, and leaves `dst` as it was, if the result would not be sound.
    With `check`, that includes a perplexity on `text` more than `max_increase` percent above the source's.
    """
    started = time.perf_counter()
    format, variant = registry.find_target(to)
    patterns = (skip,) if isinstance(skip, str) else tuple(skip)
    chosen = registry.parse_options(format, options or {})
    request = Request(variant, chosen, patterns, parse_size(max_shard_size, "--max-shard-size"))
    budget_bytes = parse_size(max_memory, "--max-memory")
    device = check_device_name(device)
    page_path = page.check_path(html)
    if not check and any(each is not None for each in (text, context, windows, max_increase)):
        raise UsageError("--text, --context, --windows and --max-increase belong to --check. Add it.")
    limit = MAX_INCREASE if max_increase is None else max_increase
    trial = Trial(read_text(text), device, budget_bytes, context=context, windows=windows, max_increase=limit).checked()

    source = resolve(src)
    checkpoint = registry.open_checkpoint(source)
    layout = _with_provenance(format.layout(checkpoint, request), source, checkpoint, format.spell(variant), request)
    jobs = plan_jobs(layout.transfers)
    folder = Path(dst).expanduser().absolute()
    warnings = check_destination(folder, source.path, checkpoint.files, layout.files, overwrite)
    report = describe_plan(source, checkpoint, layout, jobs, format.spell(variant), device, warnings)
    if check:
        from quantkit import checking  # brings in torch and transformers

        checking.check_source(checkpoint, trial)

    if dry_run:
        report = as_dry_run(report, jobs, folder)
    else:
        from quantkit.engine.execute import execute  # brings in numpy, which planning does without
        from quantkit.engine.staging import staged

        with staged(folder, layout.files) as stage:
            report = with_outcome(report, jobs, execute(jobs, stage.locate, device, budget_bytes, progress))
            if check:
                report = checking.check_output(report, checkpoint, layout.files, stage.locate, trial, check_progress)
            stage.publish()
    report = report.model_copy(update={"seconds": time.perf_counter() - started})
    if page_path:
        page.write(page_path, page.of_conversion(report, str(src)))
    return report


def _with_provenance(layout: Layout, source: Source, checkpoint: Checkpoint, to: str, request: Request) -> Layout:
    """Add a record of how the output was made. It holds no timings or paths, so outputs are reproducible."""
    record = {
        "provenance_version": PROVENANCE_VERSION,
        "quantkit_version": __version__,
        "format": to,
        "options": {**request.options.model_dump(mode="json", exclude_none=True), **layout.options},
        "skip": list(request.skip),
        "source": {"name": source.name, "format": checkpoint.format},
    }
    content = dump_json(record)
    return replace(layout, files=[OutputFile(PROVENANCE, len(content), content), *layout.files])
