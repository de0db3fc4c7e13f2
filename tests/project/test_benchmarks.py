"""The benchmarks use private names, and most are too slow to run here. Importing them shows that those still exist."""

from importlib import import_module
from pathlib import Path

import pytest

from tests import ROOT

FOLDER = ROOT / "benchmarks"


def test_every_benchmark_imports(monkeypatch):
    pytest.importorskip("triton", reason="Triton is not installed")
    names = {file.stem for file in FOLDER.glob("*.py")} - {"plot"}  # which needs matplotlib, and nothing of ours
    monkeypatch.syspath_prepend(FOLDER)
    assert {Path(import_module(name).__file__).parent for name in names} == {FOLDER}
