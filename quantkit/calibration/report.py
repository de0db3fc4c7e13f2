"""What calibration did, as the report of `convert` shows it."""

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
