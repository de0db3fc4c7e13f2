"""Check a folder against the loading rules of vLLM 0.35, SGLang 1.0 and transformers 5."""

from collections.abc import Iterator

from quantkit.core.checkpoint import Checkpoint
from quantkit.core.engines import Scope
from quantkit.core.errors import Finding
from quantkit.formats.hf.rules import consistency, loading, skipping
from quantkit.formats.hf.rules.dialect import Dialect
from quantkit.io.source import Source


def check_folder(source: Source, checkpoint: Checkpoint, scope: Scope, dialect: Dialect | None) -> Iterator[Finding]:
    """Run every check. `dialect` is None for an unquantized folder, and for a plugin's own kind of config."""
    yield from consistency.check_configs(source, checkpoint, scope, dialect)
    yield from consistency.check_groups(checkpoint)
    if dialect:
        yield from dialect.check_config(scope)
        yield from consistency.check_scales(source, checkpoint, scope, dialect)
    if scope.engines:
        yield from loading.check_loading(source, checkpoint, scope, dialect)
        if dialect and checkpoint.is_quantized:
            yield from skipping.check_skip_list(checkpoint, scope, dialect)
