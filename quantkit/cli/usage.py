"""Report wrong usage: an unknown command, or a repeated, unknown or missing option."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from typer.core import TyperCommand, TyperGroup, TyperOption

from quantkit.cli.screens import print_json_error
from quantkit.core.errors import UsageError
from quantkit.core.names import closest

_OTHER_TOOLS_FLAGS = {
    **dict.fromkeys(("--format", "--outtype", "--type", "--dtype", "--quantization", "--scheme"), "--to"),
    **dict.fromkeys(("--adapter", "--adapter-path"), "--lora"),
    "--dataset": "--calibrate",
    "--ignore": "--skip",
    "--force": "--overwrite",
}


@contextmanager
def _explaining(command: TyperCommand | TyperGroup, args: list[str]) -> Iterator[None]:
    """Improve the message of a usage error, and under `--json` print it as JSON too."""
    as_json = "--json" in args  # parsing empties the list
    try:
        yield
    except Exception as error:
        if hasattr(error, "format_message"):  # typer does not export the classes of its usage errors
            _explain(command, error)
            if as_json:
                print_json_error(UsageError(error.format_message()))
        raise


def _explain(command: TyperCommand | TyperGroup, error: Any) -> None:
    """Replace typer's loose guesses for an unknown option, and say what a missing argument is."""
    if hasattr(error, "option_name") and hasattr(error, "possibilities"):
        flags = [flag for each in command.params for flag in each.opts]
        meant = _OTHER_TOOLS_FLAGS.get(error.option_name)
        error.possibilities = [meant] if meant in flags else closest(error.option_name, flags)
    elif not error.message and getattr(error, "param", None):
        error.message = error.param.help


class StrictGroup(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with _explaining(self, args):
            return super().parse_args(ctx, args)

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        with _explaining(self, args):
            return super().resolve_command(ctx, args)


class StrictCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with _explaining(self, args):
            self._refuse_repeats(ctx, args)
            return super().parse_args(ctx, args)

    def _refuse_repeats(self, ctx: Any, args: list[str]) -> None:
        """Of an option that takes one value, typer would keep only the last."""
        *_, given = self.make_parser(ctx).parse_args(args=list(args))
        for option, count in Counter(given).items():
            if count > 1 and isinstance(option, TyperOption) and not (option.multiple or option.is_flag):
                ctx.fail(f"{option.opts[0]} takes one value, but is given {count} times. Give it once.")
