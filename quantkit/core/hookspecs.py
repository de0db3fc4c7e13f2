"""The hooks that a plugin implements. Plugins are modules in the `quantkit` entry-point group."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import pluggy

from quantkit.formats.base import Format

if TYPE_CHECKING:
    from quantkit.architectures.gguf.architecture import Architecture

PROJECT = "quantkit"
API_VERSION = 1
"""A plugin's module states the version that it was written for as `QUANTKIT_API`. Every earlier one keeps working."""

hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


@hookspec
def quantkit_formats() -> Iterable[Format]:
    """The formats that the plugin provides."""
    return ()


@hookspec
def quantkit_gguf_architectures() -> "Iterable[type[Architecture]]":
    """The architectures that the plugin adds to the GGUF format."""
    return ()
