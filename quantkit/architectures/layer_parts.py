"""Re-exports of `architectures.shapes`."""

from quantkit.architectures.shapes import may_have_bias

__all__ = ["may_have_bias"]
