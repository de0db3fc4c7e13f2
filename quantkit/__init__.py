"""Convert LLM checkpoints between formats, as fast as copying them."""

from quantkit.conversion import convert
from quantkit.errors import CheckpointError, DeviceError, OutputError, PluginError, QuantkitError, UsageError

# Importing `inspection` loads the subpackage `quantkit.formats` first, so the function keeps the name.
from quantkit.inspection import formats, inspect
from quantkit.reports import ConvertReport, FormatReport, InspectReport
from quantkit.version import __version__

__all__ = [
    "CheckpointError",
    "ConvertReport",
    "DeviceError",
    "FormatReport",
    "InspectReport",
    "OutputError",
    "PluginError",
    "QuantkitError",
    "UsageError",
    "__version__",
    "convert",
    "formats",
    "inspect",
]
