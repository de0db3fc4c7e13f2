"""Tensor types compared with llama-quantize's; type overrides; importance matrices; files made by llama.cpp."""

import struct

import gguf
import numpy as np
import pytest
import torch

import quantkit
from quantkit.formats.gguf.mixes import MIXES
from tests.support import gguf_models, language, llama_cpp, tiny
from tests.support.gguf_models import generate, planned_types, tensors_of, types_of

pytestmark = pytest.mark.slow

WIDE = {"hidden_size": 256, "intermediate_size": 256}
SHAPES = {
    "deep": ("mistral", WIDE | {"num_hidden_layers": 17, "num_key_value_heads": 1}),
    "tied, with fallbacks": ("llama-llama3", {"num_hidden_layers": 8}),
    "8 experts": ("mixtral", WIDE | {"num_local_experts": 8}),
    "shared experts": ("qwen2moe", WIDE | {"num_hidden_layers": 8, "moe_intermediate_size": 256}),
    "linear attention": ("qwen35", WIDE | {"num_hidden_layers": 9}),
    "latent attention": ("deepseek3", WIDE | {"n_routed_experts": 4, "n_group": 2, "topk_group": 1}),
    "gpt2": ("gpt2", {"hidden_size": 256, "n_inner": 512}),
}
DOWN = "blk.0.ffn_down.weight"


@pytest.mark.parametrize("shape", SHAPES)
def test_every_mix_picks_the_types_of_llama_quantize(shape, tmp_path):
    name, changes = SHAPES[shape]
    source = generate(name, tmp_path / "source", **changes)
    quantkit.convert(source, tmp_path / "f32.gguf", "gguf:f32")
    for mix in MIXES.keys() - {"mxfp4", "nvfp4"}:
        assert planned_types(source, mix, tmp_path) == llama_cpp.chosen_types(tmp_path / "f32.gguf", mix), mix


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return generate("mistral", tmp_path_factory.mktemp("wide") / "wide", **WIDE)


def converted(source, file, to, **arguments):
    return file, quantkit.convert(source, file, to, **arguments)


def test_each_fallback_is_reported(tmp_path):
    source = generate("mistral", tmp_path / "source", intermediate_size=80)
    file, report = converted(source, tmp_path / "out.gguf", "gguf:q4_k")
    assert {types_of(file)[name] for name in (DOWN, "blk.0.attn_q.weight")} == {"F16", "Q5_0"}
    assert any("Q4_K" in each and "rows of 128, fell back to Q5_0" in each for each in report.warnings)
    assert any(DOWN in each and "rows of 80, fell back to F16" in each for each in report.warnings)
    assert [each.name for each in report.kept] == [DOWN, "blk.1.ffn_down.weight"]
    assert quantkit.inspect(file).format == "gguf:q4_k_m"


def test_options_set_types_by_pattern(wide, tmp_path):
    options = {"types": r"attn_*=q4_0, layers.1.self_attn.v_proj=Q5_1,re:^token.{1,2}embd:f16", "pure": "true"}
    types = types_of(converted(wide, tmp_path / "out.gguf", "gguf:q5_0", options=options, skip=["down_proj"])[0])
    expected = {"blk.0.attn_v": "Q4_0", "blk.1.attn_v": "Q5_1", "token_embd": "F16", "output": "Q5_0"}
    expected |= {"blk.1.ffn_down": "BF16", "blk.0.attn_norm": "F32"}
    assert {name: types[f"{name}.weight"] for name in expected} == expected
    for types, error, words in (
        ("attn_v", quantkit.UsageError, "PATTERN=TYPE"),
        ("attn_v=q2_0", quantkit.UsageError, "q2_0 is not one of"),
        ("attn_x=q8_0", quantkit.CheckpointError, "'attn_x' matches no module that this format quantizes"),
        ("re:(=q8_0", quantkit.UsageError, "-o types .* is not a valid regular expression"),
    ):
        with pytest.raises(error, match=words):
            quantkit.convert(wide, tmp_path / "no.gguf", "gguf", options={"types": types})


@pytest.mark.parametrize("to", tiny.QUANTIZED)
def test_fp8_and_int8_convert_in_one_pass(wide, convert, tmp_path, to):
    folder, _ = convert(wide, to)
    direct, _ = converted(folder, tmp_path / "direct.gguf", "gguf:q8_0", max_memory="2MB")
    via_fp32, _ = converted(convert(folder, "fp32")[0], tmp_path / "via_fp32.gguf", "gguf:q8_0")
    first, second = tensors_of(direct), tensors_of(via_fp32)
    assert all(first[name].data.tobytes() == second[name].data.tobytes() for name in second)


