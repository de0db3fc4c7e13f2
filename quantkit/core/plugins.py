"""Loading plugins: the modules in the `quantkit` entry-point group, which include the built-in formats.

Third-party plugins are imported only when the built-in ones are not enough. A broken plugin is skipped and reported.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any, Generic, NamedTuple, TypeVar

import pluggy

from quantkit.core import hookspecs
from quantkit.core.errors import PluginError
from quantkit.core.hookspecs import API_VERSION, PROJECT

_Item = TypeVar("_Item")


class Plugin(NamedTuple):
    package: str
    version: str
    manager: pluggy.PluginManager | None
    problem: str | None = None
    """Why the plugin failed to load, in which case `manager` is None."""


class Provided(NamedTuple, Generic[_Item]):
    item: _Item
    package: str
    version: str


class Collected(NamedTuple, Generic[_Item]):
    by_name: dict[str, Provided[_Item]]
    problems: list[str]


def packages() -> dict[str, str]:
    """Return the version of each package that registers a plugin, quantkit included, without importing any."""
    return dict(sorted((package, version) for package, version, _ in _entry_points()))


def load_failures() -> list[str]:
    """Import every installed plugin, and return a message for each one that fails to load."""
    return [each.problem for each in _plugins(False) if each.problem]


def clear_cache() -> None:
    """Clear the cached plugins, so that newly installed or removed packages are noticed."""
    for cached in (_entry_points, _load, collect):
        cached.cache_clear()


@cache
def _entry_points() -> list[tuple[str, str, EntryPoint]]:
    entries = entry_points(group=PROJECT)
    metadata = {dist: dist.metadata for dist in {entry.dist for entry in entries} if dist}
    found = [(metadata[each.dist]["Name"], metadata[each.dist]["Version"], each) for each in entries if each.dist]
    if not any(package == PROJECT for package, _, _ in found):
        raise PluginError("No formats are registered. Install quantkit with pip, which registers its own.")
    return found


def _plugins(built_in_only: bool) -> Iterator[Plugin]:
    return (_load(index) for index, each in enumerate(_entry_points()) if each[0] == PROJECT or not built_in_only)


@cache
def _load(index: int) -> Plugin:
    package, version, entry = _entry_points()[index]
    manager = pluggy.PluginManager(PROJECT)
    manager.add_hookspecs(hookspecs)
    try:
        module = entry.load()
        declared = getattr(module, "QUANTKIT_API", None)
        if type(declared) is not int or declared < 1:
            raise PluginError(f"it does not state its plugin API, as in QUANTKIT_API = {API_VERSION}")
        if declared > API_VERSION:
            raise PluginError(f"it needs plugin API {declared} from a later quantkit, and this one has {API_VERSION}")
        manager.register(module)
        if not any(hook.has_spec() for hook in manager.get_hookcallers(module) or ()):
            raise PluginError("it marks none of quantkit's hooks with @hookimpl")
    except (Exception, SystemExit) as error:
        if package == PROJECT:
            raise
        return Plugin(package, version, None, describe_failure(package, version, f"loading {entry.value}", error))
    return Plugin(package, version, manager)


def describe_failure(package: str, version: str, doing: str, error: BaseException) -> str:
    cause = str(error) if isinstance(error, PluginError) else f"{type(error).__name__}: {error}"
    return f"The plugin {package} {version} failed in {doing}: {cause.rstrip('.')}. Upgrade or uninstall {package}."


@cache
def collect(hook: str, kind: str, check: Callable[[Any], None], built_in_only: bool) -> Collected[Any]:
    """Gather a hook's results by name. Built-in names always win; a name that two plugins claim goes to neither."""
    claims: dict[str, list[Provided[Any]]] = defaultdict(list)
    problems = []
    for package, version, manager, _ in _plugins(built_in_only):
        try:
            items = [item for provided in getattr(manager.hook, hook)() for item in provided] if manager else []
            for item in items:
                check(item)
        except (Exception, SystemExit) as error:
            if package == PROJECT:
                raise
            problems.append(describe_failure(package, version, hook, error))
            continue
        for item in items:
            claims[item.name.lower()].append(Provided(item, package, version))

    by_name = {}
    for name, providers in sorted(claims.items()):
        built_in = [each for each in providers if each.package == PROJECT]
        others = " and ".join(f"{each.package} {each.version}" for each in providers if each.package != PROJECT)
        if built_in or len(providers) == 1:
            by_name[name] = (built_in or providers)[0]
        if built_in and others:
            problems.append(f"The {kind} {name} of {others} is ignored, since quantkit has that name. Uninstall it.")
        elif len(providers) > 1:
            problems.append(f"{others} each provide the {kind} {name}, so it is not available. Uninstall one.")
    return Collected(by_name, problems)
