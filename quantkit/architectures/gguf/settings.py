"""Re-exports of `architectures.settings`."""

from quantkit.architectures.settings import Description, Settings

__all__ = ["Description", "Settings"]
