"""`validate`: whether a checkpoint is sound, and whether an engine will load it as it was meant."""

import os
from collections.abc import Iterable, Iterator
from typing import Literal

from quantkit.architectures import shapes
from quantkit.commands.validate.checks import check_format, check_model, collect, findings_of, for_any_engine
from quantkit.commands.validate.checks.files import check_files
from quantkit.commands.validate.checks.grouping import grouped
from quantkit.commands.validate.checks.head import tied_pair
from quantkit.commands.validate.checks.scales import check_static_scales, read_floats, read_scalar
from quantkit.core.checkpoint import Checkpoint
from quantkit.core.engines import ENGINES, SERVERS, Scope, spell
from quantkit.core.errors import CheckpointError, Finding, UsageError
from quantkit.core.reports import Model
from quantkit.core.sizes import parse_buffers
from quantkit.executor.devices import check_device_name, open_device
from quantkit.executor.outcome import Progress
from quantkit.formats import registry
from quantkit.formats.base import Format
from quantkit.io.source import Source, open_source


class FindingReport(Model):
    severity: Literal["error", "warning"]
    code: str
    subject: str
    others: list[str]
    """The same fault in other layers or experts."""
    message: str
    remedy: str
    engines: list[str]
    """Those that it concerns. Empty if it is a fault wherever the checkpoint is loaded."""
    repairable: bool


class ValidateReport(Model):
    ok: bool
    """No finding is an error."""
    format: str | None
    """None if the checkpoint cannot be opened."""
    engines: list[str]
    """Whose rules were applied."""
    tp: int | None
    deep: bool
    findings: list[FindingReport]
    notes: list[str]


_UNKNOWN_TYPE = "There is no table of this model type's tensors, so their shapes were not checked against the config."


def validate(
    src: str | os.PathLike[str],
    *,
    engine: str | None = None,
    tp: int | None = None,
    deep: bool = False,
    device: str = "auto",
    max_memory: int | str | None = None,
    revision: str | None = None,
    token: str | None = None,
    progress: Progress | None = None,
) -> ValidateReport:
    """Check a folder, file or hub id from its headers and JSON files, and with `deep` its values too.

    Only `deep` downloads the weights of a hub id.
    Without `engine`, the rules of all that load the format apply. If one has no error, the others' are warnings.
    A damaged checkpoint gives findings. Only one that does not exist, or cannot be fetched, raises.
    """
    engine = _check_arguments(engine, tp)
    budget_bytes, device = parse_buffers(max_memory), check_device_name(device)
    report = ValidateReport(ok=False, format=None, engines=[], tp=tp, deep=deep, findings=[], notes=[])
    try:
        with open_source(src, revision, token, download=deep) as source:
            try:
                opened = registry.identify(source)
            except CheckpointError as error:
                return source.with_hub_paths(_unopened(report, error, src))
            return source.with_hub_paths(_check(report, source, *opened, engine, device, budget_bytes, progress))
    except CheckpointError as error:
        if not error.findings:
            raise
        return _unopened(report, error, src)


def _unopened(report: ValidateReport, error: CheckpointError, src: str | os.PathLike[str]) -> ValidateReport:
    notes = ["It cannot be opened, so nothing else was checked."]
    return _with_findings(report.model_copy(update={"notes": notes}), findings_of(error, str(src)))


def _check(
    report: ValidateReport,
    source: Source,
    format: Format,
    checkpoint: Checkpoint,
    engine: str | None,
    device: str,
    budget_bytes: int,
    progress: Progress | None,
) -> ValidateReport:
    tp, deep = report.tp, report.deep
    asked = (engine,) if engine else SERVERS if tp else format.engines
    scope = Scope(
        tuple(each for each in asked if each in format.engines), tp, *((read_floats, read_scalar) if deep else ())
    )
    findings = [
        *check_model(checkpoint),
        *check_files(source, checkpoint, bool(engine)),
        *_check_engines(format, checkpoint, asked),
        *for_any_engine(check_format(format, source, checkpoint, scope), scope),
    ]
    notes = [] if shapes.is_known(checkpoint.config, checkpoint.weights) or format.suffix else [_UNKNOWN_TYPE]
    if source.mirror and tied_pair(checkpoint):
        notes.append("Only 4 kB of the tied head were compared with the embedding. --deep compares all of it.")
    if deep:
        from quantkit.commands.validate.checks.values import check_values  # brings in torch

        place = open_device(device)
        findings += check_static_scales(checkpoint.calibrated_scales)
        findings += collect(source.name, lambda: check_values(checkpoint, place, budget_bytes, progress))
        notes.append(place.warning or f"The values were decoded on {place.name}.")
    update = {"format": checkpoint.format, "engines": list(scope.engines), "notes": notes}
    return _with_findings(report.model_copy(update=update), findings)


def _check_arguments(engine: str | None, tp: int | None) -> str | None:
    name = engine and engine.strip().lower().replace("llamacpp", "llama.cpp").replace("llama-cpp", "llama.cpp")
    if name is not None and name not in ENGINES:
        raise UsageError(f"--engine takes one of {', '.join(ENGINES)}, not {engine!r}.")
    if tp is not None and tp < 1:
        raise UsageError(f"--tp takes a number of GPUs, 1 or more, not {tp}.")
    if tp is not None and name not in (None, *SERVERS):
        raise UsageError(f"--tp applies to {spell(SERVERS)}, not to {spell([str(name)])}.")
    return name


def _check_engines(format: Format, checkpoint: Checkpoint, asked: tuple[str, ...]) -> Iterator[Finding]:
    if not (unknown := tuple(engine for engine in asked if engine not in format.engines)):
        return
    if format.engines:
        message = f"{checkpoint.format} is a format for {spell(format.engines)}, not for {spell(unknown)}."
        remedy = "Convert it: `quantkit formats` lists the choices."
        yield Finding("wrong-engine", checkpoint.format, message, remedy, engines=unknown)
    else:
        message = f"The plugin for {format.name} knows no rules of {spell(unknown)}."
        yield Finding("unchecked", checkpoint.format, message, "Try it in the engine.", "warning", unknown)


def _with_findings(report: ValidateReport, findings: Iterable[Finding]) -> ValidateReport:
    listed = [FindingReport(**first._asdict(), others=others) for first, others in grouped(findings)]
    return report.model_copy(update={"findings": listed, "ok": all(each.severity != "error" for each in listed)})
