"""The tests mirror the package's folders. Shared helpers are in `support`."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
