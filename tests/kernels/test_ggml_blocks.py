"""The block encoders and decoders against ggml and the gguf package, on the CPU and on a GPU if there is one."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import pytest
import torch
from safetensors import safe_open

import quantkit
from quantkit.core.encoding import Band, Statistics
from quantkit.core.errors import CheckpointError
from quantkit.encodings.ggml import BLOCKS, ENCODABLE
from quantkit.encodings.ggml_ternary import TERNARY_TYPES
from quantkit.encodings.ggml_writable import WRITABLE, ggml_encoding
from quantkit.io.containers.ggml_types import GGML_TYPES
from quantkit.kernels import ggml
from quantkit.kernels.ggml import cpu_arrays
from quantkit.kernels.iq import IQ_TYPES
from tests.support.ggml_cases import LEGACY, SEARCHED, awkward, gaussian, random_blocks, same_values, ties
from tests.support.ggml_oracle import bands, encode, error, ggml_encode, gguf_decode, library, uneven_importance

needs_ggml = pytest.mark.skipif(library() is None, reason="needs llama-quantize on PATH, with its libggml-base")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the gguf package, on blocks that hold NaN


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def real_rows(real_weights):
    with safe_open(real_weights / "model.safetensors", "pt") as file:
        names = [name for name in file.keys() if name.endswith("proj.weight") and ".11." in name]  # noqa: SIM118
        return torch.cat([file.get_tensor(name).flatten()[: 16 * 1536] for name in names]).view(-1, 1536)


def decode(name, blocks):
    columns = blocks.shape[1] // GGML_TYPES[name].block_bytes * GGML_TYPES[name].block_size
    return Band(ggml_encoding(name), (len(blocks), columns), {BLOCKS: blocks}).decode().cpu()


@pytest.mark.parametrize("name", ENCODABLE)
def test_the_fields_cover_every_bit_of_a_block_once(name):
    kind = ggml.BLOCK_TYPES[name]
    assert (kind.grid.size, kind.nbytes) == GGML_TYPES[name][1:]
    masks = [piece.mask << 8 * piece.byte + piece.byte_shift for piece in kind.codes.pieces + kind.scales_mins.pieces]
    masks.append((0xFFFFFFFF if kind.grid.affine else 0xFFFF) << 8 * kind.d_offset)
    assert sum(masks) == 2 ** (8 * kind.nbytes) - 1
    assert sum(mask.bit_count() for mask in masks) == 8 * kind.nbytes


@pytest.mark.parametrize("name", WRITABLE)
def test_any_bytes_decode_as_in_the_gguf_package(name, device):
    blocks = random_blocks(name, 37, 768)
    assert same_values(decode(name, blocks.to(device)), gguf_decode(name, blocks))


def test_types_without_kernels_are_refused_by_name():
    with pytest.raises(CheckpointError, match="cannot encode Q2_0"):
        encode("Q2_0", gaussian(1, 256))
    with pytest.raises(CheckpointError, match="can decode I8"):
        decode("I8", random_blocks("I8", 1, 256))


@pytest.mark.parametrize("name", LEGACY)
def test_the_legacy_rule_gives_the_bytes_of_the_gguf_package(name, device):
    values = torch.cat([gaussian(200, 256), ties()])
    expected = gguf.quantize(values.float().numpy(), gguf.GGMLQuantizationType[name])
    assert torch.equal(encode(name, values, device=device)[0], torch.from_numpy(expected))


@needs_ggml
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", LEGACY)
def test_the_legacy_rule_gives_the_bytes_of_ggml(name, dtype, device):
    signed_zeros = torch.cat([torch.full((1, 256), -0.0), gaussian(3, 256) * 0, gaussian(3, 256).relu() * -1])
    values = torch.cat([gaussian(2000, 256, dtype), ties(), signed_zeros])
    assert torch.equal(encode(name, values, device=device)[0], ggml_encode(name, values))


@pytest.mark.parametrize("name", ["Q8_0", "Q4_0", "Q5_1", "Q4_K", "IQ4_NL"])
def test_bf16_arrays_give_the_bytes_of_their_float32_values(name):
    values = torch.cat([gaussian(5, 256), ties(), *awkward().values()]).bfloat16()
    expected, _ = encode(name, values.float())
    found = torch.empty_like(expected)
    cpu_arrays.encode(name, values.view(torch.uint16).numpy(), None, not ggml.is_searched(name, False), found.numpy())
    assert torch.equal(found, expected)


def test_importance_does_not_change_q8_0(device):
    values = gaussian(4, 256)
    assert torch.equal(encode("Q8_0", values, uneven_importance(256), device)[0], encode("Q8_0", values)[0])


def assert_less_error_than_ggml(name, values, importance, device):
    ours, theirs = encode(name, values, importance, device)[0], ggml_encode(name, values, importance)
    assert error(name, ours, values, importance) < error(name, theirs, values, importance)


@pytest.mark.slow
@needs_ggml
@pytest.mark.parametrize(("name", "weighted"), SEARCHED)
def test_less_error_than_ggml_on_gaussian_weights(name, weighted, device):
    for spread in (0.0, 1.5, 4.0) if weighted else (None,):
        importance = None if spread is None else uneven_importance(2048, spread)
        assert_less_error_than_ggml(name, gaussian(32, 2048), importance, device)


@needs_ggml
@pytest.mark.real
@pytest.mark.parametrize(("name", "weighted"), SEARCHED)
def test_less_error_than_ggml_on_real_weights(name, weighted, device, real_rows):
    assert_less_error_than_ggml(name, real_rows, uneven_importance(1536) if weighted else None, device)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("name", WRITABLE)
def test_the_sums_measure_the_bytes_and_bands_do_not_change_them(name, weighted, device):
    values, importance = gaussian(23, 768), uneven_importance(768) if weighted else None
    blocks, sums = encode(name, values, importance, device)
    expected = [error(name, blocks, values), values.double().square().sum().item()]
    assert sums.tolist() == pytest.approx(expected, rel=1e-4)
    in_bands = [encode(name, band, importance, device)[0] for band in values.split([1, 5, 17])]
    assert torch.equal(torch.cat(in_bands), blocks)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("name", ENCODABLE)
def test_awkward_blocks_stay_finite_and_close(name, weighted, device):
    importance = uneven_importance(256) if weighted else None
    for case, values in awkward().items():
        blocks, sums = encode(name, values, importance, device)
        decoded = gguf_decode(name, blocks)
        assert decoded.isfinite().all() and sums.isfinite().all(), case
        squares = (values.double().square() * (importance if weighted else 1)).sum()
        assert error(name, blocks, values, importance) <= (0.15 if name == "Q2_K" else 0.05) * squares + 1e-60, case
        if case in ("zeros", "zeros beside weights"):
            assert not decoded[:, :64].any(), case
        if case in ("constant", "negative constant"):
            torch.testing.assert_close(decoded, values.float(), rtol=0.03, atol=0)


@pytest.mark.parametrize("name", ["Q4_1", "Q4_K", "Q6_K", "IQ2_XS"])
def test_importance_of_any_size_counts_by_its_ratios(name, device):
    values, importance = gaussian(8, 256), uneven_importance(256)
    expected = encode(name, values, importance, device)[0]
    for factor in (2.0**-60, 2.0**60):
        assert torch.equal(encode(name, values, importance * factor, device)[0], expected)
    unreached, even = (encode(name, values, torch.full((256,), each), device)[1][0] for each in (0.0, 1.0))
    assert unreached.item() == pytest.approx(even.item(), rel=0.01)


@pytest.mark.parametrize("fault", [float("nan"), float("inf"), -float("inf"), 1e12, -3e38])
@pytest.mark.parametrize("name", [*ENCODABLE, *IQ_TYPES, *TERNARY_TYPES])
def test_a_value_that_cannot_be_stored_shows_in_the_sums_and_in_its_block(name, fault, device):
    values = gaussian(3, 256)
    values[1, 77] = fault
    for importance in (None, uneven_importance(256)):
        blocks, sums = encode(name, values, importance, device)
        assert not sums.sum().isfinite()
        assert gguf_decode(name, blocks).isfinite().all(1).tolist() == [True, False, True]


@pytest.mark.parametrize("name", ENCODABLE)
def test_another_rounding_can_use_the_scales_and_the_packing(name, device):
    values = gaussian(5, 512).to(device)
    scales = ggml.choose_scales(name, values, uneven_importance(512).to(device))
    grid, generator = scales.grid, torch.Generator().manual_seed(0)
    codes = torch.randint(grid.low, grid.high + 1, values.shape, generator=generator, dtype=torch.int8)
    out = bands(name, values)[1].parts[BLOCKS]
    ggml.pack(scales, codes.to(device), out)
    steps, offsets = (each.cpu().repeat_interleave(grid.sub_size, 1) for each in scales.steps_and_offsets(5))
    levels = torch.tensor(ggml.LEVELS)[codes.long()] if grid.nonlinear else codes
    assert torch.equal(gguf_decode(name, out), steps * levels - offsets)


def test_tensors_of_the_wrong_size_are_refused():
    values = gaussian(2, 256)
    scales = ggml.choose_scales("Q4_K", values)
    codes, out = torch.zeros(2, 256, dtype=torch.int8), torch.empty(2, 144, dtype=torch.uint8)
    for call in (
        lambda: ggml.choose_scales("Q4_K", gaussian(8, 96)),
        lambda: ggml.choose_scales("Q4_K", values, torch.ones(512)),
        lambda: ggml.encode("Q4_K", values[:1], None, out),
        lambda: ggml.pack(scales, codes, out[:1]),
        lambda: ggml.pack(scales, codes.int(), out),
        lambda: ggml.decode("Q4_K", out[:, :100]),
    ):
        with pytest.raises(ValueError):
            call()


def test_any_source_gives_the_bytes_of_its_decoded_values(device):
    values = gaussian(4, 512).to(device)
    quantized, expected, found = bands("Q8_0", values)[1], bands("Q4_K", values)[1], bands("Q4_K", values)[1]
    quantized.encoding.encode(values.float(), quantized, Statistics())
    for source in (quantized, bands("Q4_K", values.half())[0], bands("Q4_K", values)[0]):
        expected.encoding.encode(source.decode(), expected, Statistics())
        found.encoding.transcode(source, found, Statistics())
        assert torch.equal(found.parts[BLOCKS], expected.parts[BLOCKS])


def test_threads_do_not_disturb_each_other(device):
    values = gaussian(256, 1024)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda band: encode("Q4_K", band, device=device)[0], values.split(32)))
    assert torch.equal(torch.cat(found), encode("Q4_K", values, device=device)[0])


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["Q4_0", "Q6_K", "IQ2_XXS"])
def test_offsets_beyond_32_bits(name):
    if torch.cuda.mem_get_info()[0] < 40 << 30:
        pytest.skip("needs 40 GiB of GPU memory")
    values = torch.zeros(2**17 + 8, 2**15, dtype=torch.bfloat16, device="cuda")
    values[-8:] = gaussian(8, 2**15).cuda()
    source, out = bands(name, values)
    out.encoding.transcode(source, out, Statistics())
    expected = encode(name, values[-8:], device="cuda")[0]
    assert torch.equal(out.parts[BLOCKS][-8:].cpu(), expected)
    assert torch.equal(out.decode()[-8:].cpu(), gguf_decode(name, expected))


@pytest.mark.slow
def test_the_encoding_imports_nothing_heavy():
    code = (
        "import sys, quantkit.encodings.ggml_writable; print(*{'torch', 'numpy', 'numba', 'triton'} & set(sys.modules))"
    )
    assert not subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.strip()


@pytest.mark.slow
def test_kernels_run_where_no_cache_can_be_written(tmp_path):
    package = shutil.copytree(
        Path(quantkit.__file__).parent, tmp_path / "quantkit", ignore=shutil.ignore_patterns("__pycache__")
    )
    blocked = package / "kernels" / "ggml" / "__pycache__"
    blocked.touch()  # a file in a folder's place stops root too
    places = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(blocked))
    code = (
        "import numpy; from quantkit.kernels.ggml import cpu_blocks; out = numpy.zeros((1, 1), 'uint8');"
        "cpu_blocks.pack_field(numpy.ones((1, 1), 'int8'), numpy.array([[0, 0, 0, 4, 15]], 'uint8'), 2, out);"
        "print(out[0, 0], cpu_blocks.pack_field.stats.cache_path)"
    )
    environment = {**os.environ, **places}  # the copy is found first, in the working folder
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.stdout.split() == ["48", "None"], done.stderr
