"""Convert LLM checkpoints between formats, as fast as copying them."""

from quantkit.comparison import diff
from quantkit.conversion import convert
from quantkit.errors import (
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
from quantkit.evaluation import perplexity
from quantkit.generation import generate
from quantkit.importance import imatrix

# Importing `inspection` loads the subpackage `quantkit.formats` first, so the function keeps the name.
from quantkit.inspection import formats, inspect
from quantkit.reports import (
    ConvertReport,
    DiffReport,
    FormatReport,
    GenerateReport,
    ImatrixReport,
    InspectReport,
    PerplexityReport,
    ValidateReport,
)
from quantkit.validation import validate
from quantkit.version import __version__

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
