"""A short run of each fuzz target."""

import re
import subprocess
import sys

import pytest

from quantkit.core import plugins
from tests import ROOT
from tests.support import fuzz_inputs
from tests.support.fuzz import TARGETS

pytestmark = pytest.mark.slow
PLUGINS = {"mlx": "quantkit-mlx", "bitsandbytes": "quantkit-bnb"}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the memory cap")
def test_damaged_inputs_raise_only_our_own_errors(tmp_path):
    fuzz_inputs.write(tmp_path / "sound", ["mixtral", "llama-llama3"])
    targets = [each for each in TARGETS if each not in PLUGINS or PLUGINS[each] in plugins.packages()]
    command = [sys.executable, "-m", "tests.support.fuzz", *targets, tmp_path, "--cases", "100"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    # Some cases of each target must get past the first checks.
    assert re.findall(r"^(\w+): 100 cases, .*accepted \d+", result.stdout, re.MULTILINE) == targets
