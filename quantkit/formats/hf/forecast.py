"""Apply `validate`'s rules to a planned folder, so that `convert` can say which engines will not load it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from quantkit.architectures.fusion import is_later_expert
from quantkit.core.checkpoint import Json
from quantkit.core.engines import Scope, engine_names
from quantkit.core.errors import CheckpointError, Finding
from quantkit.core.layout import Layout
from quantkit.core.stored_tensor import StoredTensor
from quantkit.formats.base import Format
from quantkit.io.containers.shards import SINGLE, Shards
from quantkit.io.inventory import Inventory
from quantkit.io.source import Source


def planned_source(config: Json, tensors: Mapping[str, StoredTensor]) -> Source:
    """Return a folder that exists only as a config and headers."""
    source = Source(Path("output"), "output", Inventory([SINGLE], None, [], []))
    vars(source).update(config=config, shards=Shards(dict(tensors), []))  # so these cached properties read no file
    return source


def engine_findings(format: Format, config: Json, tensors: Mapping[str, StoredTensor]) -> list[Finding]:
    """Return one of each kind of finding about an engine, with the errors first."""
    # A layer's experts are all alike.
    source = planned_source(config, {name: tensor for name, tensor in tensors.items() if not is_later_expert(name)})
    scope = Scope(format.engines, planned=True)
    try:
        findings = list(format.validate(source, format.open(source), scope)) if scope.engines else []
    except CheckpointError:
        return []  # an output that cannot be opened is refused when it is validated, with the whole cause
    kinds: dict[object, Finding] = {}
    for each in sorted(findings, key=lambda finding: finding.severity):
        if each.engines and each.repairable:  # the others depend on values, and are found in the written output
            kinds.setdefault((each.engines, each.code, each.severity, each.remedy), each)
    return list(kinds.values())


def with_findings(layout: Layout, findings: Sequence[Finding]) -> Layout:
    """Warn of the findings, and record the engines that their errors rule out."""
    unfit = {engine for each in findings if each.severity == "error" for engine in each.engines}
    warnings = [*map(_warning, findings), *layout.warnings]
    return replace(layout, warnings=warnings, unfit_engines=layout.unfit_engines | unfit)


def _warning(finding: Finding) -> str:
    if finding.severity != "error":
        return str(finding)
    engines = engine_names(finding.engines)
    return f"This output is not for {engines}: {finding.message.removeprefix(f'In {engines}, ')} {finding.remedy}"
