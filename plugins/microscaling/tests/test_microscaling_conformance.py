import pytest

from quantkit.testing import Conformance

pytestmark = pytest.mark.slow

pytest.importorskip("quantkit_microscaling")


class TestMxfp8(Conformance):
    format, max_error = "mxfp8", 0.028


class TestMxfp4(Conformance):
    format, max_error = "mxfp4", 0.12


class TestNvfp4(Conformance):
    format, max_error = "nvfp4", 0.085
