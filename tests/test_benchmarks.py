"""The benchmarks use private names, and most are too slow to run here. Importing them shows that those still exist."""

import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "benchmarks"


def test_every_benchmark_imports():
    pytest.importorskip("triton", reason="Triton is not installed")
    names = {file.stem for file in FOLDER.glob("*.py")} - {"plot"}  # which needs matplotlib, and nothing of ours
    done = subprocess.run([sys.executable, "-c", f"import {', '.join(names)}"], cwd=FOLDER, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
