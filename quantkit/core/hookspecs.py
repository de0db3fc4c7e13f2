"""The hooks that a plugin implements. Plugins are modules in the `quantkit` entry-point group."""

from collections.abc import Iterable

import pluggy

PROJECT = "quantkit"
API_VERSION = 1
"""The newest plugin API. A plugin declares its version as `QUANTKIT_API`; all earlier versions keep working."""

hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


@hookspec
def quantkit_formats() -> Iterable[object]:
    """Return the plugin's formats, as instances of `Format`."""
    return ()


@hookspec
def quantkit_gguf_architectures() -> Iterable[object]:
    """Return the architectures that the plugin adds to the GGUF format, as subclasses of `Architecture`."""
    return ()
