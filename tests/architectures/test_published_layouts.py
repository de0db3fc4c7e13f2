"""GGUF for checkpoints as their publishers store them, where that is not how transformers saves a text model."""

import json
import re
import shutil

import gguf
import numpy as np
import pytest
import torch
import transformers as hf

import quantkit
from quantkit.architectures.gguf import lookup
from tests.architectures.test_gguf import CHUNKS, CONTEXT, assert_same_logits, edited, in_transformers, text
from tests.support import gguf_models, llama_cpp, tiny
from tests.support.gguf_models import generate, rewritten, sizes
from tests.support.gguf_models.gemmas import FULL, SLIDING

pytestmark = pytest.mark.slow
__all__ = ["text"]


def variant(source, folder, tensors, config):
    tiny.save(folder, tensors, config)
    for file in source.glob("tokenizer*"):
        shutil.copy(file, folder)
    return folder


def as_f32(source, name="model.gguf"):
    quantkit.convert(source, file := source.parent / name, "gguf:f32")
    return file


def contents(file):
    """The model's keys and the tensors' bytes."""
    fields = gguf.GGUFReader(file).fields
    prefix = fields["general.architecture"].contents()
    keys = {key: field.contents() for key, field in fields.items() if key.startswith(prefix)}
    return keys, {name: each.data.tobytes() for name, each in gguf_models.tensors_of(file).items()}


@pytest.mark.parametrize(
    ("name", "kind", "prefix"),
    [
        ("gemma4-moe", "gemma4", "model.language_model."),
        ("gemma4-unified", "gemma4_unified", "model.language_model."),
        ("gemma3n", "gemma3n", "model.language_model."),
        ("llama4", "llama4", "language_model.model."),
    ],
)
def test_a_multimodal_wrapper_gives_its_language_model(name, kind, prefix, tmp_path, convert):
    source = generate(name, tmp_path / "text")
    tensors = {
        key.replace("model.", prefix, 1).replace("lm_head", "language_model.lm_head"): tensor
        for key, tensor in tiny.load(source).items()
    }
    config = {"model_type": kind, "text_config": tiny.config_of(source) | {"architectures": None}}
    wrapped = variant(source, tmp_path / "wrapped", tensors, config)
    quantkit.convert(wrapped, file := tmp_path / "wrapped.gguf", "gguf:f32", allow=["missing-tensor"])
    assert contents(file) == contents(as_f32(source))
    tiny.assert_same(tiny.load(convert(file, "bf16")[0]), tiny.load(source))


def test_gemma4_with_global_keys_and_unread_tensors(text, tmp_path, convert):
    source = generate("gemma4", tmp_path / "saved")
    tensors, config = tiny.load(source), tiny.config_of(source)
    unread = {
        key.replace(f".{layer}.", f".{layer + 2}."): -tensor
        for layer in (0, 1)
        for key, tensor in tensors.items()
        if key.startswith((f"model.layers.{layer}.self_attn.k_", f"model.layers.{layer}.self_attn.v_"))
    }
    config.pop("per_layer_config", None)
    config |= {"global_head_dim": 8, "num_global_key_value_heads": 1}  # the second counts only with attention_k_eq_v
    file = as_f32(variant(source, tmp_path / "published", tensors | unread, config))
    assert_same_logits(file, source, text)
    tiny.assert_same(tiny.load(convert(file, "bf16")[0]), tensors | unread)


