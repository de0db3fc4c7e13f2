"""The Triton block kernels where there is no GPU: in the interpreter, and compiled to machine code.

With a GPU, `test_ggml_blocks` runs them for real.
"""

import os
import subprocess
import sys

import pytest
import torch

from quantkit.encodings.ggml import ENCODABLE
from quantkit.kernels import ggml
from tests import ROOT
from tests.support.ggml_cases import LEGACY, awkward, gaussian, random_blocks, same_values, ties
from tests.support.ggml_oracle import encode, error, gguf_decode, uneven_importance

pytest.importorskip("triton", reason="Triton is not installed")
from quantkit.kernels.ggml import search_settings, triton_launch

# numpy warns under the interpreter, on NaN
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter is off where there is a GPU")


@pytest.fixture
def use_triton(monkeypatch):
    """Return a function that sends CPU tensors to Triton, with the CPU's effort so that the searches compare."""

    def switch():
        monkeypatch.setattr(ggml, "backend_for", lambda device: triton_launch)
        monkeypatch.setattr(triton_launch, "search_for", lambda *case, on_gpu: search_settings.search_for(*case, False))
        monkeypatch.setattr(triton_launch, "_candidates", triton_launch._candidates.__wrapped__)

    return switch


@interpreted
@pytest.mark.parametrize("name", ENCODABLE)
def test_decoding_equals_the_gguf_package(name, use_triton):
    use_triton()
    blocks = random_blocks(name, 9, 256)
    assert same_values(ggml.decode(name, blocks), gguf_decode(name, blocks))


@interpreted
@pytest.mark.parametrize("name", LEGACY)
def test_the_legacy_rule_gives_the_bytes_of_the_cpu(name, use_triton):
    values = torch.cat([gaussian(2, 256), gaussian(1, 256) * 0, ties(), *awkward().values()])
    expected, expected_sums = encode(name, values)
    use_triton()
    blocks, sums = encode(name, values)
    assert torch.equal(blocks, expected)
    torch.testing.assert_close(sums, expected_sums, rtol=1e-4, atol=0)


@interpreted
@pytest.mark.parametrize("name", [name for name in ENCODABLE if name != "Q8_0"])
def test_the_search_matches_the_cpu_search(name, use_triton):
    importance = None if name in ("Q3_K", "Q4_K") else uneven_importance(512)
    values = torch.cat([gaussian(2, 512), torch.zeros(2, 512, dtype=torch.bfloat16)])
    values[3, 300] = float("nan")
    expected = encode(name, values, importance)[0]
    use_triton()
    blocks, sums = encode(name, values, importance)
    ours, cpus = (error(name, each[:2], values[:2], importance) for each in (blocks, expected))
    assert ours == pytest.approx(cpus, rel=0.005)
    decoded = gguf_decode(name, blocks)
    assert not decoded[2].any()
    assert decoded[3, 300].isnan() and sums.isnan().all()


@pytest.mark.parametrize(
    ("capability", "names"),
    [(80, ["Q4_0", "Q2_K", "IQ3_XXS"]), (90, ["Q4_K", "Q8_0", "NVFP4"]), (100, ["Q6_K", "IQ1_M", "MXFP4"])],
)
def test_kernels_compile(capability, names, tmp_path):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.support.ggml_compile", str(capability), *names]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert set(done.stdout.split()) >= {"search", "encode", "pack", "decode"}
