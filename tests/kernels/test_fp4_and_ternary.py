"""What is particular to MXFP4, NVFP4, TQ1_0 and TQ2_0. `test_ggml_blocks` has what they share with other types."""

import gguf
import pytest
import torch

from quantkit.core.encoding import ArrayBand, Statistics
from quantkit.encodings.dense import float_arrays
from quantkit.encodings.ggml import BLOCKS
from quantkit.encodings.ggml_ternary import TERNARY_TYPES
from quantkit.kernels.fp4 import FACTORS, FP4_TYPES
from tests.support.ggml_cases import awkward, gaussian, random_blocks, same_values
from tests.support.ggml_oracle import bands, encode, gguf_decode, uneven_importance

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
DEVICES = "cpu", pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", FP4_TYPES)
def test_values_that_were_fp4_stay_exact_whatever_their_largest_code(name, device):
    size, groups, is_e4m3 = FP4_TYPES[name]
    blocks = random_blocks(name, 2048, size * groups)
    blocks[:, :groups] = blocks[:, :groups] % 127 if is_e4m3 else blocks[:, :groups] % 200 + 20
    blocks[:, groups:] &= torch.tensor([0xFF, 0xEE, 0xDD, 0xCC, 0xBB, 0xAA, 0x99, 0x88] * 256, dtype=torch.uint8)[
        :, None
    ]
    source, out = bands(name, gguf_decode(name, blocks).to(device))
    (out.encoding.repack if is_e4m3 else out.encoding.transcode)(source, out, Statistics())
    assert torch.equal(gguf_decode(name, out.parts[BLOCKS]), gguf_decode(name, blocks))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("fault", [float("nan"), float("inf")])
@pytest.mark.parametrize("name", FP4_TYPES)
def test_a_value_that_is_not_finite_shows_in_the_sums(name, fault, device):
    values = gaussian(3, 256)
    values[1, 77] = fault
    assert not encode(name, values, None, device)[1].sum().isfinite()


@pytest.mark.slow
@pytest.mark.parametrize("name", FP4_TYPES)
def test_triton_rounds_as_the_cpu_does(name):
    pytest.importorskip("triton", reason="Triton is not installed")
    from quantkit.kernels.fp4 import triton_kernel

    device = "cuda" if torch.cuda.is_available() else "cpu"
    values, importance = torch.cat([gaussian(9, 256) * 100, *awkward().values()]), uneven_importance(256)
    expected, expected_sums = encode(name, values, importance)
    out = torch.empty_like(expected, device=device)
    sums = triton_kernel.encode(FP4_TYPES[name], FACTORS[name], values.to(device), importance.to(device), out)
    assert (gguf_decode(name, out) != gguf_decode(name, expected)).float().mean() < 0.01  # a near tie may go either way
    assert sums.sum(0).tolist() == pytest.approx(expected_sums.tolist(), rel=1e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", TERNARY_TYPES)
def test_ternary_types_have_the_bytes_of_the_gguf_package(name, device):
    values = torch.cat([gaussian(40, 512).sign() * (gaussian(40, 512).roll(1) > 0) * 0.03, torch.zeros(1, 512)])
    expected = torch.from_numpy(gguf.quantize(values.numpy(), gguf.GGMLQuantizationType[name]))
    assert torch.equal(encode(name, values, None, device)[0], expected)
    out = bands(name, values)[1]
    arrays = ArrayBand(out.encoding, out.shape, {BLOCKS: out.parts[BLOCKS].numpy()})
    error, squares = out.encoding.encode_arrays(float_arrays(values.numpy()), arrays, Statistics(), None)
    assert torch.equal(out.parts[BLOCKS], expected)
    assert error == 0 and squares == pytest.approx(values.square().sum().item(), rel=1e-5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", TERNARY_TYPES)
def test_any_ternary_bytes_decode_as_in_the_gguf_package(name, device):
    blocks, band = random_blocks(name, 3, 768), bands(name, torch.zeros(3, 768, device=device))[1]
    band.parts[BLOCKS].copy_(blocks)
    assert same_values(band.decode().cpu(), gguf_decode(name, blocks))
