"""The reports of calibration passes: `convert --calibrate` and `imatrix`. This module does not import torch."""

from quantkit.core.reports import FrozenModel, Omitted


class CalibrationReport(FrozenModel):
    text: str
    windows: int
    context: int
    tokens: int
    calibrated: int
    """The number of weights that were quantized with GPTQ."""
    smoothed: int
    """The number of weights whose columns were multiplied by SmoothQuant factors."""
    static_scales: int
    plain: list[Omitted]
    """The quantized weights that were rounded to nearest, without GPTQ, each with the reason."""


class ImatrixReport(FrozenModel):
    file: str
    entries: int
    windows: int
    context: int
    tokens: int
    device: str
    seconds: float
    warnings: list[str]
