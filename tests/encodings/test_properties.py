"""Properties of every encoding, over random shapes and values. Each test is seeded by its id."""

import itertools
import random

import pytest
import torch

from quantkit.architectures.gguf.transforms import Interleave, NegativeExp, Plus, SplitKeysAndValues, Transposed
from quantkit.core.dtypes import FLOATS, torch_dtype
from quantkit.core.encoding import Band, Statistics
from quantkit.encodings import dense
from quantkit.encodings.dense import VALUES, Dense
from quantkit.encodings.ggml import BLOCKS, ENCODABLE, Ggml
from quantkit.encodings.rearranged import Rearranged
from quantkit.encodings.scaled import CODES, FP8, INT8, SCALES, Scaled
from quantkit.executor.devices import one_thread_per_operation
from quantkit.kernels.ggml import BLOCK_TYPES, LEVELS
from quantkit.kernels.operand import CHANNEL, TENSOR, Block
from tests.support.ggml_oracle import gguf_decode
from tests.support.kernel_cases import same_bytes
from tests.support.random_weights import matrix

LAYOUTS = [TENSOR, CHANNEL, Block(128, 128), Block(64, 64), Block(32, 32), Block(1, 32), Block(96, 48)]
SCALINGS = [*((dtype, False) for dtype in FLOATS), ("F32", True), ("F8_E8M0", True)]
SCALED = [Scaled(codes, block, *scaling) for codes in (FP8, INT8) for block in LAYOUTS for scaling in SCALINGS]


@pytest.fixture
def rng(request):
    return random.Random(request.node.name)


@pytest.fixture(autouse=True)
def one_thread():
    with one_thread_per_operation():
        yield


def ragged(rng):
    return tuple(rng.choice([1, rng.randint(2, 40), rng.randint(41, 300), 128, 256]) for _ in range(2))


def blank(encoding, shape):
    """Return a band filled with a pattern that reveals any byte left unwritten."""
    parts = {key: torch.empty(part.shape, dtype=torch_dtype(part.dtype)) for key, part in encoding.parts(shape).items()}
    for part in parts.values():
        part.view(torch.uint8).fill_(0x55)
    return Band(encoding, shape, parts)


def plain(values):
    return Band(Dense("F32"), tuple(values.shape), {VALUES: values})


def encoded(rng, encoding, source, importance=None):
    """Encode the whole matrix, and check that random bands of it encode and decode to the same result."""
    values = source.decode()
    statistics, before = Statistics(values.abs().max().item(), importance), values.clone()
    whole, banded = blank(encoding, source.shape), blank(encoding, source.shape)
    encoding.encode(values, whole, statistics)
    assert same_bytes(values, before)

    rows, decoded = source.shape[0], whole.decode()
    steps = encoding.row_alignment(source.shape), source.encoding.row_alignment(source.shape)
    cuts = [row for row in range(1, rows) if not any(row % step for step in steps)]
    for start, stop in itertools.pairwise([0, *sorted(rng.sample(cuts, min(3, len(cuts)))), rows]):
        encoding.transcode(source.rows(start, stop), banded.rows(start, stop), statistics)
        assert same_bytes(whole.rows(start, stop).decode(), decoded[start:stop])
    assert all(same_bytes(banded.parts[key], part) for key, part in whole.parts.items())
    return whole


@pytest.mark.parametrize("dtype", FLOATS)
def test_dense(rng, dtype):
    for _ in range(30):
        values = matrix(rng, ragged(rng), largest=torch.finfo(torch_dtype(dtype)).max)
        band = encoded(rng, Dense(dtype), plain(values))
        assert same_bytes(band.parts[VALUES], values.to(torch_dtype(dtype)))
        assert same_bytes(band.decode(), band.parts[VALUES].float())
        assert band.decode().isfinite().all()


def block_numbers(encoding, shape):
    """For each element, the index of its scale among the flattened scales."""
    down, across = (
        torch.arange(length) // (size or length) for length, size in zip(shape, encoding.block, strict=True)
    )
    return down[:, None] * (across[-1] + 1) + across


