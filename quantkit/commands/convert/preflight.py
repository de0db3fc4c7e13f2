"""The checks of `validate` that a conversion runs: on its source before it writes, and on its output."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from quantkit.commands.validate.checks import check_format, check_model, findings_of
from quantkit.commands.validate.checks.biases import unused_zero_biases
from quantkit.commands.validate.checks.grouping import Group, grouped
from quantkit.commands.validate.checks.layers import MISSING_EVERYWHERE, UNEVEN_LAYERS
from quantkit.commands.validate.checks.scales import check_static_scales, read_scalar
from quantkit.commands.validate.checks.tensors import NOT_A_MODEL
from quantkit.core.checkpoint import Checkpoint, Omission
from quantkit.core.engines import Scope
from quantkit.core.errors import CheckpointError, Finding
from quantkit.core.layout import OutputFile
from quantkit.formats import registry
from quantkit.io.source import Source, resolve

# Often made so on purpose: a part of a model, a pruned one, a variant with code of its own.
_TOLERATED = (NOT_A_MODEL, UNEVEN_LAYERS, MISSING_EVERYWHERE)
_UNSOUND = "The output fails validation, so nothing was published."


def open_source(source: Source, allow: Collection[str]) -> Checkpoint:
    """Refuses an error that a conversion would carry over, unless its code is allowed. The rest become warnings."""
    format, checkpoint = registry.identify(source)
    unusable = list(check_static_scales(checkpoint.kv_scales))
    findings = [*check_model(checkpoint), *check_format(format, source, checkpoint, Scope()), *unusable]
    if errors := _errors((finding for finding in findings if not finding.repairable), allow):
        first, more = errors[0].first, sum(1 + len(group.others) for group in errors) - 1
        listed = f" `quantkit validate` lists this and {more:,} more." if more else ""
        message = f"{first}{listed} To convert it as it is, pass --allow {first.code}."
        raise CheckpointError(message, [group.first for group in errors])
    warnings = [
        _warning(*group) for group in grouped(findings) if group.first.severity == "error" or not group.first.repairable
    ]
    for code in sorted({*allow} - {finding.code for finding in findings}):
        warnings.append(f"--allow {code} matches no finding of the source. `quantkit validate` shows their codes.")
    checkpoint = _without_idle_biases(replace(checkpoint, warnings=[*checkpoint.warnings, *warnings]))
    if not unusable:
        return checkpoint
    dropped = [Omission(name, "not all the KV-cache scales are usable") for name in checkpoint.kv_scales]
    return replace(checkpoint, kv_scales={}, dropped=[*checkpoint.dropped, *dropped])


def _without_idle_biases(checkpoint: Checkpoint) -> Checkpoint:
    weights = dict(checkpoint.weights)
    reason = "a bias of zeros, which this model's layer does not have"
    dropped = [Omission(weights.pop(name).name, reason) for name in unused_zero_biases(checkpoint)]
    return replace(checkpoint, weights=weights, dropped=[*checkpoint.dropped, *dropped])


def _warning(finding: Finding, others: list[str]) -> str:
    alike = f" The same holds in {len(others):,} more places." if others else ""
    return f"{finding.message}{alike} {'The output is free of that.' if finding.repairable else finding.remedy}"


@contextmanager
def opened_output(
    files: Sequence[OutputFile], locate: Callable[[str], Path], is_file: bool, allow: Collection[str]
) -> Iterator[Checkpoint]:
    """The staged files, opened as a user's copy would be, through links that bear their names.

    The `warnings` of the result are news for the report.
    """
    with TemporaryDirectory(prefix="quantkit-") as folder:
        for file in files:
            link = Path(folder, file.name)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(locate(file.name))
        try:
            output = resolve(Path(folder, files[-1].name) if is_file else Path(folder))
            format, checkpoint = registry.identify(output)
        except CheckpointError as error:
            raise CheckpointError(f"{_UNSOUND} {error}", findings_of(error, "the output")) from None
        # A fault that spares some engine can come from the source's shapes, and the layout has warned of it.
        own = list(check_format(format, output, checkpoint, Scope(format.engines, scalar=read_scalar)))
        general = (each for each in own if not each.engines or set(each.engines).issuperset(format.engines))
        findings = [*check_model(checkpoint), *general]
        if errors := [group.first for group in _errors(findings, allow)]:
            way_out = f"To publish it as it is, pass --allow {errors[0].code}."
            raise CheckpointError(f"{_UNSOUND} {errors[0].message} {way_out}", errors)
        # One that no conversion repairs lies in the numbers, which the layout has not seen.
        lasting = grouped(each for each in own if each.engines and not each.repairable)
        yield replace(checkpoint, warnings=[_warning(*group) for group in lasting])


def _errors(findings: Iterable[Finding], allow: Collection[str]) -> list[Group]:
    return grouped(each for each in findings if each.severity == "error" and each.code not in (*allow, *_TOLERATED))
