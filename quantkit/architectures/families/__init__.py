"""The built-in model families. To add one, put a module with its record in this folder."""

from importlib import import_module
from inspect import getmembers, isclass
from pkgutil import iter_modules

from quantkit.architectures.record import Family


def discover_families() -> list[type[Family]]:
    """Return the records that this folder's modules define. A class without a `name` is only a base for others."""
    modules = [import_module(each.name) for each in iter_modules(__path__, f"{__name__}.")]
    classes = [each for module in modules for _, each in getmembers(module, isclass)]
    return [each for each in dict.fromkeys(classes) if issubclass(each, Family) and hasattr(each, "name")]
