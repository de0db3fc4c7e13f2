"""ggml's own encoder, through ctypes, and helpers that call quantkit's."""

import ctypes
import shutil
from functools import cache
from pathlib import Path

import gguf
import torch

from quantkit.core.encoding import Band, Statistics
from quantkit.encodings.dense import VALUES, Dense
from quantkit.encodings.ggml import BLOCKS
from quantkit.encodings.ggml_writable import ggml_encoding
from quantkit.io.containers.ggml_types import GGML_TYPES

DTYPES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}


@cache
def library():
    """Load libggml-base from the llama.cpp on PATH, or return None."""
    program = shutil.which("llama-quantize")
    paths = sorted((Path(program).resolve().parents[1] / "lib").glob("libggml-base.*")) if program else []
    if not paths:
        return None
    found = ctypes.CDLL(str(paths[0]))
    pointer, count = ctypes.c_void_p, ctypes.c_int64
    found.ggml_quantize_chunk.argtypes = [ctypes.c_int, pointer, pointer, count, count, count, pointer]
    found.ggml_quantize_chunk.restype = ctypes.c_size_t
    return found


def ggml_encode(name, values, importance=None):
    values, (rows, columns) = values.float().contiguous(), values.shape
    out = torch.empty(rows, GGML_TYPES[name].nbytes(columns), dtype=torch.uint8)
    weights = None if importance is None else importance.data_ptr()
    written = library().ggml_quantize_chunk(
        GGML_TYPES[name].id, values.data_ptr(), out.data_ptr(), 0, rows, columns, weights
    )
    assert written == out.numel()
    return out


def gguf_decode(name, blocks):
    return torch.from_numpy(gguf.dequantize(blocks.cpu().numpy(), gguf.GGMLQuantizationType[name]))


def bands(name, values):
    """Return `values` as a source band, and a target band filled with a pattern that shows any unwritten byte."""
    shape, encoding = tuple(values.shape), ggml_encoding(name)
    blocks = values.new_full(encoding.parts(shape)[BLOCKS].shape, 0xFE, dtype=torch.uint8)
    return Band(Dense(DTYPES[values.dtype]), shape, {VALUES: values}), Band(encoding, shape, {BLOCKS: blocks})


def encode(name, values, importance=None, device="cpu"):
    """Encode with quantkit. Return the blocks and the reported sums of squared errors and values, on the CPU."""
    source, out = bands(name, values.to(device))
    statistics = Statistics(importance=None if importance is None else importance.to(device))
    sums = out.encoding.transcode(source, out, statistics)
    return out.parts[BLOCKS].cpu(), sums.double().sum(0).cpu()


def error(name, blocks, values, importance=None):
    squares = (gguf_decode(name, blocks).double() - values.double()).square()
    return (squares if importance is None else squares * importance).sum().item()


def uneven_importance(columns, spread=1.5):
    """Return log-normal importance, with zeros for some columns that calibration never activated."""
    importance = (spread * torch.randn(columns, generator=torch.Generator().manual_seed(1))).exp()
    importance[5::37] = 0
    return importance
