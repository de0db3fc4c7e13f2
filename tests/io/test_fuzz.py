"""A short run of each fuzz target."""

import re
import subprocess
import sys

import pytest

from tests import ROOT
from tests.support import fuzz_inputs
from tests.support.fuzz_targets import TARGETS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")
    fuzz_inputs.write(folder / "sound", ["mixtral", "llama-llama3"])
    return folder


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the memory cap")
@pytest.mark.parametrize("target", TARGETS)
def test_damaged_inputs_raise_only_our_own_errors(folder, target):
    command = [sys.executable, "-m", "tests.support.fuzz", target, folder, "--cases", "100"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.startswith("100 cases")
    assert re.search(r"accepted \d+", result.stdout), "no case gets past the first checks"
