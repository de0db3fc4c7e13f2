"""Resolving SRC and `--lora` to a model: a source, with the adapter that is merged into it if there is one."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from quantkit.core.errors import CheckpointError, UsageError
from quantkit.io.adapter import adapter_refusal
from quantkit.io.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, File, as_path
from quantkit.io.model_card import is_hub_id
from quantkit.io.source import Source, open_source, resolve

_NAME_THE_BASE = "Name the base model as SRC, and give the adapter with --lora."


@contextmanager
def open_model(
    src: File,
    revision: str | None,
    token: str | None,
    lora: File | None,
    *,
    download: bool,
    for_conversion: bool = False,
) -> Iterator[Source]:
    """As `open_source`, but an adapter as `src` gives its base. An adapter is small, and is always downloaded."""
    adapter = None if lora is None else _resolve_adapter(lora, token)
    with ExitStack() as stack:

        def enter(src: File, revision: str | None) -> Source:
            opened = open_source(src, revision, token, download=download, for_conversion=for_conversion)
            return stack.enter_context(opened)

        source = enter(src, revision)
        if source.is_adapter and adapter:
            raise UsageError(f"{src} is an adapter, and --lora is merged into a model. Convert one after the other.")
        if source.is_adapter:
            adapter = resolve(src, revision, token) if source.mirror else source
            base, base_revision = _base_of(adapter)
            try:
                source = enter(base, base_revision)
            except CheckpointError as error:
                raise adapter_refusal(src, f"needs its base model. {str(error).rstrip('.')}", _NAME_THE_BASE) from None
            if source.is_adapter:
                raise adapter_refusal(src, f"names the base {base}, which is an adapter too", "Convert that one first.")
        yield replace(source, adapter=adapter, warnings=(*(adapter.warnings if adapter else ()), *source.warnings))


def describe_merge(source: Source) -> list[str]:
    if not source.adapter:
        return []
    adapter, base = (each.name if "/" in each.name else each.path for each in (source.adapter, source))
    return [f"The adapter {adapter} is merged into {base}."]


def _resolve_adapter(lora: File, token: str | None) -> Source:
    """A folder may hold a model beside the adapter."""
    files = (as_path(lora, "--lora") / name for name in ADAPTER_WEIGHTS)
    adapter = resolve(next(filter(os.path.isfile, files), lora), token=token)
    if not adapter.is_adapter:
        fault = f"is not a PEFT adapter, which has {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS[0]}"
        raise adapter_refusal(lora, fault, "Give --lora the folder that PEFT's save_pretrained wrote.")
    return adapter


def _base_of(adapter: Source) -> tuple[File, str | None]:
    """Return the base and its revision. PEFT saves a path as it was given, often from the adapter's parent folder."""
    config, file = adapter.adapter_config, adapter.folder / ADAPTER_CONFIG
    if not (name := config.base_model_name_or_path):
        raise adapter_refusal(file, "names no base model", _NAME_THE_BASE)
    paths = [] if "/" in adapter.name else [Path(name), adapter.folder.parent / name]
    if path := next(filter(os.path.exists, paths), None):
        return path, None
    if not is_hub_id(name):
        raise adapter_refusal(
            file,
            f"names the base model {name}, which is neither a folder here nor an id such as OWNER/MODEL",
            _NAME_THE_BASE,
        )
    return name, config.revision
