"""DeepSeek-V3's names and shapes, in sparse files. benchmarks/deepseek.py times the same commands."""

import subprocess
import sys

import pytest

import quantkit
from tests import ROOT
from tests.support.hub_server import REPO

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sparse") / "deepseek"
    script = ROOT / "benchmarks" / "generate.py"
    subprocess.run([sys.executable, script, "deepseek", folder], check=True)
    return folder


def test_it_is_inspected_on_the_hub_and_valid(hub, deepseek):
    hub.publish(deepseek)
    report = quantkit.inspect(REPO)
    assert (report.format, report.parameters) == ("fp8-block", 684_489_845_504)
    assert hub.sent.total() < report.bytes / 10_000
    assert quantkit.validate(deepseek).ok


@pytest.mark.parametrize(("to", "gigabytes"), [("fp8-block:ue8m0", 689), ("bf16", 1369), ("gguf:q4_k_m", 412)])
def test_dry_runs(deepseek, convert, to, gigabytes):
    folder, report = convert(deepseek, to, dry_run=True)
    assert round(report.bytes_out / 1e9) == gigabytes
    assert not folder.exists()