def check_scaled(band, values, tight=True):
    encoding, numbers = band.encoding, block_numbers(band.encoding, band.shape)
    scales, fp8 = band.parts[SCALES].float().flatten(), encoding.codes == FP8
    assert (scales.isfinite() & (scales > 0)).all()
    if encoding.power_of_two:
        assert (scales.frexp().mantissa == 0.5).all()
    decoded = band.parts[CODES].float() * scales[numbers]
    assert same_bytes(band.decode(), decoded)
    assert not decoded[values == 0].any()

    # Half a step. E4M3 has three bits of mantissa, and steps of 2^-9 among its subnormals.
    step = scales[numbers].double()
    bound = torch.maximum(values.abs() / 16, step / 1024) if fp8 else step / 2
    assert ((decoded.double() - values).abs() <= bound * 1.0001).all()
    if tight:  # or a large scale would excuse any error
        largest = torch.zeros_like(scales).scatter_reduce(0, numbers.flatten(), values.abs().flatten(), "amax")
        needed = largest.clamp_min(1e-4 if fp8 and encoding.block.columns else 1e-12) / (448 if fp8 else 127)
        slack = 2.0**-24 if encoding.scale_dtype == "F16" else 0
        assert (scales <= needed * (2 if encoding.power_of_two else 1.004) + slack).all()


def largest_for(*encodings):
    return 8e6 if any(each.scale_dtype == "F16" for each in encodings) else 1e38


@pytest.mark.slow
@pytest.mark.parametrize("encoding", SCALED, ids=lambda each: f"{each.label} {each.scale_dtype}")
def test_scaled(rng, encoding):
    for _ in range(8):
        values = matrix(rng, ragged(rng), largest_for(encoding))
        check_scaled(encoded(rng, encoding, plain(values)), values)


@pytest.mark.slow
def test_scaled_from_scaled(rng):
    for _ in range(150):
        first, second = rng.choices(SCALED, k=2)
        source = encoded(rng, first, plain(matrix(rng, ragged(rng), largest_for(first, second))))
        values, out = source.decode(), blank(second, source.shape)
        second.transcode(source, out, Statistics(values.abs().max().item()))
        keeps_scales = second.power_of_two and (first.codes, first.block) == (second.codes, second.block)
        check_scaled(out, values, tight=not keeps_scales)
        if not keeps_scales:
            assert same_bytes(encoded(rng, second, source).decode(), out.decode())


@pytest.mark.slow
def test_a_band_too_wide_for_the_cache_gives_the_same_result_in_pieces(rng, monkeypatch):
    choices = [*SCALED, *[Dense("BF16"), Dense("F32")] * 10]
    for _ in range(150):
        first, second, values = rng.choice(choices), rng.choice(choices), matrix(rng, ragged(rng))
        first = first.transposed() if rng.random() < 0.2 else first
        source, whole, cut = (blank(each, tuple(values.shape)) for each in (first, second, second))
        first.encode(values, source, Statistics(values.abs().max().item()))
        statistics = Statistics(first.amax(source).max().item())
        sums = second.transcode(source, whole, statistics).sum(0)
        with monkeypatch.context() as patch:
            patch.setattr(dense, "CPU_BAND_ELEMENTS", int(10 ** rng.uniform(2, 4.5)))
            assert first.amax(source).max().item() == statistics.amax
            torch.testing.assert_close(second.transcode(source, cut, statistics).sum(0), sums, rtol=1e-3, atol=0)
        assert all(same_bytes(cut.parts[key], part) for key, part in whole.parts.items()), (first, second)


def test_a_transposed_encoding_reads_the_transposed_parts(rng):
    for encoding in rng.choices(SCALED, k=40):
        band = encoded(rng, encoding, plain(matrix(rng, ragged(rng))))
        parts = {key: part.T.contiguous() for key, part in band.parts.items()}
        assert same_bytes(Band(encoding.transposed(), band.shape[::-1], parts).decode(), band.decode().T)


@pytest.mark.slow
def test_values_beyond_an_encodings_range_never_look_valid(rng):
    """The executor rechecks a band only if its error sums are not finite, and then checks only the decoded values."""
    for encoding in [*SCALED, *map(Dense, FLOATS), *map(Ggml, ENCODABLE)]:
        for largest in (10 ** rng.uniform(4, 10), 10 ** rng.uniform(10, 38), torch.finfo(torch.float32).max):
            values, out = matrix(rng, (3, 256)), blank(encoding, (3, 256))
            values[1, 7] = largest = largest * rng.choice([1, -1])
            sums = encoding.transcode(plain(values), out, Statistics(abs(largest)))
            if out.decode().isfinite().all():
                assert out.decode()[1, 7].item() == pytest.approx(largest, rel=0.13), encoding
            else:
                assert not sums.sum().isfinite(), encoding


