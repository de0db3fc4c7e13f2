"""The Triton kernels against the reference implementation: on the GPU where there is one, else in the interpreter."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

from quantkit.kernels.operand import Operand
from quantkit.kernels.scaled import reference
from tests import ROOT
from tests.support.kernel_cases import BF16, FP8, KINDS, PAIRS, awkward, on, random, same_bytes

pytest.importorskip("triton", reason="Triton is not installed")
from quantkit.kernels.scaled import triton_launch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# numpy warns under the interpreter, on NaN
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def assert_same_as_reference(source, kind):
    amax = reference.amax(source).max().item()
    expected, found = kind.empty(source.shape), kind.empty(source.shape, DEVICE)
    expected_sums = reference.transcode(source, expected, amax)
    sums = triton_launch.transcode(on(DEVICE, source), found, amax)
    assert expected.scales is None or same_bytes(found.scales, expected.scales)
    assert same_bytes(found.values, expected.values)
    torch.testing.assert_close(sums.sum(0).cpu(), expected_sums[0], rtol=1e-3, atol=1e-12 * expected_sums[0, 1].item())


def few_rows(values):
    """The interpreter takes milliseconds per program, and the row kernels have one per row."""
    return values if DEVICE == "cuda" else torch.cat([values[:2], values[63:65], values[128:135]])


@pytest.mark.parametrize(("source", "target"), PAIRS)
def test_same_bytes_on_ragged_zero_tie_and_subnormal_blocks(source, target):
    square = (KINDS[target].block.rows or 1) > 1
    values = awkward() if square or (source, target) == ("block128", "bf16") else few_rows(awkward())
    assert_same_as_reference(KINDS[source].holding(values), KINDS[target])


@pytest.mark.parametrize("shape", [(1, 256), (3, 1), (2, 2099)])
@pytest.mark.parametrize(("source", "target"), [("bf16", "channel"), ("block128", "ue8m0"), ("block128", "int8")])
def test_same_bytes_at_odd_shapes(shape, source, target):
    assert_same_as_reference(KINDS[source].holding(random(shape)), KINDS[target])


@pytest.mark.gpu
@pytest.mark.parametrize("columns", [512, 1536, 2048, 4096, 7168, 14336, 18432])
@pytest.mark.parametrize("source", ["bf16", "block128", "int8"])
def test_same_bytes_under_every_launch_setting(source, columns):
    operand = KINDS[source].holding(random((256, columns)))
    for target in ("block128", "ue8m0", "block64", "channel", "tensor", "int8", "bf16"):
        assert_same_as_reference(operand, KINDS[target])


@pytest.mark.gpu
@pytest.mark.parametrize(("source", "target"), [pair for pair in PAIRS if "block128" in pair or "int8" in pair])
def test_same_bytes_on_the_branches_of_older_gpus(source, target, monkeypatch):
    monkeypatch.setattr(triton_launch, "has_fp8_instructions", lambda device: False)
    assert_same_as_reference(KINDS[source].holding(awkward()), KINDS[target])


@pytest.mark.parametrize("target", [KINDS["tensor"], KINDS["tensor"]._replace(dtype=torch.int8)])
def test_values_beyond_a_given_amax_saturate(target):
    source = Operand(torch.linspace(-9, 9, 256)[None])
    expected, found = target.empty(source.shape), target.empty(source.shape, DEVICE)
    reference.transcode(source, expected, 2.0)
    triton_launch.transcode(on(DEVICE, source), found, 2.0)
    assert same_bytes(found.values, expected.values)
    assert expected.values.float().max() == expected.max_code


@pytest.mark.parametrize("native", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_every_bf16_value_rounds_alike_with_and_without_fp8_instructions(native, monkeypatch):
    if native and not triton_launch.has_fp8_instructions(torch.device(DEVICE)):
        pytest.skip("this GPU has no FP8 instructions")
    monkeypatch.setattr(triton_launch, "has_fp8_instructions", lambda device: native)
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(BF16).view(32, -1)
    values = torch.where(values.abs() <= 448, values, 448)
    assert_same_as_reference(Operand(values), KINDS["tensor"])
    # Just off each tie, where rounding through float16 would go wrong.
    for direction in (-448, 448):
        assert_same_as_reference(
            Operand(torch.nextafter(values.float(), torch.tensor(1.0 * direction))), KINDS["tensor"]
        )
    assert_same_as_reference(KINDS["block128"].holding(awkward()), KINDS["ue8m0"])
    codes = Operand(torch.arange(256).to(torch.uint8).view(FP8)[None], torch.ones(1, 1))
    decoded = triton_launch.decode(on(DEVICE, codes)).cpu()
    torch.testing.assert_close(decoded, codes.values.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("source", ["bf16", "block128", "int8"])
def test_amax(source):
    operand = KINDS[source].holding(random((7, 4500)))
    assert torch.equal(triton_launch.amax(on(DEVICE, operand)).cpu(), reference.amax(operand))


@pytest.mark.parametrize("fault", [float("nan"), float("inf"), -float("inf")])
@pytest.mark.parametrize("target", ["block128", "ue8m0", "int8", "tensor", "fp16"])
def test_a_value_that_is_not_finite_shows_in_the_sums(target, fault):
    values = random((4, 256)).to(BF16)
    values[2, 200] = fault
    for backend, device in ((reference, "cpu"), (triton_launch, DEVICE)):
        sums = backend.transcode(Operand(values.to(device)), KINDS[target].empty(values.shape, device), 1.0)
        assert not sums.sum().isfinite()


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["block128", "int8", "fp16"])
def test_offsets_beyond_32_bits(target):
    rows, columns = 2**17 + 256, 2**15
    if torch.cuda.mem_get_info()[0] < 5 * rows * columns:
        pytest.skip("needs 22 GB of GPU memory")
    tail = random((256, columns)).to(BF16)
    values = torch.zeros(rows, columns, dtype=BF16, device="cuda")
    values[-256:] = tail.cuda()
    found, expected = KINDS[target].empty((rows, columns), "cuda"), KINDS[target].holding(tail)
    triton_launch.transcode(Operand(values), found, None)
    assert same_bytes(found.values[-256:], expected.values)
    assert expected.scales is None or same_bytes(found.scales[-len(expected.scales) :], expected.scales)


PLUGIN_KERNELS = {
    "quantkit_microscaling": ("_encode", "_decode"),
    "quantkit_int4": ("_choose",),
    "quantkit_mlx": ("_choose_affine",),
}


@pytest.mark.parametrize("capability", [80, 90, 100])
def test_kernels_compile(capability, tmp_path):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.support.compile_kernels", str(capability)]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    own = {"amax", "decode", "encode", "matmul", "quantize_inputs", "quantize_block"}
    own |= {"grouped_matmul", "rms_norm", "rotate", "swiglu", "sum_experts", "_add"}
    assert set(done.stdout.split()) == own | {
        name for package, names in PLUGIN_KERNELS.items() if find_spec(package) for name in names
    }
