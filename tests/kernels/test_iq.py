"""What is particular to the codebook types. `test_ggml_blocks` compares them with ggml and the gguf package."""

import pytest
import torch

from quantkit.io.containers.ggml_types import GGML_TYPES
from quantkit.kernels import iq
from quantkit.kernels.iq.block_types import IQ_TYPES, codebook, layout
from tests.support.ggml_cases import awkward, gaussian, random_blocks, same_values
from tests.support.ggml_oracle import bands, encode, error, gguf_decode, uneven_importance

pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning"), pytest.mark.parametrize("name", IQ_TYPES)]


@pytest.fixture(
    params=["cpu", pytest.param("interpreter", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def device(request, monkeypatch):
    if request.param != "interpreter":
        return request.param
    if torch.cuda.is_available():
        pytest.skip("the interpreter is off where there is a GPU")
    pytest.importorskip("triton", reason="Triton is not installed")
    from quantkit.kernels.iq import triton_launch

    monkeypatch.setattr(iq, "backend_for", lambda device: triton_launch)
    monkeypatch.setattr(triton_launch, "_CHUNK", 256)
    return "cpu"


def test_the_layout_covers_every_bit_of_a_block_once(name):
    masks = [piece.mask << 8 * piece.byte + piece.byte_shift for piece in layout(name).pieces]
    assert sum(masks) == 2 ** (bits := 8 * GGML_TYPES[name].block_bytes) - 1
    assert sum(mask.bit_count() for mask in masks) == bits


def test_any_bytes_decode_as_in_the_gguf_package(name, device):
    blocks, out = random_blocks(name, 3, 768).to(device), torch.empty(3, 768, device=device)
    iq.backend_for(out.device).decode(name, blocks, out)
    assert same_values(out.cpu(), gguf_decode(name, blocks))


def test_every_backend_loses_as_little_as_the_cpu(name, device):
    from quantkit.kernels.iq import cpu_launch

    values, importance = gaussian(3, 512), uneven_importance(512)
    cpu_launch.encode(name, values, importance, expected := bands(name, values)[1].parts["blocks"])
    found, sums = encode(name, values, importance, device)
    assert error(name, found, values, importance) == pytest.approx(error(name, expected, values, importance), rel=0.01)
    assert sums[0].item() == pytest.approx(error(name, found, values), rel=1e-4)


def test_a_strip_gets_the_best_entries_for_its_steps_and_signs(name, device, monkeypatch):
    monkeypatch.setitem(iq.block_types.EMPHASIS, True, 0.0)
    kind, entries = IQ_TYPES[name], torch.from_numpy(codebook(name))
    values, importance = gaussian(19, 256).float().to(device), uneven_importance(32).to(device) + 0.01
    backend = iq.backend_for(values.device)
    d = backend.choose_d(name, values, None)[:, 0].contiguous()
    values, records = values[:, :32].contiguous(), torch.empty(19, 32, dtype=torch.uint8, device=device)
    rounded = backend.round_strip(name, values, importance, d, records).cpu()
    values, importance, records = values.cpu(), importance.cpu(), records.cpu().view(19, 4, 8)

    steps = (d.cpu().float()[:, None] * kind.unit * (2.0 * records[:, :, 5] + 1)).repeat_interleave(8, 1)
    signs = rounded.sign() if kind.sign_bits else torch.ones_like(rounded)
    shifts = 0 if kind.sign_bits else rounded / steps - (rounded / steps).round()
    targets, weights = values * signs / steps - shifts, importance.expand_as(values).reshape(-1, 1, kind.entry_size)
    best = ((targets.view(-1, 1, kind.entry_size) - entries).square() * weights).sum(2).amin(1)
    found = (((values - rounded) / steps).view(weights.shape).square() * weights).sum((1, 2))
    assert (found > 0.9999 * best).all() and found.sum() < 1.001 * best.sum()
    assert kind.sign_bits != 7 or (signs.view(-1, 8).prod(1) == 1).all()


def test_awkward_blocks_stay_finite_and_keep_most_of_their_values(name, device):
    values = torch.cat([*awkward().values(), torch.full((1, 256), torch.nan)])
    blocks, sums = encode(name, values, None, device)
    decoded = gguf_decode(name, blocks)
    assert decoded[:-1].isfinite().all() and decoded[-1].isnan().all() and sums.isnan().all()
    errors, squares = (decoded - values).double().square().sum(1), values.double().square().sum(1)
    for case, loss, total in zip(awkward(), errors, squares, strict=False):
        # IQ2 and IQ3 have no zero, so the neighbours of an outlier take a fifth of its size.
        assert loss <= (1.1 if case in ("outlier", "lone value") else 0.25) * total + 1e-60, case
