"""Step 1, open: locate the source, read its headers, and run the preflight checks that `validate` shares."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from quantkit.commands.checks import Group, check_format, check_model, grouped
from quantkit.commands.checks.layers import UNEVEN_LAYERS
from quantkit.commands.checks.scales import check_static_scales
from quantkit.commands.checks.tensors import NOT_A_MODEL
from quantkit.commands.convert.args import ConvertArgs
from quantkit.core.checkpoint import Checkpoint
from quantkit.core.engines import Scope
from quantkit.core.errors import CheckpointError, Finding, UsageError
from quantkit.core.losses import LOSS_CODES
from quantkit.formats import registry
from quantkit.io.hub.cache import is_offline
from quantkit.io.model_source import open_model
from quantkit.io.source import Source, hub_address

# These errors only warn. They are often intended, as a part of a model or a pruned one, and no loader takes either
# for a whole model.
_TOLERATED = (NOT_A_MODEL, UNEVEN_LAYERS)


@contextmanager
def locate_source(args: ConvertArgs) -> Iterator[Source]:
    """Resolve SRC. A model on the hub is downloaded, except in a dry run and under `--stream`."""
    src, revision, token, stream, lora = args.source
    download = not (args.dry_run or stream)
    if args.ray and hub_address(src, revision) and download and not is_offline():
        from quantkit.executor.ray.driver import check_before_download

        check_before_download(args.ray, args.devices[0])
    with open_model(src, revision, token, lora, download=download, for_conversion=not args.dry_run) as source:
        if stream and "/" not in source.name:
            raise UsageError(f"--stream is for a hub id, and {source.path} is a local path. Leave it out.")
        yield source


def open_checkpoint(source: Source) -> tuple[Checkpoint, list[Finding]]:
    """Return the checkpoint, with the findings about how its format stores it."""
    format, checkpoint = registry.identify(source)
    return checkpoint, [*check_format(format, source, checkpoint, Scope()), *check_static_scales(checkpoint.kv_scales)]


def preflight(checkpoint: Checkpoint, storage_findings: list[Finding], allow: Collection[str]) -> Checkpoint:
    """Refuse any error that the output would inherit, unless `allow` has its code. Other findings become warnings.

    `checkpoint` has been transformed, so that what was repaired is not refused.
    """
    findings = [*check_model(checkpoint), *storage_findings]
    if errors := blocking_errors((finding for finding in findings if not finding.repairable), allow):
        first, more = errors[0].first, sum(1 + len(group.others) for group in errors) - 1
        listed = f" `quantkit validate` lists this and {more:,} more." if more else ""
        message = f"{first}{listed} To convert it as it is, pass --allow {first.code}."
        raise CheckpointError(message, [group.first for group in errors])
    warnings = [warning_text(g) for g in grouped(findings) if g.first.severity == "error" or not g.first.repairable]
    for code in sorted({*allow} - {*LOSS_CODES, *(finding.code for finding in findings)}):
        warnings.append(f"--allow {code} matches no finding of the source. `quantkit validate` shows their codes.")
    return replace(checkpoint, warnings=[*checkpoint.warnings, *warnings])


def blocking_errors(findings: Iterable[Finding], allow: Collection[str]) -> list[Group]:
    return grouped(each for each in findings if each.severity == "error" and each.code not in (*allow, *_TOLERATED))


def warning_text(group: Group) -> str:
    finding, others = group
    more = f" The same holds in {len(others):,} more places." if others else ""
    return f"{finding.message}{more} {'The conversion fixes that.' if finding.repairable else finding.remedy}"
