"""How a command ends: with its report, or with an error and an exit code."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import typer

from quantkit.cli import screens
from quantkit.commands.convert.report import ConvertReport
from quantkit.commands.perplexity.report import PerplexityReport
from quantkit.core.errors import QualityError, QuantkitError, UsageError
from quantkit.core.reports import Model

_Report = TypeVar("_Report", bound=Model)


def show(report: _Report, as_json: bool, screen: Callable[[_Report], None]) -> None:
    if as_json:
        screens.show_json(report)
    else:
        screen(report)
    screens.show_warnings(getattr(report, "warnings", ()))


@contextmanager
def reporting_errors(as_json: bool = False) -> Iterator[None]:
    try:
        yield
    except (QuantkitError, OSError) as error:
        if isinstance(error, QualityError) and error.report:
            show(error.report, as_json, _show_failed_check)
        screens.show_error(str(error))
        raise typer.Exit(2 if isinstance(error, UsageError) else 1) from None


def _show_failed_check(report: ConvertReport | PerplexityReport) -> None:
    if figures := report.check if isinstance(report, ConvertReport) else report:
        screens.show_quality(figures)
