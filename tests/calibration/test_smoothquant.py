"""SmoothQuant must leave every architecture's outputs unchanged, as computed by transformers."""

from functools import partial

import pytest
import torch
import transformers as hf

from quantkit.calibration import smoothquant
from tests.support import calibrating, gguf_models, language, oracles, tiny
from tests.support.calibrating import SAMPLE, kl, windows_of, write_text
from tests.support.gguf_models import sizes
from tests.support.validating import changed

pytestmark = pytest.mark.slow

SIZES = {key: value for key, value in sizes.BASE.items() if key != "rope_theta"} | {"num_hidden_layers": 1}
MOE = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
MLA = sizes.MLA | {"first_k_dense_replace": 1}
CASES = {
    # The config settings, and how many weights can be smoothed.
    "llama": ({"attention_bias": True, "mlp_bias": True, "head_dim": 64}, 7),
    "qwen3": ({"head_dim": 32}, 7),
    "gemma2": ({"head_dim": 32}, 7),  # 1 + weight
    "phi3": ({}, 4),  # fused on disk
    "olmo2": ({}, 2),  # its norms follow the projections
    "olmo": ({"clip_qkv": 30.0}, 1),  # norms without weights, and a clamp on v that this text never reaches
    "cohere": ({}, 7),  # one norm for attention and MLP
    "starcoder2": ({}, 5),  # norms with biases, and no gate, so nothing goes through the activation
    "bitnet": ({}, 7),  # more norms before o_proj and down_proj, which block the mappings from v and up
    "qwen3_moe": (MOE, 10),  # the unquantized router follows its norm too
    "deepseek_v3": (MLA, 7),  # the values are among the rows of kv_b_proj
    "granitemoeshared": ({"num_local_experts": 2, "shared_intermediate_size": 64}, 11),  # stacked and shared experts
    # After a space comes the module to skip. It is rescaled with the quantized modules that share its channels.
    "cohere mlp": ({}, 4),
    "llama v_proj": ({"attention_bias": True, "head_dim": 64}, 4),
    "llama down_proj": ({"head_dim": 64}, 6),
    "qwen2_moe experts": (MOE | {"shared_expert_intermediate_size": 64}, 7),
}


@pytest.mark.parametrize("case", CASES)
def test_smoothing_keeps_the_models_outputs(case, tmp_path, convert):
    (kind, *skip), (settings, smoothed) = case.split(), CASES[case]
    convert = partial(convert, skip=skip)
    source = gguf_models.generate("", tmp_path / "in", hf.AutoConfig.for_model(kind, **SIZES | settings))
    tensors = tiny.load(source)
    for name in [name for name in tensors if "norm.weight" in name or "up_proj.weight" in name or "v_proj.w" in name]:
        tensors[name][3::17] *= 3  # channels that smoothing will move far
    source = language.with_tokenizer(changed(source, tmp_path / "loud", tensors))
    plain, _ = convert(source, "int8", calibrate="none")
    folder, report = convert(source, "int8", calibrate=write_text(tmp_path), **SAMPLE)
    by_default, default_report = convert(source, "int8", calibrate=None)
    assert (report.calibration.smoothed, default_report.calibration.smoothed) == (smoothed, smoothed)

    def logits(checkpoint):
        config = {key: value for key, value in tiny.config_of(checkpoint).items() if key != "quantization_config"}
        dense = tiny.save(tmp_path / f"dense-{checkpoint.name}", tiny.dequantized(checkpoint), config)
        restacked = convert(dense, "fp32", skip=())[0]  # transformers loads Granite's experts only as stacks
        return oracles.logits(oracles.load(restacked, dtype=torch.float32))

    expected = logits(source)
    limit = 2 * language.distance(logits(plain), expected)
    assert max(language.distance(logits(each), expected) for each in (folder, by_default)) < limit


@pytest.fixture
def with_outliers(trained, tmp_path):
    return calibrating.with_outliers(trained, tmp_path / "in")


