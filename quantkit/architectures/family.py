"""Re-exports of `architectures.record` and `architectures.registry`."""

from quantkit.architectures.record import Quirks as Family
from quantkit.architectures.registry import missing_prefix
from quantkit.architectures.registry import quirks_of as family_of

__all__ = ["Family", "family_of", "missing_prefix"]
