"""The table in docs/models.md says what the records and the planning code say."""

import pytest
import transformers as hf
from packaging.version import Version

from tests.support import model_table

pytestmark = pytest.mark.slow


@pytest.mark.skipif(Version(hf.__version__) < Version("5.27"), reason="the table describes transformers 5.27's models")
def test_the_table_is_what_its_generator_writes():
    written = model_table.PAGE.read_text("utf-8")
    assert written[written.index(model_table.START) :] == model_table.sections(), (
        "Run python -m tests.support.model_table."
    )
