"""What the table of tiny models leaves out for the hybrid families: MTP layers, and the published spellings."""

import gguf
import numpy as np
import pytest
import torch

import quantkit
from tests.architectures.test_gguf import CHUNKS, CONTEXT, assert_same_logits, in_transformers, text  # noqa: F401
from tests.support import language, llama_cpp, tiny
from tests.support.gguf_models import generate, rewritten, tensors_of

pytestmark = pytest.mark.slow

QWEN_MTP = {
    "mtp.fc": "nextn.eh_proj",
    "mtp.pre_fc_norm_embedding": "nextn.enorm",
    "mtp.pre_fc_norm_hidden": "nextn.hnorm",
    "mtp.norm": "nextn.shared_head_norm",
}
NEMOTRON_MTP = {
    "mtp.layers.0.eh_proj": "nextn.eh_proj",
    "mtp.layers.0.enorm": "nextn.enorm",
    "mtp.layers.0.hnorm": "nextn.hnorm",
    "mtp.layers.1.final_layernorm": "nextn.shared_head_norm",
}
# For each model: the layers that its MTP layers resemble, their other tensors, and what GGUF adds to a norm.
MTP = {
    "qwen35moe": (["model.layers.2."], QWEN_MTP, 1),
    "qwen3next": (["model.layers.0."], QWEN_MTP, 1),
    "nemotron_h_moe": (["backbone.layers.1.", "backbone.layers.2."], NEMOTRON_MTP, 0),
}


def saved(folder, tensors, config):
    return language.with_tokenizer(tiny.save(folder, tensors, config), eos_token="<|im_end|>", merges=[("Ġ", "t")])


def with_mtp_layer(name, folder):
    source, (layers, others, _) = generate(name, folder / "plain"), MTP[name]
    tensors = tiny.load(source)
    for number, prefix in enumerate(layers):
        layer = {key: each for key, each in tensors.items() if key.startswith(prefix)}
        tensors |= {key.replace(prefix, f"mtp.layers.{number}."): -each for key, each in layer.items()}
    for seed, (module, tensor) in enumerate(others.items()):
        tensors[f"{module}.weight"] = 0.5 + tiny.randn(*((128, 256) if "proj" in tensor else (128,)), seed=seed)
    return saved(folder / "in", tensors, tiny.config_of(source))


@pytest.mark.parametrize("name", MTP)
def test_an_mtp_layer_follows_the_last_block_and_comes_back(name, text, tmp_path, convert):  # noqa: F811
    source, (_, others, offset) = with_mtp_layer(name, tmp_path), MTP[name]
    quantkit.convert(source, file := tmp_path / "ours.gguf", "gguf:f32")
    assert_same_logits(file, tmp_path / "plain", text)
    fields, stored, tensors = gguf.GGUFReader(file).fields, tensors_of(file), tiny.load(source)
    assert [fields[f"{name}.{key}"].contents() for key in ("block_count", "nextn_predict_layers")] == [4, 1]
    for module, tensor in others.items():
        expected = tensors[f"{module}.weight"].float() + (0 if "proj" in tensor else offset)
        assert np.array_equal(stored[f"blk.3.{tensor}.weight"].data, expected)
    back = tiny.load(convert(rewritten(file, tmp_path / "foreign.gguf"), "fp32")[0])
    assert all(torch.allclose(back[key], each.float(), atol=1e-6) for key, each in tensors.items() if "mtp" in key)


