"""`formats`: list the installed formats with their variants and options."""

import warnings

from quantkit.core.errors import PluginWarning
from quantkit.core.reports import FrozenModel
from quantkit.formats import registry


class OptionReport(FrozenModel):
    name: str
    description: str


class FormatReport(FrozenModel):
    name: str
    summary: str
    variants: list[str]
    """The values that `--to` takes. The first is the default, which the format's bare name selects."""
    options: list[OptionReport]
    writable: bool
    package: str


def formats() -> list[FormatReport]:
    """List every installed format, with its variants, its options and the package that provides it.

    Issues a `PluginWarning` for each plugin that cannot be used.
    """
    for problem in registry.plugin_problems():
        warnings.warn(problem, PluginWarning, stacklevel=2)
    return [
        FormatReport(
            name=format.name,
            summary=format.summary,
            variants=[format.spell(variant) for variant in format.variants],
            options=[
                OptionReport(name=name, description=field.description or "")
                for name, field in format.options.model_fields.items()
            ],
            writable=format.writable,
            package=package,
        )
        for format, package, _ in registry.installed_formats().values()
    ]
