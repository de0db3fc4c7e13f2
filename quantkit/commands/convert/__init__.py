"""`convert`: write a checkpoint in another format. `run` is the pipeline, and each step has a module of its own."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, overload

from quantkit.commands.convert.args import (
    ConvertArgs,
    SourceArgs,
    as_tuple,
    calibration_files,
    check_base_model,
    check_name,
    is_plain_rounding,
    parse_corpus,
    parse_requests,
)
from quantkit.commands.convert.check import check_outputs
from quantkit.commands.convert.execute import Staged, execute, stage_output
from quantkit.commands.convert.finish import check_extra_files, finish
from quantkit.commands.convert.measure import measure
from quantkit.commands.convert.open import locate_source, open_checkpoint, preflight
from quantkit.commands.convert.plan import Plan, sharing_reads, trial_plans, with_measurements
from quantkit.commands.convert.recipe import read_recipe
from quantkit.commands.convert.release import Release
from quantkit.commands.convert.report import ConvertReport, ReleaseReport, describe_plan
from quantkit.commands.convert.size import parse_target_size
from quantkit.commands.convert.targets import parse_targets
from quantkit.commands.transform import transform
from quantkit.core.sizes import parse_optional_size
from quantkit.executor.devices import check_device_names
from quantkit.executor.outcome import Progress, split_progress
from quantkit.executor.output.destination import resolve_destination
from quantkit.executor.output.fingerprint import Stamps, stamp_source
from quantkit.executor.output.staging import recover
from quantkit.io.files import File


class Callbacks(NamedTuple):
    search: Progress | None
    execute: Progress | None
    check: Progress | None


def run(outputs: Sequence[ConvertArgs], callbacks: Callbacks) -> ConvertReport | ReleaseReport:
    args = outputs[0]
    # An interrupted publication is rolled back first, because the destination may lie inside the source.
    destinations = [] if args.dry_run else dict.fromkeys(each.destination for each in outputs)
    recovered = [warning for dst in destinations for warning in recover(dst)]
    with locate_source(args) as source:
        stamps = stamp_source(source, next(filter(None, (each.request.imatrix for each in outputs)), None))
        checkpoint, findings = open_checkpoint(source)  # 1. Open
        checkpoint = preflight(transform(checkpoint, source), findings, args.allow)  # 2. Transform
        trials = trial_plans(outputs, source, checkpoint)
        if args.release:
            release = Release(args.release, trials, stamps)
            trials = release.unfinished
        measurements = measure(trials, callbacks.search) if trials else []  # 3. Measure
        plans = sharing_reads(list(map(with_measurements, trials, measurements)))  # 4. Plan
        reports = [describe_plan(plan, recovered) for plan in plans]
        if not args.dry_run:
            reports = list(_write(plans, reports, stamps, callbacks, release.record if args.release else None))
        return source.with_hub_paths(release.finish(reports) if args.release else reports[0])


def _write(
    plans: Sequence[Plan],
    reports: Sequence[ConvertReport],
    stamps: Stamps,
    callbacks: Callbacks,
    before_publishing: Callable[[Staged], None] | None,
) -> Iterator[ConvertReport]:
    """Outputs that share a calibration pass or a `--check` are written together, and others one after another."""
    shares = split_progress(callbacks.execute, [sum(job.source.nbytes for job in plan.jobs) for plan in plans])
    outputs = list(zip(plans, reports, shares, strict=True))
    together = any(plan.args.corpus or plan.args.check for plan in plans)
    for group in [outputs] if together else [[each] for each in outputs]:
        with ExitStack() as stack:
            staged = [
                Staged(plan, stack.enter_context(stage_output(plan, stamps)), report) for plan, report, _ in group
            ]
            staged = execute(staged, [progress for *_, progress in group])  # 5. Execute
            staged = check_outputs(staged, callbacks.check)  # 6. Check
            for each in (each for each in staged if each.report.check is None or each.report.check.passed):
                if before_publishing:
                    before_publishing(each)
                each.stage.publish()  # 7. Publish
        for _, stage, report in staged:
            report.warnings.extend(stage.warnings)
            yield report


@overload
def convert(src: File, dst: File, to: str, *, size: int | str | None = None, **arguments: Any) -> ConvertReport: ...
@overload
def convert(src: File, dst: File, to: str, *, size: list[Any] | tuple[Any, ...], **arguments: Any) -> ReleaseReport: ...
@overload
def convert(src: File, dst: File, to: list[str] | tuple[str, ...], **arguments: Any) -> ReleaseReport: ...
def convert(  # type: ignore[misc]
    src: str | os.PathLike[str],
    dst: str | os.PathLike[str],
    to: str | Sequence[str],
    *,
    size: int | str | Sequence[int | str] | None = None,
    recipe: str | os.PathLike[str] | None = None,
    save_recipe: str | os.PathLike[str] | None = None,
    lora: str | os.PathLike[str] | None = None,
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
    name: str | None = None,
    base_model: str | None = None,
    dry_run: bool = False,
    overwrite: bool = False,
    allow: Iterable[str] = (),
    check: bool = False,
    text: str | os.PathLike[str] | None = None,
    context: int | None = None,
    windows: int | None = None,
    max_increase: float | None = None,
    max_kl: float | None = None,
    html: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
    search_progress: Progress | None = None,
    check_progress: Progress | None = None,
) -> ConvertReport | ReleaseReport:
    """Write the checkpoint `src`, a folder, file or hub id, to `dst` in the format `to`.

    `size`, such as "4.5GB" or "5bpw", chooses the types that lose least within it. `recipe` takes them from a file.
    If `to` or `size` is a list, `dst` is a folder for all the outputs and a model card, and the result is a
    `ReleaseReport`. `name` replaces the model's name, and `base_model` is the hub id of a local source.
    `lora` is a PEFT adapter to merge. An adapter as `src` is merged into the base that its config names.
    `skip` leaves modules unquantized, and `include` quantizes linear layers that would be left out. Both take patterns.
    `device` may list GPUs, as "cuda:0,cuda:1". `ray` is a cluster's address, or "local".
    With `stream`, a hub id's weights are fetched as they are needed and never stored.
    `max_memory` bounds the buffers on the host and on the GPU (default: 2GB). The output does not depend on it.
    `calibrate` is a file or folder of text or chats, or a list of them. The weights are then rounded with GPTQ.
    "auto" is a built-in sample. "none" rounds plainly, also where the format runs the model by default, as `int8` does.
    `calibration_method="qep"` also corrects each layer for the error of the earlier ones, which takes longer.
    Raises a `QuantkitError`, and leaves `dst` as it was, if the result would not be valid.
    With `check`, it also raises if perplexity on `text` is more than `max_increase` percent above the source's,
    or if the KL divergence is above `max_kl`.
    `allow` lists the codes of `validate` errors that should not stop the conversion.
    After a kill, an interrupt or a failed write, the same call resumes from the bytes that are safely on disk.
    """
    started = time.perf_counter()
    is_release = not isinstance(to, str) or not isinstance(size, int | float | str | None)
    sizes = [] if size is None else [size] if isinstance(size, int | float | str) else size
    targets = parse_targets(as_tuple(to), list(map(parse_target_size, sizes)), recipe is not None, options or {})
    calibrate = calibration_files(calibrate, imatrix, bool(sizes))
    corpus = parse_corpus(calibrate, calibration_windows, calibration_context, calibration_method)
    rounding = max_shard_size, imatrix, corpus, is_plain_rounding(calibrate)
    requests, destination = parse_requests(targets, skip, include, *rounding), resolve_destination(dst)
    args = ConvertArgs(
        source=SourceArgs(src, revision, token, stream, lora),
        destination=destination,
        target=next((each for each in targets if each.size), targets[0]),
        request=requests[0],
        max_memory=parse_optional_size(max_memory, "--max-memory"),
        devices=check_device_names(device),
        corpus=corpus,
        allow=as_tuple(allow),
        overwrite=overwrite,
        dry_run=dry_run,
        recipe=None if recipe is None else read_recipe(recipe),
        name=check_name(name),
        base_model=check_base_model(base_model, has_card=is_release or not targets[0].format.suffix),
        release=destination if is_release else None,
    )
    extras = check_extra_files(html, save_recipe, args)
    args = args.with_check(check, text, context, windows, max_increase, max_kl).with_ray(ray)
    outputs = list(map(args.for_output, targets, requests))
    report = run(outputs, Callbacks(search_progress, progress, check_progress))
    return finish(args, extras, report.model_copy(update={"seconds": time.perf_counter() - started}))
