"""The formats that the installed plugins provide, and the known ones whose plugin is missing."""

import re
from typing import Any, NamedTuple

from quantkit.core import plugins
from quantkit.core.checkpoint import Json
from quantkit.core.errors import PluginError
from quantkit.core.plugins import Collected, Provided, collect, load_failures
from quantkit.formats.base import Format

_NAME = re.compile(r"[a-z0-9][a-z0-9._-]*")


def formats(built_in_only: bool = False) -> dict[str, Provided[Format]]:
    return _formats(built_in_only).by_name


def problems() -> list[str]:
    """Why each plugin or format that is installed cannot be used. This imports them all."""
    return [*load_failures(), *_formats(False).problems]


def _formats(built_in_only: bool) -> Collected[Format]:
    return collect("quantkit_formats", "format", _check_format, built_in_only)


def _check_format(item: Any) -> None:
    if not isinstance(item, Format):
        raise PluginError(f"it returned {item!r}, which is not an instance of Format")
    if not _NAME.fullmatch(item.name.lower()) or not isinstance(item.summary, str):
        raise PluginError(f"the format {item.name!r} needs a summary, and a name of letters, digits and hyphens")
    if isinstance(item.variants, str) or not item.variants or any(each != each.lower() for each in item.variants):
        raise PluginError(f"the variants of {item.name} must be a tuple of names in lower case")


class _Known(NamedTuple):
    folder: str
    formats: tuple[str, ...]
    marks: tuple[str, ...]
    """Values of quant_method, quant_algo or format that tell its checkpoints."""

    @property
    def package(self) -> str:
        return f"quantkit-{self.folder}"


_KNOWN = (
    _Known(
        "microscaling",
        ("mxfp8", "mxfp4", "nvfp4"),
        ("mxfp8-quantized", "mxfp4-pack-quantized", "nvfp4-pack-quantized", "nvfp4", "w4a16_nvfp4", "mxfp4"),
    ),
    _Known("int4", ("w4a16",), ("pack-quantized", "awq", "gptq")),
)
_WITHOUT_METHOD = {"q_group_size": "awq", "w_bit": "awq", "desc_act": "gptq"}  # keys of the older sidecar files


def install_hint_for_name(name: str) -> str | None:
    """How to get the plugin that writes this format, if one is known and not installed."""
    return _advice([each for each in _KNOWN if name in each.formats])


def install_hint_for_config(config: Json) -> str | None:
    """Likewise for the one that reads a checkpoint with this quantization config."""
    groups = config.get("config_groups")
    places = [config, config.get("quantization"), *(groups.values() if isinstance(groups, dict) else ())]
    keys = "quant_method", "quant_algo", "format"
    marks = {str(place.get(key)).lower() for place in places if isinstance(place, dict) for key in keys}
    if not config.get("quant_method"):
        marks.update(mark for key, mark in _WITHOUT_METHOD.items() if key in config)
    return _advice([each for each in _KNOWN if marks.intersection(each.marks)])


def _advice(found: list[_Known]) -> str | None:
    if known := next((each for each in found if each.package not in plugins.packages()), None):
        return f"Install the plugin {known.package}: `pip install ./plugins/{known.folder}` in quantkit's repository."
    return None
