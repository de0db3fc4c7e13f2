"""The command line. It parses, calls and prints."""

from quantkit.cli.commands import app, main

__all__ = ["app", "main"]
