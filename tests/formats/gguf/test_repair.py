"""A GGUF file converted to the mix that it is labelled with keeps every tensor, whoever chose its types."""

import gguf
import numpy as np
import pytest

import quantkit
from tests.support import llama_cpp
from tests.support.gguf_models import generate, rewritten, tensors_of, types_of

pytestmark = pytest.mark.slow

WIDE = {"hidden_size": 256, "intermediate_size": 256}
DOWN = "blk.0.ffn_down.weight"


def stored(*files):
    tensors = {name: tensor for file in files for name, tensor in tensors_of(file).items()}
    return {name: (each.tensor_type, list(each.shape), each.data.tobytes()) for name, each in tensors.items()}


def keys(file, *prefixes):
    return {key: field.contents() for key, field in gguf.GGUFReader(file).fields.items() if key.startswith(prefixes)}


def assert_copied(file, to):
    report = quantkit.convert(file, copy := file.with_name("copy.gguf"), to)
    assert stored(copy) == stored(file)
    prefixes = "general.file_type", "quantize.", f"{keys(file, 'general.')['general.architecture']}."
    assert keys(copy, *prefixes) == keys(file, *prefixes)
    assert all(change.copied for change in report.changes)
    assert (report.relative_error, report.dropped) == (0, [])
    assert quantkit.diff(file, copy).relative_error == 0
    return copy


def converted(name, folder, to="gguf:f32", **changes):
    quantkit.convert(generate(name, folder / "source", **changes), folder / "ours.gguf", to)
    return folder / "ours.gguf"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return converted("llama-llama3", tmp_path_factory.mktemp("repair"), **WIDE)


@pytest.fixture(scope="module")
def mixed(plain):
    types = "--tensor-type", "ffn_down=iq3_s", "--tensor-type", "attn_q=tq2_0", "--token-embedding-type", "f16"
    foreign = rewritten(plain, plain.with_name("foreign.gguf"))
    llama_cpp.run("llama-quantize", *types, foreign, file := plain.with_name("mixed.gguf"), "q4_k_m", 1)
    assert {"IQ3_S", "TQ2_0", "F16", "Q4_K"} <= set(types_of(file).values())
    return file


def test_types_that_another_writer_chose(mixed, tmp_path):
    assert llama_cpp.complete(assert_copied(mixed, "gguf:q4_k"), "The", 4) == llama_cpp.complete(mixed, "The", 4)
    quantkit.convert(mixed, tmp_path, "gguf:q4_k_m", max_shard_size="200kB", max_memory="10kB")
    assert len(parts := list(tmp_path.iterdir())) > 2
    assert stored(*parts) == stored(mixed)


@pytest.mark.parametrize(
    "arguments", [{"options": {"pure": True}}, {"options": {"types": "attn_k=q8_0"}}, {"skip": ["attn_k"]}]
)
def test_any_type_option_requantizes_by_the_rules_of_the_mix(mixed, tmp_path, arguments):
    quantkit.convert(mixed, tmp_path / "out.gguf", "gguf:q4_k_m", **arguments)
    assert types_of(tmp_path / "out.gguf")[DOWN] == "Q4_K"


def test_a_mix_that_was_made_with_an_imatrix_needs_none(plain, tmp_path):
    (tmp_path / "text.txt").write_text("The quick brown fox. " * 20)
    flags = "-f", tmp_path / "text.txt", "-c", 128, "-t", 1, "-o", (imatrix := tmp_path / "imatrix.gguf")
    llama_cpp.run("llama-imatrix", "-m", plain, *flags)
    llama_cpp.run("llama-quantize", "--imatrix", imatrix, plain, file := tmp_path / "theirs.gguf", "q2_k_s", 1)
    assert keys(assert_copied(file, "gguf:q2_k_s"), "quantize.imatrix.file")
    report = quantkit.convert(file, tmp_path / "again.gguf", "gguf:q2_k_s", imatrix=imatrix)
    assert not any("copied" in note for note in report.notes)


def test_rope_factors_in_a_form_that_we_do_not_write(plain, tmp_path):
    found = tensors_of(plain)
    tensors = {"rope_freqs.weight": np.nextafter(found["rope_freqs.weight"].data, np.float32(9))}
    assert_copied(rewritten(plain, tmp_path / "other.gguf", lambda key: key not in tensors, tensors), "gguf:f32")


def test_fused_experts_and_a_layer_for_multi_token_prediction(tmp_path):
    found = tensors_of(file := converted("qwen35moe", tmp_path))
    tensors = {"blk.3.nextn.enorm.weight": np.ones(128, np.float32)}
    for layer in range(3):
        halves = [found[f"blk.{layer}.ffn_{half}_exps.weight"].data for half in ("gate", "up")]
        tensors[f"blk.{layer}.ffn_gate_up_exps.weight"] = np.concatenate(halves, axis=1)
    changes = {"qwen35moe.block_count": 4, "qwen35moe.nextn_predict_layers": 1}
    gone = "quantkit.", "ffn_gate_exps", "ffn_up_exps"
    other = rewritten(file, tmp_path / "other.gguf", lambda key: not any(x in key for x in gone), tensors, **changes)
    assert_copied(other, "gguf:f32")


def test_mla_in_the_older_unsplit_form(tmp_path):
    tensors = {f"blk.{layer}.attn_kv_b.weight": np.full((4 * 96, 64), 0.01, np.float32) for layer in range(2)}
    sizes = {"head_count_kv": 4, "key_length": 64, "value_length": 64}
    changes = {f"deepseek2.attention.{key}": size for key, size in sizes.items()}
    file, gone = converted("deepseek3", tmp_path), ("quantkit.", "attn_k_b", "attn_v_b", "_mla")
    older = rewritten(file, tmp_path / "older.gguf", lambda key: not any(x in key for x in gone), tensors, **changes)
    assert_copied(older, "gguf:f32")


def test_a_head_that_is_a_copy_of_the_embedding_in_another_type(tmp_path):
    file = converted("qwen2moe", tmp_path, "gguf:q4_k_m", **WIDE, moe_intermediate_size=256)
    assert types_of(file)["output.weight"] != types_of(file)["token_embd.weight"]
    assert_copied(file, "gguf:q4_k_m")
