"""Conversions with the compiled CPU kernels: without torch, in batches, and with direct reads."""

import errno
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import quantkit
from quantkit.core.checkpoint import Weight
from quantkit.core.layout import Transfer
from quantkit.core.stored_tensor import StoredTensor
from quantkit.encodings.dense import dense_weight
from quantkit.encodings.ggml import Ggml
from quantkit.encodings.scaled import FP8, Scaled
from quantkit.executor import device_choice, direct_reads, tensor_io
from quantkit.executor.tasks import Job, plan_jobs
from quantkit.io import system
from quantkit.kernels.operand import CHANNEL
from tests.formats.gguf.test_mixes import write_legacy_imatrix
from tests.support import gguf_models, tiny

EXACT = ["fp32", "fp16", "fp8-block", "fp8-block:ue8m0", "ct-fp8:tensor", "int8", "gguf:q8_0", "gguf:q4_k_m"]


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 128}
    return gguf_models.generate("qwen3moe", tmp_path_factory.mktemp("experts"), **sizes)


@pytest.mark.slow
def test_no_format_and_no_way_back_imports_torch(tmp_path):
    source = gguf_models.generate("mistral", tmp_path / "source", hidden_size=256, head_dim=64)
    script = """if True:
        import sys, quantkit
        plugins = {each.name for each in quantkit.formats()} & {"w4a16", "nvfp4", "mxfp8"}
        for index, to in enumerate([*sys.argv[2:], *plugins]):
            there = quantkit.convert(sys.argv[1], str(index), to, device="cpu", calibrate="none")
            quantkit.convert(str(index), f"{index}-back", "bf16", device="cpu")
            assert (there.kernels, "torch" in sys.modules) == ("numba", False), to
    """
    subprocess.run([sys.executable, "-c", script, source, *EXACT], cwd=tmp_path, check=True)


@pytest.mark.parametrize("to", EXACT)
def test_batches_of_small_matrices_get_the_bytes_and_errors_that_torch_gives(to, experts, convert, monkeypatch):
    folder, report = convert(experts, to, device="cpu")
    monkeypatch.setattr(Job, "compiled_speed", 0)
    expected, with_torch = convert(experts, to, device="cpu")
    assert tiny.files_of(folder) == tiny.files_of(expected)
    assert report.tensor_errors == pytest.approx(with_torch.tensor_errors, rel=1e-3)


@pytest.mark.parametrize("to", ["bf16", "fp8-block:ue8m0", "ct-fp8:tensor", "ct-fp8:channel"])
@pytest.mark.parametrize("first", ["fp16", "fp8-block", "ct-fp8:tensor", "int8"])
def test_other_sources_get_the_bytes_that_torch_gives_in_short_bands(first, to, llama, convert, monkeypatch):
    source, _ = convert(llama, first, device="cpu")
    folder, _ = convert(source, to, device="cpu", max_memory="4MB")
    monkeypatch.setattr(Job, "compiled_speed", 0)
    assert tiny.files_of(folder) == tiny.files_of(convert(source, to, device="cpu")[0])


@pytest.mark.slow
def test_smoothing_and_importance_give_the_bytes_that_torch_gives(experts, tmp_path, convert, monkeypatch):
    imatrix = write_legacy_imatrix(tmp_path / "imatrix.dat", {"blk.0.attn_q.weight": np.linspace(0.1, 9, 256)})
    runs = [("int8", {"calibrate": None}), ("gguf:q4_0", {"imatrix": imatrix})]
    found = [tiny.files_of(convert(experts, to, device="cpu", **each)[0]) for to, each in runs]
    assert not any(tiny.files_of(convert(experts, to)[0]) in found for to, _ in runs)
    monkeypatch.setattr(Job, "compiled_speed", 0)
    assert found == [tiny.files_of(convert(experts, to, device="cpu", **each)[0]) for to, each in runs]


@pytest.mark.parametrize("to", ["bf16", "ct-fp8:tensor"])
@pytest.mark.parametrize(("scale", "words"), [(0, "a scale of zero"), (torch.nan, "NaN or infinity")])
def test_the_torch_encoder_refuses_a_damaged_scale_too(scale, words, to, tmp_path, convert, monkeypatch):
    tensors = tiny.block_fp8(tiny.llama())
    tensors[f"{tiny.DOWN}.weight_scale_inv"][1, 2] = scale
    monkeypatch.setattr(Job, "compiled_speed", 0)
    with pytest.raises(quantkit.CheckpointError, match=f"{tiny.DOWN}.* {words}"):
        convert(tiny.save(tmp_path / "in", tensors, quantization_config=tiny.BLOCK_FP8), to, device="cpu")