@pytest.mark.parametrize("mix", ["q4_k_m", "q2_k", "iq3_s", "tq2_0"])
def test_files_of_llama_quantize_are_read(wide, convert, tmp_path, mix):
    plain = gguf_models.rewritten(converted(wide, tmp_path / "ours.gguf", "gguf:bf16")[0], tmp_path / "plain.gguf")
    llama_cpp.run("llama-quantize", plain, file := tmp_path / "theirs.gguf", mix, 1)
    assert quantkit.inspect(file).format == f"gguf:{mix}"
    found, tensors = tiny.load(convert(file, "fp32")[0]), tensors_of(file)
    down, queries = (
        torch.from_numpy(gguf.dequantize(tensors[x].data, tensors[x].tensor_type))
        for x in (DOWN, "blk.0.attn_q.weight")
    )
    assert found[f"{tiny.DOWN}.weight"].equal(down)
    assert found["model.layers.0.self_attn.q_proj.weight"][33].equal(queries[3])
    if mix in MIXES:
        copy, report = converted(file, tmp_path / "copy.gguf", f"gguf:{mix}")
        assert report.relative_error == 0
        assert all(tensor.data.tobytes() == tensors[name].data.tobytes() for name, tensor in tensors_of(copy).items())
        assert quantkit.inspect(convert(file, "fp8-block")[0]).roles[0].encoding == "fp8 128x128"


def write_legacy_imatrix(file, entries):
    with file.open("wb") as handle:
        handle.write(struct.pack("<i", len(entries)))
        for name, values in entries.items():
            handle.write(struct.pack("<i", len(name)) + name.encode() + struct.pack("<ii", 3, values.size))
            handle.write(values.astype("<f4").tobytes())
    return file


def test_importances_reach_their_own_expert_and_columns(tmp_path):
    source, name = generate("mixtral", tmp_path / "source", **WIDE), "blk.1.ffn_down_exps.weight"
    importance = np.ones((4, 256))
    importance[2, ::8], importance[3] = 1000, 0  # the last expert saw no token
    imatrix = write_legacy_imatrix(tmp_path / "imatrix.dat", {name: importance})
    file, report = converted(source, tmp_path / "out.gguf", "gguf:q4_k_s", imatrix=imatrix)
    assert any("gives no importances for blk.0.attn_q" in each for each in report.warnings)
    exact = tensors_of(converted(source, tmp_path / "f32.gguf", "gguf:f32")[0])[name].data
    errors = (gguf.dequantize(tensors_of(file)[name].data, gguf.GGMLQuantizationType.Q4_K) - exact) ** 2
    ratios = errors[:, :, ::8].mean((1, 2)) / errors.mean((1, 2))
    assert ratios[2] < 0.4
    assert ratios[[0, 1, 3]] == pytest.approx(1, abs=0.1)


def test_both_file_forms_of_llama_imatrix(wide, tmp_path):
    (tmp_path / "text.txt").write_text(language.HELD_OUT_TEXT[:600])
    model, outputs = converted(wide, tmp_path / "f32.gguf", "gguf:f32")[0], []
    for form in ("gguf", "dat"):
        flags = "-c", 128, "-t", 1, "--output-format", form, "-o", tmp_path / f"imatrix.{form}"
        llama_cpp.run("llama-imatrix", "-m", model, "-f", tmp_path / "text.txt", *flags)
        outputs.append(converted(wide, tmp_path / f"{form}.gguf", "gguf:q2_k_s", imatrix=flags[-1]))
        assert quantkit.validate(tmp_path / f"{form}.gguf", engine="llama.cpp", deep=True).ok
        assert outputs[-1][1].warnings == []
    assert quantkit.diff(outputs[0][0], outputs[1][0]).relative_error < 0.02  # their sums are rounded differently
    llama_cpp.run(
        "llama-quantize", "--imatrix", tmp_path / "imatrix.gguf", model, tmp_path / "theirs.gguf", "q2_k_s", 1
    )
    assert types_of(outputs[0][0]) == types_of(tmp_path / "theirs.gguf")


@pytest.mark.parametrize(
    ("entries", "words"),
    [
        ({DOWN: np.ones(255)}, "255 values for blk.0.ffn_down.weight, which needs 256"),
        ({"blk.9.other.weight": np.ones(256)}, "no entry for any tensor"),
        ({DOWN: np.full(256, np.nan)}, "not finite"),
        ({}, "not an importance matrix"),
    ],
)
def test_a_wrong_imatrix_is_refused(wide, tmp_path, entries, words):
    with pytest.raises(quantkit.CheckpointError, match=words):
        quantkit.convert(
            wide, tmp_path / "out.gguf", "gguf:q4_0", imatrix=write_legacy_imatrix(tmp_path / "i", entries)
        )
    assert [file.name for file in tmp_path.iterdir()] == ["i"]


def test_imatrix_is_refused_by_int8(wide, tmp_path):
    with pytest.raises(quantkit.UsageError, match="no use for --imatrix"):
        quantkit.convert(wide, tmp_path / "out", "int8", imatrix="imatrix.gguf")
