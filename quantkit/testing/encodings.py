"""Check that an `Encoding` has the properties that the executor and calibration rely on."""

import pickle
from dataclasses import replace

import torch
from torch import Tensor

from quantkit.core.dtypes import DTYPES, torch_dtype
from quantkit.core.encoding import ArrayBand, Band, Encoding, Statistics
from quantkit.encodings.dense import VALUES, Dense
from quantkit.kernels.arrays import as_float32
from quantkit.testing.model import random_matrix, relative_error


def check_encoding(encoding: Encoding, shape: tuple[int, int] = (256, 512)) -> None:
    """Assert that `encoding` follows the protocol on a random matrix, on the CPU and on a GPU if there is one."""
    copy = pickle.loads(pickle.dumps(encoding))
    assert (copy, hash(copy)) == (encoding, hash(encoding)), "encodings must compare by value: use a frozen dataclass"
    rows = random_matrix(shape).float()
    statistics = Statistics(float(rows.abs().max()) if encoding.needs_amax else None, shape=shape)
    on_cpu = _check_on_device(encoding, rows, statistics)
    check_compiled_kernels(encoding, rows, statistics)
    if not torch.cuda.is_available():
        return
    on_gpu = _check_on_device(encoding, rows.cuda(), statistics)
    moved = Band(encoding, shape, {key: part.cuda() for key, part in on_cpu.parts.items()})
    assert moved.decode().cpu().equal(on_cpu.decode()), "a GPU decodes the same bytes to different values"
    if encoding.depends_on_device(False):
        errors = [relative_error(each.decode().cpu(), rows) for each in (on_cpu, on_gpu)]
        assert max(errors) <= 1.02 * min(errors), "the CPU and the GPU differ in error"
    else:
        assert _hashes(on_gpu) == _hashes(on_cpu), "a GPU gives different bytes, so depends_on_device must be true"


def _check_on_device(encoding: Encoding, rows: Tensor, statistics: Statistics) -> Band:
    before, shape = rows.clone(), statistics.shape
    whole, again, banded, fused = (_filled_band(encoding, shape, rows, byte) for byte in (0x00, 0xFF, 0x55, 0xAA))
    encoding.encode(rows, whole, statistics)
    encoding.encode(rows, again, statistics)
    assert rows.equal(before), "encode changed its input"
    assert _hashes(whole) == _hashes(again), "encode leaves some bytes unwritten, or is not deterministic"

    stored, values = _hashes(whole), whole.decode()
    assert (values.dtype, tuple(values.shape), values.device) == (torch.float32, shape, rows.device)
    assert _hashes(whole) == stored, "decode changed the band"
    edge = min(encoding.row_alignment(shape), shape[0])
    for start, stop in [(0, edge), (edge, shape[0])] if edge < shape[0] else [(0, edge)]:
        encoding.encode(rows[start:stop], banded.rows(start, stop), statistics)
        assert whole.rows(start, stop).decode().equal(values[start:stop]), "a band and the whole decode differently"
    assert _hashes(banded) == stored, "the bytes depend on how the matrix is cut into bands"

    error, squares = encoding.transcode(Band(Dense("F32"), shape, {VALUES: rows}), fused, statistics).sum(0).tolist()
    assert _hashes(fused) == stored, "transcode and encode give different bytes"
    assert abs((error / squares) ** 0.5 - relative_error(values, rows)) < 1e-4, "transcode reports a wrong error"
    _check_lattice(encoding, rows, statistics)
    return whole


def check_compiled_kernels(encoding: Encoding, rows: Tensor, statistics: Statistics) -> None:
    """Compare the compiled CPU kernels, if there are any, with `decode` and `encode`, on float32 and bf16 `rows`."""
    shape, importance = statistics.shape, statistics.importance
    for dtype in ("F32", "BF16"):
        source = Band(Dense(dtype), shape, {VALUES: rows.to(torch_dtype(dtype))})
        expected, found = (_filled_band(encoding, shape, rows, byte) for byte in (0x00, 0xFF))
        encoding.encode(values := source.decode(), expected, statistics)
        if encoding.decodes_arrays(shape):
            decoded = torch.from_numpy(as_float32(_as_arrays(expected).decode()))
            assert decoded.equal(expected.decode()), "decode_arrays and decode give different values"
        if not encoding.encoding_speed(shape, importance is not None):
            continue
        arguments = replace(statistics, importance=None), None if importance is None else importance.numpy()
        error, squares = encoding.encode_arrays(_as_arrays(source), _as_arrays(found), *arguments)
        ours, theirs = (relative_error(each.decode(), values) for each in (found, expected))
        assert abs((error / squares) ** 0.5 - ours) < 1e-4, "encode_arrays reports a wrong error"
        if encoding.depends_on_device(importance is not None):
            assert ours <= 1.001 * theirs, "encode_arrays has more error than encode"
        else:
            assert _hashes(found) == _hashes(expected), "encode_arrays and encode give different bytes"


def _as_arrays(band: Band) -> ArrayBand:
    parts = {
        key: band.parts[key].view(torch.uint8).numpy().view(DTYPES[part.dtype].numpy_name)
        for key, part in band.encoding.parts(band.shape).items()
    }
    return ArrayBand(band.encoding, band.shape, parts)


def _check_lattice(encoding: Encoding, rows: Tensor, statistics: Statistics) -> None:
    generator = torch.Generator().manual_seed(0)
    importance = (0.5 + torch.rand(rows.shape[1], generator=generator)).to(rows.device).expand_as(rows)
    out = _filled_band(encoding, statistics.shape, rows, 0xFF)
    if lattice := encoding.lattice(rows, out, replace(statistics, importance=encoding.stored_importance(importance))):
        assert len(lattice.levels) <= 256 and (lattice.levels.diff() > 0).all(), "the levels must ascend"
        indices = torch.randint(len(lattice.levels), rows.shape, generator=generator).to(rows.device)
        lattice.store(indices.to(torch.uint8))
        expected = lattice.steps * lattice.levels[indices] - (0 if lattice.offsets is None else lattice.offsets)
        assert relative_error(out.decode(), expected) < 1e-5, "decode does not give the lattice's values"


def _filled_band(encoding: Encoding, shape: tuple[int, int], like: Tensor, byte: int) -> Band:
    parts = {
        key: like.new_empty(part.shape, dtype=torch_dtype(part.dtype)) for key, part in encoding.parts(shape).items()
    }
    for part in parts.values():
        part.view(-1).view(torch.uint8).fill_(byte)
    return Band(encoding, shape, parts)


def _hashes(band: Band) -> dict[str, int]:
    """Hash each part's bytes, so that a failed assertion does not print them."""
    return {key: hash(part.reshape(-1).view(torch.uint8).cpu().numpy().tobytes()) for key, part in band.parts.items()}
