"""Convert LLM checkpoints between formats, as fast as copying them."""

from quantkit.calibration.report import ImatrixReport
from quantkit.commands.convert import convert
from quantkit.commands.convert.report import ConvertReport, ReleaseReport
from quantkit.commands.diff import DiffReport, diff

# `formats` is also a subpackage. Python binds that name only on its first import, which is over before this line ends.
from quantkit.commands.formats import FormatReport, formats
from quantkit.commands.generate import GenerateReport, generate
from quantkit.commands.imatrix import imatrix
from quantkit.commands.inspect import InspectReport, inspect
from quantkit.commands.perplexity import perplexity
from quantkit.commands.perplexity.report import ComparisonReport, PerplexityReport
from quantkit.commands.validate import ValidateReport, validate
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
    "ComparisonReport",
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
    "ReleaseReport",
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