def test_smoothing_reduces_the_error_of_quantized_activations(with_outliers, tmp_path, convert):
    arguments = {"calibrate": (text := write_text(tmp_path)), **SAMPLE}
    smoothed, _ = convert(with_outliers, "int8", **arguments)
    unsmoothed, report = convert(with_outliers, "int8", options={"smoothing": 0}, **arguments)
    assert report.calibration.smoothed == 0
    assert kl(smoothed, with_outliers, text) < 0.2 * kl(unsmoothed, with_outliers, text)
    served = oracles.logits(oracles.load(smoothed, dequantize=False))
    assert language.distance(served, oracles.logits(oracles.load(with_outliers))) < 0.03


def test_kv_scales_follow_the_smoothed_values_and_stored_ones_stay_valid(with_outliers, tmp_path, convert):
    arguments = {"calibrate": (text := write_text(tmp_path)), **SAMPLE}
    folder, _ = convert(with_outliers, "int8", options={"kv_cache": "fp8"}, **arguments)
    scales = {name: tensor for name, tensor in tiny.load(folder).items() if name.endswith((".k_scale", ".v_scale"))}
    model = oracles.load(convert(folder, "fp32")[0], dtype=torch.float32)
    values = model(windows_of(text), use_cache=True).past_key_values.layers[1].values
    assert 448 * scales["model.layers.1.self_attn.v_scale"].item() == pytest.approx(values.abs().max().item(), rel=0.05)

    source = language.with_tokenizer(changed(with_outliers, tmp_path / "scaled", scales))
    assert convert(source, "int8", **arguments)[1].calibration.smoothed == 12


def test_an_idle_indexer_follows_the_norms_that_it_reads(tmp_path, convert):
    indexer = {"index_topk": 128, "index_n_heads": 2, "index_head_dim": 64}  # no window is longer, so it picks all
    source = gguf_models.generate("", tmp_path / "in", hf.AutoConfig.for_model("deepseek_v32", **SIZES | MLA | indexer))
    folder, _ = convert(source, "int8", calibrate=write_text(tmp_path), **SAMPLE)
    before, after = tiny.load(source), tiny.dequantized(folder)
    for norm, reader in (
        ("input_layernorm", "wk"),
        ("input_layernorm", "weights_proj"),
        ("self_attn.q_a_layernorm", "wq_b"),
    ):
        norm, reader = f"model.layers.0.{norm}.weight", f"model.layers.0.self_attn.indexer.{reader}.weight"
        assert not before[norm].equal(after[norm])
        old, new = (each[reader].float() * each[norm].float() for each in (before, after))
        assert (new - old).norm() < 0.01 * old.norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_norms_weight_offset_is_detected_whatever_its_weights(dtype):
    from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    for norm, offset in (
        (LlamaRMSNorm(64), 0),
        (torch.nn.LayerNorm(64), 0),
        (Gemma3RMSNorm(64), 1),
        (torch.nn.PReLU(64), None),
    ):
        torch.nn.init.constant_(norm.to(dtype).weight, 80)
        values = tiny.randn(9, 64).to(dtype)
        assert smoothquant._weight_offset(norm, (values,), norm(values)) == offset


def test_a_block_that_layers_share_is_not_smoothed(tmp_path, convert):
    sizes = {key: SIZES[key] for key in ("vocab_size", "hidden_size", "num_attention_heads")}
    layers = {"num_hidden_layers": 2, "layers_block_type": ["hybrid", "hybrid"], "num_mem_blocks": 1, "chunk_size": 16}
    config = hf.AutoConfig.for_model("zamba2", **sizes, **layers, mamba_d_state=8, use_mamba_kernels=False)
    source = gguf_models.generate("", tmp_path / "in", config)
    sample = {"calibrate": write_text(tmp_path), "calibration_windows": 2, "calibration_context": 128}
    _, report = convert(source, "int8", allow=["mostly-unquantized"], **sample)  # tied weights stay as they are
    assert (report.calibration.calibrated > 0, report.calibration.smoothed) == (True, 0)
    assert any("Nothing was smoothed" in warning for warning in report.warnings)
