"""The conformance suite for formats, which needs pytest. A plugin's tests subclass it:

class TestMine(quantkit.testing.Conformance):
    format, max_error = "mine", 0.1
"""

import pytest

pytest.register_assert_rewrite(f"{__name__}.conformance", f"{__name__}.encodings")

from quantkit.testing.conformance import Conformance, ReadConformance  # noqa: E402
from quantkit.testing.encodings import check_encoding  # noqa: E402

__all__ = ["Conformance", "ReadConformance", "check_encoding"]