def test_neighbouring_matrices_are_read_and_written_together(experts, convert, monkeypatch):
    calls, write = [], tensor_io.write
    monkeypatch.setattr(
        tensor_io, "write", lambda path, tensor, data: [calls.append(len(data)), write(path, tensor, data)]
    )
    convert(experts, "ct-fp8", device="cpu")
    assert max(calls) >= 3 * 4 * 256 * 128  # all the experts of a layer


def test_a_mask_in_a_batch_stays_infinite_and_its_neighbours_are_converted(tmp_path, convert):
    tensors = tiny.llama() | {"model.attention_mask": torch.full((4, 16), -torch.inf, dtype=torch.bfloat16)}
    folder, _ = convert(tiny.save(tmp_path / "in", tensors, model_type="own"), "fp32", device="cpu")
    tiny.assert_same(tiny.load(folder), {name: each.float() for name, each in tensors.items()})


def test_workers_that_take_turns_do_not_block_a_shared_scale(experts, convert, monkeypatch):
    expected, _ = convert(experts, "ct-fp8:tensor", device="cpu")
    monkeypatch.setattr("quantkit.executor.local._MANY_TASKS", 1)
    found, _ = convert(experts, "ct-fp8:tensor", device="cpu", max_memory="2MB")
    assert tiny.files_of(found) == tiny.files_of(expected)


def job(encoding, parameters):
    shape = parameters // 4096, 4096
    parts = {key: StoredTensor("out", 0, part.dtype, part.shape) for key, part in encoding.parts(shape).items()}
    source = dense_weight("w", StoredTensor("in", 0, "BF16", shape))
    [planned] = plan_jobs([Transfer(source, Weight("w", shape, encoding, parts))])
    return planned


@pytest.mark.parametrize(
    ("encoding", "parameters", "cores", "stays"),
    [
        (Scaled(FP8, CHANNEL), 70e9, 8, True),
        (Scaled(FP8, CHANNEL), 70e9, 1, False),
        (Ggml("Q4_K"), 1e8, 2, True),
        (Ggml("Q4_K"), 8e9, 8, False),
    ],
)
def test_a_gpu_is_started_only_where_the_cpu_would_be_slower(encoding, parameters, cores, stays, monkeypatch):
    monkeypatch.setattr(device_choice, "count_cores", lambda: cores)
    assert device_choice.cpu_keeps_up([job(encoding, int(parameters))]) == stays


@pytest.mark.parametrize("refused", [False, True])
@pytest.mark.parametrize(("offset", "size"), [(0, 1 << 20), (4097, (9 << 20) + 5), (4095, direct_reads.SMALLEST_BYTES)])
def test_a_range_at_any_offset_is_read_whole_cached_or_not(offset, size, refused, tmp_path, monkeypatch):
    real_open, direct = os.open, []

    def recording_open(path, flags, *rest):
        if flags & getattr(os, "O_DIRECT", 0):
            direct.append(path)
            if refused:
                raise OSError(errno.EINVAL, "Invalid argument")
        return real_open(path, flags, *rest)

    file = tmp_path / "file"
    data, tensor = (
        np.random.default_rng(0).integers(256, size=size, dtype=np.uint8),
        StoredTensor(str(file), offset, "U8", (size,)),
    )
    monkeypatch.setattr(os, "open", recording_open)
    file.write_bytes(b"x" * offset + data.tobytes() + b"x" * 7)
    for cached in (True, False):
        monkeypatch.setattr(system, "is_cached", lambda *_, cached=cached: cached)
        direct.clear()
        tensor_io.read(tensor, found := np.zeros(size, np.uint8), once=True)
        assert found.tobytes() == data.tobytes()
        assert bool(direct) == (not cached and hasattr(os, "O_DIRECT"))
    os.truncate(file, offset + size - 1)
    with pytest.raises(quantkit.CheckpointError, match="shrank"):
        tensor_io.read(tensor, found, once=True)


@pytest.mark.skipif(not hasattr(os, "RWF_NOWAIT"), reason="needs a Python with the flag, for comparison")
def test_a_python_without_preadv2_tells_what_is_cached(tmp_path, monkeypatch):
    """conda-forge builds Python against an old C library, which leaves out `os.RWF_NOWAIT`."""
    no_wait = os.RWF_NOWAIT
    monkeypatch.delattr(os, "RWF_NOWAIT")
    assert no_wait == system._RWF_NOWAIT
    with open(tmp_path / "file", "w+b", buffering=0) as file:
        file.write(bytes(1 << 20))
        assert system.is_cached(file.fileno(), 1 << 19)
    monkeypatch.setattr(system, "_preadv2", None)
    tensor_io.read(StoredTensor(file.name, 0, "U8", (1 << 20,)), found := np.ones(1 << 20, np.uint8), once=True)
    assert not found.any()
