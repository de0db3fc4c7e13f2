"""Apply `validate`'s rules to a planned folder, so that `convert` can say which engines will not load it."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from quantkit.architectures.fusion import is_later_expert
from quantkit.core.checkpoint import Json
from quantkit.core.engines import Scope, engine_names
from quantkit.core.errors import CheckpointError, Finding
from quantkit.core.stored_tensor import StoredTensor
from quantkit.formats.base import Format
from quantkit.io.containers.shards import SINGLE, Shards
from quantkit.io.inventory import Inventory
from quantkit.io.source import Source

NOT_FOR = "This output is not for"


def planned_source(config: Json, tensors: Mapping[str, StoredTensor]) -> Source:
    """Return a folder that exists only as a config and headers."""
    source = Source(Path("output"), "output", Inventory([SINGLE], None, [], []))
    vars(source).update(config=config, shards=Shards(dict(tensors), []))  # so these cached properties read no file
    return source


def engine_warnings(format: Format, config: Json, tensors: Mapping[str, StoredTensor]) -> Iterator[str]:
    """Yield a warning for each kind of finding about an engine, with the errors first."""
    # A layer's experts are all alike.
    source = planned_source(config, {name: tensor for name, tensor in tensors.items() if not is_later_expert(name)})
    scope = Scope(format.engines, planned=True)
    try:
        findings = list(format.validate(source, format.open(source), scope)) if scope.engines else []
    except CheckpointError:
        return  # an output that cannot be opened is refused when it is validated, with the whole cause
    kinds: dict[object, Finding] = {}
    for each in sorted(findings, key=lambda finding: finding.severity):
        if each.engines and each.repairable:  # the others depend on values, and are found in the written output
            kinds.setdefault((each.engines, each.code, each.severity, each.remedy), each)
    yield from map(engine_warning, kinds.values())


def engine_warning(finding: Finding) -> str:
    if finding.severity != "error":
        return str(finding)
    engines = engine_names(finding.engines)
    return f"{NOT_FOR} {engines}: {finding.message.removeprefix(f'In {engines}, ')} {finding.remedy}"


def engines_that_load(format: Format, warnings: Iterable[str]) -> list[str]:
    """Return the format's engines, without those that the warnings of `engine_warning` rule out."""
    against = " ".join(each.partition(":")[0] for each in warnings if each.startswith(NOT_FOR))
    return [each for each in format.engines if engine_names([each]) not in against]
