"""The reports of calibration passes: `convert --calibrate` and `imatrix`. This module does not import torch."""

from quantkit.core.reports import Model, Omitted


class CalibrationReport(Model):
    text: str
    windows: int
    context: int
    tokens: int
    calibrated: int
    """Weights that were rounded with error feedback."""
    smoothed: int
    """Weights that took over some of their inputs' outliers."""
    static_scales: int
    plain: list[Omitted]
    """Quantized weights that were rounded without feedback."""


class ImatrixReport(Model):
    file: str
    entries: int
    windows: int
    context: int
    tokens: int
    device: str
    seconds: float
    warnings: list[str]
