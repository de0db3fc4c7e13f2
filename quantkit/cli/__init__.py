"""The command line. It parses, calls and prints."""

from quantkit.cli.program import app, main

__all__ = ["app", "main"]
