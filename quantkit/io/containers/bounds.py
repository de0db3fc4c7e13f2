"""What the name and shape of a tensor must be, in any container."""

from math import prod

from quantkit.core import limits
from quantkit.core.stored_tensor import Shape
from quantkit.io.files import refuse


def check_name(name: str, file: object) -> None:
    try:
        limits.NAME_BYTES.check(len(name.encode()), file)
    except UnicodeEncodeError:
        raise refuse("damaged-file", file, f"has a tensor whose name is not Unicode: {name[:100]!a}") from None


def check_shape(shape: Shape, subject: str) -> None:
    limits.AXES.check(len(shape), subject)
    if 0 in shape:
        limits.EMPTY_AXIS.check(max(shape), subject)
    limits.ELEMENTS.check(prod(size or 1 for size in shape), subject)
