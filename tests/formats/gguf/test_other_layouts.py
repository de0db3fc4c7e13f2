"""MTP layers, tensors that other converters fuse, and keys that quantkit does not know."""

import numpy as np
import pytest
import torch

import quantkit
from tests.support import language, llama_cpp, tiny
from tests.support.gguf_models import generate, rewritten, tensors_of
from tests.support.validating import found

pytestmark = pytest.mark.slow


def f32(source, file, **arguments):
    quantkit.convert(source, file, "gguf:f32", **arguments)
    return file


def is_standard(key):
    return not key.startswith("quantkit.")


def score(file):
    (text := file.with_suffix(".txt")).write_text(language.HELD_OUT_TEXT[:2000].encode("ascii", "ignore").decode())
    return llama_cpp.perplexity(file, text, 256, 1)


def with_mtp_layer(name, folder):
    """As published: layer 2 has an ordinary layer's tensors, and those that join the hidden state to the next token."""
    source = generate(name, folder / "plain")
    tensors = tiny.load(source)
    layer = {key.replace(".1.", ".2.", 1): each.flip(0) for key, each in tensors.items() if ".layers.1." in key}
    shapes = {"eh_proj": (128, 256), "enorm": (128,), "hnorm": (128,), "shared_head.norm": (128,)}
    shapes |= {"embed_tokens": (320, 128), "shared_head.head": (320, 128)}
    layer |= {f"model.layers.2.{key}.weight": torch.randn(shape).bfloat16() for key, shape in shapes.items()}
    tiny.save(folder / "mtp", tensors | layer, tiny.config_of(source) | {"num_nextn_predict_layers": 1})
    return source, language.with_tokenizer(folder / "mtp", eos_token="<|im_end|>", merges=[("Ġ", "t")])


@pytest.mark.parametrize("name", ["deepseek3", "glm4moe", "glm-dsa"])
def test_an_mtp_layer_is_stored_as_a_further_block_and_comes_back(name, tmp_path, convert):
    plain, source = with_mtp_layer(name, tmp_path)
    file = f32(source, tmp_path / "mtp.gguf")
    stored, weights = tensors_of(file), tiny.load(source)
    for ours, theirs in (("eh_proj", "eh_proj"), ("hnorm", "hnorm"), ("shared_head_head", "shared_head.head")):
        assert np.array_equal(
            stored[f"blk.2.nextn.{ours}.weight"].data, weights[f"model.layers.2.{theirs}.weight"].float()
        )
    expected = score(f32(plain, tmp_path / "plain.gguf"))
    assert score(file) == expected
    flags = "-f", file.with_suffix(".txt"), "-c", 64, "-b", 64, "--chunks", 1, "-t", 1, "-o", tmp_path / "imatrix.gguf"
    llama_cpp.run("llama-imatrix", "-m", file, "--nextn", *flags)  # which runs the MTP layer too
    assert "blk.2.nextn.eh_proj.weight.in_sum2" in tensors_of(tmp_path / "imatrix.gguf")

    foreign = rewritten(file, tmp_path / "foreign.gguf")
    back, _ = convert(foreign, "bf16")
    tiny.assert_same(*({key: each.float() for key, each in x.items()} for x in (tiny.load(back), weights)))
    assert [tiny.config_of(back)[key] for key in ("num_hidden_layers", "num_nextn_predict_layers")] == [2, 1]

    for index, each in enumerate((source, foreign)):
        report = quantkit.convert(each, out := tmp_path / f"{index}.gguf", "gguf:f32", options={"mtp": False})
        assert any("multi-token prediction" in warning for warning in report.warnings)
        assert tensors_of(out).keys() == tensors_of(tmp_path / "plain.gguf").keys()
        assert score(out) == expected


def test_a_source_with_an_mtp_layer_calibrates_and_scores(tmp_path):
    _, source = with_mtp_layer("glm4moe", tmp_path)
    (text := tmp_path / "text.txt").write_text(language.TRAINING_TEXT[:3000])
    quantkit.convert(source, file := tmp_path / "out.gguf", "gguf:q8_0", calibrate=text, device="cpu")
    assert quantkit.diff(source, file).relative_error < 0.02
    scores = [quantkit.perplexity(each, text=text, context=64, windows=2).perplexity for each in (source, file)]
    assert scores[1] == pytest.approx(scores[0], rel=0.1)


def test_half_an_mtp_layer_is_refused_with_the_way_out(tmp_path):
    _, source = with_mtp_layer("glm4moe", tmp_path)
    tensors = {key: each for key, each in tiny.load(source).items() if "hnorm" not in key}
    with pytest.raises(quantkit.CheckpointError, match=r"hnorm.*-o mtp=false"):
        f32(tiny.save(tmp_path / "half", tensors, tiny.config_of(source)), tmp_path / "out.gguf")


@pytest.mark.parametrize("mix", ["f32", "q8_0"])
def test_fused_queries_keys_and_values_are_read_as_separate_ones(mix, tmp_path, convert):
    source = generate("llama", tmp_path / "in")
    stored = tensors_of(file := f32(source, tmp_path / "ours.gguf"))
    parts = {
        f"blk.{layer}.attn_qkv.{kind}": [f"blk.{layer}.attn_{x}.{kind}" for x in "qkv"]
        for layer in range(2)
        for kind in ("weight", "bias")
    }
    gone = {each for names in parts.values() for each in names}
    tensors = {name: np.concatenate([stored[each].data for each in names]) for name, names in parts.items()}
    fused = rewritten(file, tmp_path / "fused.gguf", lambda key: is_standard(key) and key not in gone, tensors)
    assert score(fused) == pytest.approx(score(file), rel=1e-5)
    backs = []
    for each in (fused, rewritten(file, tmp_path / "separate.gguf")):
        llama_cpp.run("llama-quantize", "--pure", each, out := each.with_suffix(".out.gguf"), mix, 1)
        backs.append(convert(out, "fp32")[0])
    tiny.assert_same(*map(tiny.load, backs))
    assert tiny.config_of(backs[0])["attention_bias"]


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3")
    return f32(generate("qwen3-yarn", folder / "in"), folder / "ours.gguf")


@pytest.mark.parametrize(
    "keys", [{"prism.hadamard.version": 1}, {"acme.rotation.seed": 7}, {"acme.folded": ["blk.0.attn_q.weight"]}]
)
def test_weights_in_another_basis_are_refused(keys, qwen3, tmp_path):
    rotated = rewritten(qwen3, tmp_path / "rotated.gguf", lambda key: True, **keys)
    for to in ("bf16", "gguf:q8_0"):
        with pytest.raises(quantkit.CheckpointError, match=f"{next(iter(keys))}.*transform"):
            quantkit.convert(rotated, tmp_path / "out", to)


def test_an_unknown_setting_is_refused_and_a_publishers_notes_are_not(qwen3, tmp_path, convert):
    notes = {"acme.revision": 3, "general.transformers_version": "5", "qwen3.attention.clamp_kqv": 0.0}
    assert found(rewritten(qwen3, tmp_path / "noted.gguf", **notes)) == {}
    changed = rewritten(qwen3, tmp_path / "changed.gguf", **{"qwen3.attention.clamp_kqv": 8.0})
    with pytest.raises(quantkit.CheckpointError, match=r"qwen3\.attention\.clamp_kqv.*--allow unknown-key"):
        convert(changed, "bf16")
    assert any("clamp_kqv" in each for each in convert(changed, "bf16", allow=["unknown-key"])[1].warnings)
