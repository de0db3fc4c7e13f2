"""The hooks that a plugin implements. Plugins are modules in the `quantkit` entry-point group."""

from collections.abc import Iterable

import pluggy

from quantkit.format import Format

PROJECT = "quantkit"

hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


@hookspec
def quantkit_formats() -> Iterable[Format]:
    """The formats that the plugin provides."""
    return ()
