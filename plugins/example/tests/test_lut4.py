from quantkit.testing import Conformance


class TestLut4(Conformance):
    format, max_error = "lut4", 0.11
