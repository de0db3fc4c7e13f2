"""The errors quantkit raises. Each message names its subject, what was found and the way out."""


class QuantkitError(Exception):
    """Base of every error that quantkit raises on purpose."""


class UsageError(QuantkitError):
    """The arguments are wrong whatever the checkpoint: an unknown format, option or size."""


class CheckpointError(QuantkitError):
    """The source is missing, damaged, or cannot be written in the requested format."""


class OutputError(QuantkitError):
    """The destination is unsafe or cannot be written."""


class DeviceError(QuantkitError):
    """The requested device or memory budget cannot do the work."""


class PluginError(QuantkitError):
    """An installed format plugin is broken."""
