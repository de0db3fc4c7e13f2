"""The conformance suite for formats, which needs pytest. A plugin's tests subclass it:

class TestMine(quantkit.testing.Conformance):
    format, max_error = "mine", 0.1
"""

import pytest

pytest.register_assert_rewrite(*(f"{__name__}.{module}" for module in ("conformance", "encodings", "writing")))

from quantkit.testing.conformance import ReadConformance  # noqa: E402
from quantkit.testing.encodings import check_encoding  # noqa: E402
from quantkit.testing.writing import Conformance  # noqa: E402

__all__ = ["Conformance", "ReadConformance", "check_encoding"]