def test_gemma3n_shares_keys_and_values_after_20_layers(text, tmp_path, monkeypatch, convert):
    deep = {"num_hidden_layers": 22, "num_kv_shared_layers": 2, "layer_types": [SLIDING, FULL] * 11, "head_dim": 4}
    source = generate("gemma3n", tmp_path / "in", intermediate_size=256, activation_sparsity_pattern=None, **deep)
    report = quantkit.convert(source, file := tmp_path / "model.gguf", "gguf:f32")
    assert any("variance by n - 1" in each for each in report.warnings)
    # So deep and narrow a model magnifies that difference, and ggml's float16 GELU. So transformers takes on both.
    std, gelu = torch.std, torch.nn.functional.gelu
    monkeypatch.setattr(torch, "std", lambda x, **more: std(x, **more | {"unbiased": True}))
    monkeypatch.setattr(torch.nn.functional, "gelu", lambda x, **more: gelu(x.half().float(), **more).half().float())
    assert_same_logits(file, source, text)
    tiny.assert_same(tiny.load(convert(file, "bf16")[0]), tiny.load(source))
    foreign, _ = convert(rewritten(file, tmp_path / "foreign.gguf"), "fp32")
    assert in_transformers(foreign) == pytest.approx(in_transformers(source), rel=1e-4)


def test_gpt_oss_keeps_its_untruncated_yarn(tmp_path, convert):
    source = edited("gpt-oss", tmp_path / "in", rope_parameters=None, rope_scaling=sizes.YARN | {"truncate": False})
    report = quantkit.convert(source, file := tmp_path / "model.gguf", "gguf:f32")
    assert any("truncate" in each for each in report.warnings)
    older = rewritten(file, tmp_path / "older.gguf", lambda key: "quantkit" not in key and "truncate" not in key)
    assert in_transformers(convert(older, "fp32")[0]) == pytest.approx(in_transformers(source), rel=1e-4)


def test_mxfp4_experts_lose_less_than_by_ggml_and_then_stay_exact(text, tmp_path, convert):
    source = generate("gpt-oss", tmp_path / "in")
    quantkit.convert(source, file := tmp_path / "a.gguf", "gguf:mxfp4_moe")
    exact, stored = map(gguf_models.tensors_of, (as_f32(source), file))
    kind = gguf.GGMLQuantizationType
    experts = [name for name in stored if name.endswith("_exps.weight")]
    assert len(experts) == 6
    for name in experts:
        encoded = stored[name].data, gguf.quantize(exact[name].data, kind.MXFP4)
        ours, theirs = (np.linalg.norm(gguf.dequantize(each, kind.MXFP4) - exact[name].data) for each in encoded)
        assert ours < theirs

    back, _ = convert(rewritten(file, tmp_path / "foreign.gguf"), "bf16")
    assert llama_cpp.perplexity(file, text, CONTEXT, CHUNKS) == pytest.approx(in_transformers(back), rel=0.03)
    quantkit.convert(back, again := tmp_path / "b.gguf", "gguf:mxfp4_moe")
    assert all(np.array_equal(gguf_models.tensors_of(again)[name].data, stored[name].data) for name in experts)
    report = quantkit.convert(file, tmp_path / "c.gguf", "gguf:q4_0", dry_run=True)
    assert any("gguf:mxfp4_moe keeps" in each for each in report.warnings)


def test_llama4_scouts_rope_comes_back_from_its_divisors(tmp_path, convert):
    scout = sizes.LLAMA3 | {"factor": 16.0, "high_freq_factor": 1.0, "original_max_position_embeddings": 8192}
    file = as_f32(edited("llama4", tmp_path / "in", rope_parameters=scout | {"rope_theta": 5e5}, no_rope_layers=[]))
    config = tiny.config_of(convert(rewritten(file, tmp_path / "foreign.gguf"), "bf16")[0])
    assert config["rope_parameters"] == scout | {"rope_theta": 5e5}


