"""The manual's reference of commands and flags. `python -m tests.support.manual` writes it into docs/cli.md."""

import re

import typer

from quantkit.cli import app
from tests import ROOT

PAGE = ROOT / "docs/cli.md"
_LAST_BY_HAND = "`python -m tests.support.manual` writes it anew.\n"
PROGRAM = typer.main.get_command(app)


def options(command):
    return [each for each in command.params if each.param_type_name == "option"]


def usage(name, command):
    arguments = (each for each in command.params if each.param_type_name == "argument")
    return " ".join([name, *(each.metavar if each.required else f"[{each.metavar}]" for each in arguments)])


def _described(option, command):
    spelling, meaning = option.get_help_record(typer.Context(command))
    return spelling, re.sub(r" +\[(default: .*|required)\]$", r" (\1)", meaning).replace("|", r"\|")


def _section(name, command, seen):
    """A flag that an earlier command has, with the same meaning, is only named."""
    rows, repeated = [], []
    for option in options(command):
        if (row := _described(option, command)) in seen:
            repeated.append(f"`{option.opts[0]}`")
        else:
            rows.append("| `{}` | {} |\n".format(*row))
        seen.add(row)
    summary = " ".join(command.help.partition("\n\n")[0].split())
    also = f" As above: {', '.join(repeated)}." if repeated else ""
    table = "\n| Flag | Meaning |\n|---|---|\n" + "".join(rows) if rows else ""
    return f"\n### quantkit {usage(name, command)}\n\n{summary}{also}\n{table}"


def finding_codes():
    table = (ROOT / "docs/checking.md").read_text("utf-8").partition("## Finding codes")[2]
    return {code for cell in re.findall(r"^\|([^|]+)", table, re.MULTILINE) for code in re.findall("`(.+?)`", cell)}


def current_page():
    by_hand, seen = PAGE.read_text("utf-8"), set()
    sections = (_section(name, command, seen) for name, command in PROGRAM.commands.items())
    return by_hand[: by_hand.index(_LAST_BY_HAND)] + _LAST_BY_HAND + "".join(sections)


if __name__ == "__main__":
    PAGE.write_text(current_page(), "utf-8")
