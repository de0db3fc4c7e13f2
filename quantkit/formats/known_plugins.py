"""The formats that quantkit's own plugins add, so that a message can name the one that is missing."""

from typing import NamedTuple

from quantkit.core import plugins
from quantkit.core.checkpoint import Json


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


def for_name(name: str) -> str | None:
    """How to get the plugin that writes this format, if one is known and not installed."""
    return _advice([each for each in _KNOWN if name in each.formats])


def for_config(config: Json) -> str | None:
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