@pytest.mark.slow
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("name", ENCODABLE)
def test_ggml(rng, name, weighted):
    grid = BLOCK_TYPES[name].grid
    levels = torch.tensor(LEVELS) if grid.nonlinear else torch.arange(grid.low, grid.high + 1)
    step = 2 * levels.diff().max() / (levels[-1] - levels[0])  # of a grid from -1 to 1
    floor = (
        2.0**-24 * grid.scale_high * levels.abs().max()
    )  # the smallest float16 factor, times the largest scale and level
    for _ in range(25):
        shape = rng.choice([1, rng.randint(2, 30)]), grid.size * rng.randint(1, 768 // grid.size)
        values = matrix(rng, shape, largest=3e4)
        importance = torch.tensor([rng.lognormvariate(0, 1) for _ in range(shape[1])]) if weighted else None
        band = encoded(rng, Ggml(name), plain(values), importance)
        decoded = gguf_decode(name, band.parts[BLOCKS])
        assert same_bytes(band.decode(), decoded)

        # A search may clip one weight to suit the others, so the bound is on each block's root mean square.
        weights = (importance if weighted else torch.ones(1)).expand(shape).reshape(-1, grid.size)
        values, decoded = values.view(-1, grid.size), decoded.view(-1, grid.size)
        errors = ((decoded - values).double().square() * weights).sum(1).div(weights.sum(1)).sqrt()
        assert (errors <= values.abs().amax(1) * step / 2 + floor).all()
        assert not decoded[~values.any(1)].any()


def rearrangement(rng, kind):
    """A transform, a shape that suits it, and the same change written with other operations."""
    heads, columns, half = rng.randint(1, 4), 32 * rng.randint(1, 4), rng.randint(1, 9)
    if kind == "rope":
        permute = lambda x: [x.view(heads, 2, half, -1).swapaxes(1, 2).flatten(0, 2)]  # noqa: E731
        return Interleave(0, 2, half), (heads * 2 * half, columns), permute
    if kind == "rows after a start":
        regroup = lambda x: [torch.cat([x[:5], x[5:].view(heads, 3, half, -1).swapaxes(0, 1).flatten(0, 2)])]  # noqa: E731
        return Interleave(0, heads, 3, half, 5), (5 + heads * 3 * half, columns), regroup
    if kind == "columns":
        regroup = lambda x: [x.view(half, heads, 2, 16).swapaxes(1, 2).flatten(1)]  # noqa: E731
        return Interleave(1, heads, 2, 16), (half, heads * 32), regroup
    if kind == "transposed":
        return Transposed(), (columns, half), lambda x: [x.T]
    if kind == "plus one":
        return Plus(1.0), (half, columns), lambda x: [x + 1]

    def split(x):
        return [torch.cat([head[:32].T for head in x.chunk(heads)]), torch.cat([head[32:] for head in x.chunk(heads)])]

    return SplitKeysAndValues(32, half), (heads * (32 + half), columns), split


@pytest.mark.parametrize("kind", ["rope", "rows after a start", "columns", "transposed", "plus one", "keys and values"])
def test_rearranged_stores_what_its_inner_encodings_would(rng, kind):
    choices = [*map(Dense, FLOATS), *(Ggml(name) for name in ENCODABLE if BLOCK_TYPES[name].grid.size == 32)]
    for _ in range(20):
        transform, shape, change = rearrangement(rng, kind)
        values = matrix(rng, shape, largest=3e4)
        inner = tuple(rng.choice(choices) for _ in change(values))
        band = encoded(rng, Rearranged(transform, inner), plain(values))
        for encoding, piece, part, back in zip(
            inner, change(values), band.parts.values(), change(band.decode()), strict=True
        ):
            expected = encoded(rng, encoding, plain(piece.contiguous()))
            assert same_bytes(part.flatten(), *(each.flatten() for each in expected.parts.values()))
            torch.testing.assert_close(back, expected.decode(), rtol=0, atol=2.0**-23 if kind == "plus one" else 0)


def test_a_negative_exponential_round_trips(rng):
    for _ in range(20):
        values = matrix(rng, (1, rng.randint(1, 64))).clamp(-80, 80)
        band = encoded(rng, Rearranged(NegativeExp(Plus(0.0)), (Dense("F32"),)), plain(values))
        torch.testing.assert_close(band.parts["0"], -values.exp(), rtol=1e-6, atol=0)
        torch.testing.assert_close(band.decode(), values, rtol=2.0**-23, atol=2.0**-23)
