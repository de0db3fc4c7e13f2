"""The installed plugins: modules in the `quantkit` entry-point group, the built-in ones among them."""

from functools import cache

import pluggy

from quantkit import hookspecs


@cache
def manager() -> pluggy.PluginManager:
    loaded = pluggy.PluginManager(hookspecs.PROJECT)
    loaded.add_hookspecs(hookspecs)
    loaded.load_setuptools_entrypoints(hookspecs.PROJECT)
    return loaded
