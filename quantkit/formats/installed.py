"""The formats that the installed plugins provide, and install hints for known plugins that are missing."""

import re
from typing import Any, NamedTuple

from quantkit.core import plugins
from quantkit.core.checkpoint import Json
from quantkit.core.errors import PluginError
from quantkit.core.plugins import Collected, Provided, collect, load_failures
from quantkit.formats.base import Format

_FORMAT_NAME = re.compile(r"[a-z0-9][a-z0-9._-]*")


def formats(built_in_only: bool = False) -> dict[str, Provided[Format]]:
    return _collect_formats(built_in_only).by_name


def problems() -> list[str]:
    """Return a message for each installed plugin or format that cannot be used. This imports every plugin."""
    return [*load_failures(), *_collect_formats(False).problems]


def _collect_formats(built_in_only: bool) -> Collected[Format]:
    return collect("quantkit_formats", "format", _check_format, built_in_only)


def _check_format(item: Any) -> None:
    if not isinstance(item, Format):
        raise PluginError(f"it returned {item!r}, which is not an instance of Format")
    if not _FORMAT_NAME.fullmatch(item.name.lower()) or not isinstance(item.summary, str):
        raise PluginError(f"the format {item.name!r} needs a summary, and a name of letters, digits and hyphens")
    if isinstance(item.variants, str) or not item.variants or any(each != each.lower() for each in item.variants):
        raise PluginError(f"the variants of {item.name} must be a tuple of names in lower case")


class _KnownPlugin(NamedTuple):
    folder: str
    formats: tuple[str, ...]
    markers: tuple[str, ...]
    """The values of quant_method, quant_algo or format that identify the plugin's checkpoints."""


_KNOWN_PLUGINS = (
    _KnownPlugin(
        "microscaling",
        ("mxfp8", "mxfp4", "nvfp4"),
        ("mxfp8-quantized", "mxfp4-pack-quantized", "nvfp4-pack-quantized", "nvfp4", "w4a16_nvfp4", "mxfp4"),
    ),
    _KnownPlugin("int4", ("w4a16",), ("pack-quantized", "awq", "gptq")),
)
_METHOD_BY_KEY = {"q_group_size": "awq", "w_bit": "awq", "desc_act": "gptq"}  # older sidecar files lack quant_method


def install_hint_for_name(name: str) -> str | None:
    """Say how to install the plugin that writes this format, if the plugin is known and missing."""
    return _install_hint([each for each in _KNOWN_PLUGINS if name in each.formats])


def install_hint_for_config(config: Json) -> str | None:
    """Say how to install the plugin that reads this quantization config, if the plugin is known and missing."""
    groups = config.get("config_groups")
    places = [config, config.get("quantization"), *(groups.values() if isinstance(groups, dict) else ())]
    keys = "quant_method", "quant_algo", "format"
    markers = {str(place.get(key)).lower() for place in places if isinstance(place, dict) for key in keys}
    if not config.get("quant_method"):
        markers.update(marker for key, marker in _METHOD_BY_KEY.items() if key in config)
    return _install_hint([each for each in _KNOWN_PLUGINS if markers.intersection(each.markers)])


def _install_hint(found: list[_KnownPlugin]) -> str | None:
    if folder := next((each.folder for each in found if f"quantkit-{each.folder}" not in plugins.packages()), None):
        return f"Install the plugin quantkit-{folder}: `pip install ./plugins/{folder}` in quantkit's repository."
    return None