def test_deepseek4_converts_alike_in_both_spellings(tmp_path):
    source = generate("deepseek4", tmp_path / "source")
    hf.AutoModelForCausalLM.from_pretrained(source).save_pretrained(tmp_path / "resaved")
    tensors = {key: each.long() if "tid2eid" in key else each for key, each in tiny.load(tmp_path / "resaved").items()}
    config = tiny.config_of(source)
    saved = variant(source, tmp_path / "saved", tensors, config)

    derived = ("layer_types", "mlp_layer_types", "compress_rates", "rope_parameters", "partial_rotary_factor")
    config = {key: value for key, value in config.items() if key not in derived}
    config |= {"compress_ratios": [0, 4, 128, 0], "num_hash_layers": 1, "rope_scaling": sizes.YARN}
    (source / "config.json").write_text(json.dumps(config))
    assert contents(as_f32(saved, "saved.gguf")) == contents(as_f32(source))


def test_deepseek4_takes_an_importance_matrix_and_keeps_its_float32_weights(text, tmp_path):
    plain, imatrix = generate("deepseek4", tmp_path / "plain"), tmp_path / "imatrix.gguf"
    tensors = {name: each.float() if "hc_" in name else each for name, each in tiny.load(plain).items()}
    source = variant(plain, tmp_path / "source", tensors, tiny.config_of(plain))
    llama_cpp.run("llama-imatrix", "-m", as_f32(source), "-f", text, "-c", CONTEXT, "--chunks", 1, "-o", imatrix)
    quantkit.convert(source, file := tmp_path / "out.gguf", "gguf:q4_0", imatrix=imatrix)
    expected = {"attn_output_a": "Q4_0", "hc_attn_fn": "F32", "ffn_gate_tid2eid": "I32"}
    assert {name: gguf_models.types_of(file)[f"blk.0.{name}.weight"] for name in expected} == expected


def test_kimi_k2s_yarn_needs_the_flag_that_the_refusal_names(text, tmp_path, convert, monkeypatch):
    yarn = sizes.YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 1.0, "beta_slow": 1.0}
    source, file = generate("deepseek3", tmp_path / "in", rope_parameters=yarn), tmp_path / "model.gguf"
    with pytest.raises(quantkit.CheckpointError, match=r"--yarn-beta-fast 1\."):
        quantkit.convert(source, file, "gguf:f32")
    quantkit.convert(source, file, "gguf:f32", allow=["model-differs"])
    monkeypatch.setenv("LLAMA_ARG_YARN_BETA_FAST", "1")
    assert_same_logits(file, source, text)
    back, _ = convert(rewritten(file, tmp_path / "foreign.gguf"), "fp32")
    assert in_transformers(back) == pytest.approx(in_transformers(source), rel=1e-4)


def test_a_huge_time_step_limit_is_no_limit(tmp_path):
    source = edited("nemotron_h", tmp_path / "in", time_step_limit=[0.0, 1e308])
    report = quantkit.convert(source, tmp_path / "model.gguf", "gguf", dry_run=True)
    assert not any("time_step_limit" in each for each in report.warnings)


def test_kimi_linears_dense_mlp_is_found_under_either_name_with_the_published_config(tmp_path):
    source = generate("kimi-linear", tmp_path / "saved")
    config = {key: value for key, value in tiny.config_of(source).items() if key != "mlp_layer_types"}
    for name in ("mlp", "block_sparse_moe"):
        tensors = {re.sub(r"(?<=s\.0\.)(mlp|block_sparse_moe)", name, key): x for key, x in tiny.load(source).items()}
        published = variant(source, tmp_path / name, tensors, config)
        assert contents(as_f32(published, f"{name}.gguf")) == contents(as_f32(source, f"saved-{name}.gguf"))


def test_qwen3_vl_with_a_context_of_a_million_keeps_its_images():
    rope = {"rope_type": "yarn", "factor": 3.0, "rope_theta": 5e6, "mrope_section": [24, 20, 20]}
    config = sizes.BASE | {"head_dim": 128, "max_position_embeddings": 1_000_000, "rope_scaling": rope}
    description = lookup.for_config(config | {"model_type": "qwen3_vl_text"}, "config.json").describe()
    assert (description.keys["rope.dimension_sections"].data, description.image_differences) == ([20, 20, 20, 0], [])