@pytest.mark.parametrize("mtp", [True, False])
def test_a_qwen35_file_of_llama_cpp_loads_after_it_is_quantized(mtp, text, tmp_path):  # noqa: F811
    """Its converter lists the recurrent layers, writes the default interval, and fuses the input projections."""
    quantkit.convert(with_mtp_layer("qwen35moe", tmp_path), file := tmp_path / "ours.gguf", "gguf:f32")
    stored, pairs = (
        tensors_of(file),
        {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")},
    )
    parts = {
        f"blk.{i}.{key}.weight": [f"blk.{i}.{x}.weight" for x in pair] for key, pair in pairs.items() for i in (0, 1)
    }
    fused = {key: np.concatenate([stored[each].data for each in pair]) for key, pair in parts.items()}
    gone = ("quantkit.", *(each for pair in parts.values() for each in pair))
    keys = {"qwen35moe.attention.recurrent_layers": [True, True, False, False], "qwen35moe.full_attention_interval": 4}
    foreign = rewritten(file, tmp_path / "foreign.gguf", lambda key: not key.startswith(gone), fused, **keys)
    quantkit.convert(foreign, out := tmp_path / "out.gguf", "gguf:f16", options={"mtp": mtp})
    assert ("blk.3.nextn.eh_proj.weight" in tensors_of(out)) == mtp
    expected = in_transformers(tmp_path / "plain")
    assert llama_cpp.perplexity(out, text, CONTEXT, CHUNKS) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    ("name", "absent", "changes"),
    [
        ("nemotron_h", "layers_block_type head_dim", {"hybrid_override_pattern": "M*-M", "attention_head_dim": 64}),
        ("nemotron_h_moe", "", {"layers_block_type": ["mamba", "attention", "moe"], "time_step_limit": [0.0, np.inf]}),
        ("lfm2", "layer_types intermediate_size", {"full_attn_idxs": [1], "block_ff_dim": 256}),
        ("granitehybrid", "", {"layer_types": ["mamba", "attention"]}),
        ("kimi-linear", "layer_types mlp_layer_types linear_head_dim linear_num_heads linear_conv_kernel_dim", {}),
    ],
)
def test_the_published_spellings_give_the_same_file(name, absent, changes, tmp_path):
    source = generate(name, tmp_path / "saved")
    config = {key: value for key, value in tiny.config_of(source).items() if key not in absent.split()} | changes
    dense = ("layers.0.block_sparse_moe.", "layers.0.mlp.") if name == "kimi-linear" else ("", "")
    published = saved(tmp_path / "published", {key.replace(*dense): x for key, x in tiny.load(source).items()}, config)
    contents = []
    for folder in (source, published):
        quantkit.convert(folder, file := folder.with_suffix(".gguf"), "gguf:f32")
        keys = {key: x.contents() for key, x in gguf.GGUFReader(file).fields.items() if key.startswith(name)}
        contents.append(keys | {key: each.data.tobytes() for key, each in tensors_of(file).items()})
    assert contents[0] == contents[1]


def test_a_tied_falcon_h1_keeps_both_multipliers_of_its_embedding(text, tmp_path, convert):  # noqa: F811
    changes = {
        "embedding_multiplier": 1.3,
        "lm_head_multiplier": 0.7,
        "ssm_in_multiplier": 0.9,
        "mamba_rms_norm": False,
    }
    source = generate("falcon-h1", tmp_path / "in", tie_word_embeddings=True, **changes)
    quantkit.convert(source, file := tmp_path / "ours.gguf", "gguf:f32")
    assert "output.weight" not in tensors_of(file)
    assert_same_logits(file, source, text)
    tiny.assert_same(tiny.load(convert(file, "bf16")[0]), tiny.load(source))


@pytest.mark.parametrize(
    ("name", "tensor"), [("falcon-h1", "ssm_in"), ("granite-4", "ffn_up"), ("qwen3next", "attn_gate")]
)
def test_scaled_and_split_matrices_take_calibration_and_importances(name, tensor, text, tmp_path):  # noqa: F811
    source, sizes = generate(name, tmp_path / "in"), {"context": 64, "windows": 8, "device": "cpu"}
    quantkit.imatrix(source, imatrix := tmp_path / "imatrix.gguf", text=text, **sizes)
    blocks, calibrated = set(), {"calibrate": text, "calibration_context": 64, "calibration_windows": 8}
    for kind, more in {"plain": {}, "weighted": {"imatrix": imatrix}, "gptq": calibrated}.items():
        quantkit.convert(source, file := tmp_path / f"{kind}.gguf", "gguf:q5_0", **more)
        assert quantkit.diff(source, file).relative_error < 0.1
        blocks.add(tensors_of(file)[f"blk.1.{tensor}.weight"].data.tobytes())
    assert len(blocks) == 3


@pytest.mark.parametrize("sections", [[11, 11, 10], [12, 3, 1]])
def test_qwen35_rotates_every_pair_whatever_its_sections(sections, text, tmp_path):  # noqa: F811
    """Sections that exceed the head, and ones whose rows and columns run out early."""
    rope = {"rope_type": "default", "partial_rotary_factor": 0.5, "mrope_section": sections}
    source = generate("qwen35", tmp_path / "in", rope_parameters=rope)
    quantkit.convert(source, file := tmp_path / "ours.gguf", "gguf:f32")
    assert_same_logits(file, source, text)
