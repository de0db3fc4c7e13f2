"""Convert LLM checkpoints between formats, as fast as copying them."""

from quantkit.commands.convert import convert
from quantkit.commands.diff import diff
from quantkit.commands.generate import generate
from quantkit.commands.imatrix import imatrix

# Importing `inspection` loads the subpackage `quantkit.formats` first, so the function keeps the name.
from quantkit.commands.inspect import formats, inspect
from quantkit.commands.perplexity import perplexity
from quantkit.commands.reports import (
    ConvertReport,
    DiffReport,
    FormatReport,
    GenerateReport,
    ImatrixReport,
    InspectReport,
    PerplexityReport,
    ValidateReport,
)
from quantkit.commands.validate import validate
from quantkit.core.errors import (
    CheckpointError,
    DeviceError,
    OutputError,
    PluginError,
    PluginWarning,
    QualityError,
    QuantkitError,
    TextError,
    UsageError,
)
from quantkit.core.version import __version__

__all__ = [
    "CheckpointError",
    "ConvertReport",
    "DeviceError",
    "DiffReport",
    "FormatReport",
    "GenerateReport",
    "ImatrixReport",
    "InspectReport",
    "OutputError",
    "PerplexityReport",
    "PluginError",
    "PluginWarning",
    "QualityError",
    "QuantkitError",
    "TextError",
    "UsageError",
    "ValidateReport",
    "__version__",
    "convert",
    "diff",
    "formats",
    "generate",
    "imatrix",
    "inspect",
    "perplexity",
    "validate",
]
