"""`validate`: check that a checkpoint is valid, and that an engine will load it as intended."""

import os
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from quantkit.architectures.reference import compare_with_transformers
from quantkit.architectures.shapes import has_shape_checks
from quantkit.commands.checks import check_format, check_model, findings_of, grouped, run_check
from quantkit.commands.checks.files import check_files
from quantkit.commands.checks.head import tied_pair
from quantkit.commands.checks.scales import check_static_scales, read_floats, read_scalar
from quantkit.commands.transform import transform
from quantkit.core.checkpoint import Checkpoint
from quantkit.core.engines import ENGINES, SERVERS, Scope, engine_names
from quantkit.core.errors import CheckpointError, Finding, UsageError
from quantkit.core.reports import FrozenModel
from quantkit.core.sizes import parse_max_memory
from quantkit.executor.devices import check_device_name, open_device
from quantkit.executor.outcome import Progress
from quantkit.formats import registry
from quantkit.formats.base import Format
from quantkit.io.source import Source, open_source

_UNOPENED = "The checkpoint cannot be opened, so nothing else was checked."
_UNKNOWN_TYPE = "transformers cannot build this model type, so the tensors were not checked against the config."
_REPAIRED = "`quantkit convert` repairs this."


class ValidateArgs(NamedTuple):
    engine: str | None
    tp: int | None
    deep: bool
    budget_bytes: int
    device: str


class FindingReport(FrozenModel):
    severity: Literal["error", "warning"]
    code: str
    subject: str
    others: list[str]
    """The subjects of the same finding in other layers or experts."""
    message: str
    remedy: str
    engines: list[str]
    """The engines that the finding applies to. Empty if it applies wherever the checkpoint is loaded."""
    repairable: bool


class ValidateReport(FrozenModel):
    ok: bool
    """True if no finding is an error."""
    format: str | None
    """None if the checkpoint cannot be opened."""
    engines: list[str]
    """The engines whose rules were applied."""
    tp: int | None
    deep: bool
    findings: list[FindingReport]
    notes: list[str]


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
    Without `engine`, every engine that loads the format is checked. If one passes, the others' errors become warnings.
    A corrupt checkpoint is reported in findings. This raises only if `src` does not exist or cannot be fetched.
    """
    args = ValidateArgs(_parse_engine(engine, tp), tp, deep, parse_max_memory(max_memory), check_device_name(device))
    try:
        with open_source(src, revision, token, download=deep) as source:
            try:
                format, checkpoint = registry.identify(source)
            except CheckpointError as error:
                return source.with_hub_paths(_report(args, findings_of(error, str(src)), [_UNOPENED]))
            return source.with_hub_paths(_run_checks(args, source, format, checkpoint, progress))
    except CheckpointError as error:
        if not error.findings:
            raise
        return _report(args, error.findings, [_UNOPENED])


def _run_checks(
    args: ValidateArgs, source: Source, format: Format, checkpoint: Checkpoint, progress: Progress | None
) -> ValidateReport:
    asked = (args.engine,) if args.engine else SERVERS if args.tp else format.engines
    engines = tuple(each for each in asked if each in format.engines)
    scope = Scope(engines, args.tp, read_floats, read_scalar) if args.deep else Scope(engines, args.tp)
    model = _check_model(checkpoint, scope)
    by_engine = [*(each for each in model if each.engines), *check_format(format, source, checkpoint, scope)]
    findings = [
        *(each for each in model if not each.engines),
        *check_files(source, checkpoint, needs_tokenizer=bool(args.engine)),
        *_check_engines(format, checkpoint, asked),
        *_downgrade_if_any_engine_passes(by_engine, engines),
    ]
    known = (
        format.suffix
        or has_shape_checks(checkpoint.config, checkpoint.weights)
        or compare_with_transformers(checkpoint)
    )
    notes = [*source.warnings, *([] if known else [_UNKNOWN_TYPE])]
    if source.mirror and tied_pair(checkpoint):
        notes.append("Only 4 kB of the tied head were compared with the embedding. --deep compares all of it.")
    if args.deep:
        from quantkit.commands.checks.values import check_values  # imports torch

        device = open_device(args.device)
        findings += check_static_scales(checkpoint.calibrated_scales)
        findings += run_check(source.name, lambda: check_values(checkpoint, device, args.budget_bytes, progress))
        notes.append(device.warning or f"The values were decoded on {device.name}.")
    return _report(args, findings, notes).model_copy(update={"format": checkpoint.format, "engines": list(engines)})


def _check_model(checkpoint: Checkpoint, scope: Scope) -> list[Finding]:
    """Run the checks for any format, and mark the findings that a conversion's transforms would remove."""
    findings = [each for each in check_model(checkpoint) if not each.engines or scope.among(*each.engines)]
    if not findings or (repaired := transform(checkpoint)) == checkpoint:
        return findings
    remaining = {each.code for each in check_model(repaired)}
    return [each if each.code in remaining else each._replace(remedy=_REPAIRED, repairable=True) for each in findings]


def _parse_engine(engine: str | None, tp: int | None) -> str | None:
    """Return the canonical name of `--engine`, and check that `--tp` is valid for it."""
    name = engine and engine.strip().lower().replace("llamacpp", "llama.cpp").replace("llama-cpp", "llama.cpp")
    if name is not None and name not in ENGINES:
        raise UsageError(f"--engine takes one of {', '.join(ENGINES)}, not {engine!r}.")
    if tp is not None and tp < 1:
        raise UsageError(f"--tp takes a number of GPUs, 1 or more, not {tp}.")
    if tp is not None and name not in (None, *SERVERS):
        raise UsageError(f"--tp applies to {engine_names(SERVERS)}, not to {engine_names([str(name)])}.")
    return name


def _check_engines(format: Format, checkpoint: Checkpoint, asked: tuple[str, ...]) -> Iterator[Finding]:
    if not (unsupported := tuple(engine for engine in asked if engine not in format.engines)):
        return
    if format.engines:
        message = (
            f"{checkpoint.format} is a format for {engine_names(format.engines)}, not for {engine_names(unsupported)}."
        )
        remedy = "Convert it: `quantkit formats` lists the choices."
        yield Finding("wrong-engine", checkpoint.format, message, remedy, engines=unsupported)
    else:
        message = f"The plugin for {format.name} has no checks for {engine_names(unsupported)}."
        yield Finding("unchecked", checkpoint.format, message, "Try it in the engine.", "warning", unsupported)


def _downgrade_if_any_engine_passes(findings: list[Finding], engines: tuple[str, ...]) -> list[Finding]:
    """Turn the errors into warnings if at least one of the engines has no error."""
    failing = {engine for each in findings if each.severity == "error" for engine in each.engines or engines}
    return findings if failing.issuperset(engines) else [each._replace(severity="warning") for each in findings]


def _report(args: ValidateArgs, findings: Iterable[Finding], notes: list[str]) -> ValidateReport:
    listed = [FindingReport(**first._asdict(), others=others) for first, others in grouped(findings)]
    ok = all(each.severity != "error" for each in listed)
    return ValidateReport(ok=ok, format=None, engines=[], tp=args.tp, deep=args.deep, findings=listed, notes=notes)
