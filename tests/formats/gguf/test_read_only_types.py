"""Q2_0 and F8_E4M3, which the `gguf` package lacks, and the scale tensors beside FP8 matrices."""

import ctypes
from pathlib import Path

import pytest
import torch

import quantkit
from quantkit.core.encoding import Band
from quantkit.encodings.ggml import BLOCKS, Ggml
from quantkit.io.containers.ggml_types import GGML_TYPES
from quantkit.io.containers.gguf import TensorInfo, Value, lay_out_file, read_header
from tests.support import language, llama_cpp
from tests.support.ggml_oracle import library
from tests.support.gguf_models import generate


@pytest.mark.skipif(library() is None, reason="needs llama-quantize on PATH, with its libggml-base")
@pytest.mark.parametrize("name", ["Q2_0", "F8_E4M3"])
def test_blocks_decode_as_in_ggml(name):
    shape = 7, 192
    generator = torch.Generator().manual_seed(0)
    blocks = torch.randint(0, 256, (7, GGML_TYPES[name].nbytes(192)), dtype=torch.uint8, generator=generator)
    expected, decode = torch.empty(shape), getattr(library(), f"dequantize_row_{name.lower()}")
    decode.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64]
    decode(blocks.data_ptr(), expected.data_ptr(), expected.numel())
    found = Band(Ggml(name), shape, {BLOCKS: blocks}).decode()
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def with_fp8_matrices(file, out):
    """Store each projection of an F32 file as E4M3, with a scale for each matrix and one for its inputs."""
    header, tensors = read_header(file), {}
    for name, info in header.tensors.items():
        data = bytearray(Path(info.path).read_bytes()[info.offset : info.offset + info.nbytes])
        values = torch.frombuffer(data, dtype=torch.float32).view(info.shape)
        tensors[name] = "F32", values
        if name.startswith("blk.") and values.ndim > 1 and "_inp" not in name:
            scales = values.abs().amax((-2, -1), keepdim=True) / 448
            tensors[name] = "F8_E4M3", (values / scales).to(torch.float8_e4m3fn)
            tensors[name.replace(".weight", ".scale")] = "F32", scales.flatten()
            tensors[name.replace(".weight", ".input_scale")] = "F32", torch.ones(scales.numel())
    infos = {name: TensorInfo(kind, tuple(values.shape)) for name, (kind, values) in tensors.items()}
    head, _, (_, placed) = lay_out_file(out.name, header.metadata | {"general.file_type": Value("u32", 42)}, infos)
    with out.open("wb") as stream:
        stream.write(head)
        for name, (_, values) in tensors.items():
            stream.seek(placed[name].offset)
            stream.write(values.view(torch.uint8).numpy().tobytes() + bytes(-placed[name].nbytes % 32))
    return out


@pytest.mark.slow
def test_fp8_matrices_are_multiplied_by_their_scales(tmp_path):
    quantkit.convert(generate("mixtral", tmp_path / "source"), tmp_path / "f32.gguf", "gguf:f32")
    fp8 = with_fp8_matrices(tmp_path / "f32.gguf", tmp_path / "fp8.gguf")
    assert quantkit.validate(fp8).ok
    report = quantkit.convert(fp8, tmp_path / "back.gguf", "gguf:f32")
    assert any(each.name.endswith(".input_scale") for each in report.dropped)
    (text := tmp_path / "text.txt").write_text(language.HELD_OUT_TEXT[:2000])
    theirs, ours = (llama_cpp.log_probabilities(file, text, 32, 1)[0] for file in (fp8, tmp_path / "back.gguf"))
    assert abs(theirs - ours).mean() < 0.02
