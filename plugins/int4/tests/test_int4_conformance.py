from typing import ClassVar

import pytest

from quantkit.testing import Conformance

pytestmark = pytest.mark.slow

pytest.importorskip("quantkit_int4")


class TestW4A16(Conformance):
    format, max_error = "w4a16", 0.135


class TestZeroPoints(Conformance):
    format, max_error = "w4a16", 0.085
    options: ClassVar = {"group": 32, "zero_points": True}
