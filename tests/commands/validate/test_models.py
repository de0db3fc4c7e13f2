"""What a model type calls for: parts that no layer has, heads, and names."""

import re

import pytest
import torch

import quantkit
from tests.support import oracles, tiny
from tests.support.validating import OWN_CODE, changed, found, only

HEAD = "lm_head.weight"


def without(source, *words):
    return {name: None for name in tiny.load(source) if any(word in name for word in words)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "lost", "settings", "parts"),
    [
        ("llama", ["layernorm"], {}, "input_layernorm.weight post_attention_layernorm.weight"),
        ("llama", [], {"model_type": "qwen3"}, "self_attn.k_norm.weight self_attn.q_norm.weight"),
        ("llama", [], {"model_type": "qwen2"}, "self_attn.k_proj.bias self_attn.q_proj.bias self_attn.v_proj.bias"),
        ("llama", [], {"attention_bias": True}, "self_attn.k_proj.bias self_attn.q_proj.bias self_attn.v_proj.bias"),
        ("llama", [], {"model_type": "mixtral", "num_local_experts": 8}, "mlp.experts"),
        ("deepseek", ["shared_experts"], {}, "mlp.shared_experts"),
        ("deepseek", ["kv_a_layernorm"], {}, "self_attn.kv_a_layernorm.weight"),
    ],
)
def test_a_part_that_no_layer_has_is_refused(tmp_path, convert, model, lost, settings, parts):
    whole = oracles.generate(model, tmp_path / "whole")
    source = changed(whole, tmp_path / "in", without(whole, *lost), **settings)
    assert found(source) == {"missing-everywhere": [f"model.layers.*.{part}" for part in parts.split()]}
    assert not quantkit.validate(source).ok
    with pytest.raises(quantkit.CheckpointError, match="No layer has"):
        convert(source, "ct-fp8")


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "mistral", "attention_bias": True},
        {"model_type": "qwen2_moe", "qkv_bias": False, "num_experts": 8, "mlp_only_layers": [0, 1]},
    ],
)
def test_parts_that_the_config_does_not_call_for(llama, tmp_path, settings):
    assert found(changed(llama, tmp_path / "in", **settings)) == {}


@pytest.mark.parametrize(
    ("model", "lost", "stacked"),
    [
        ("qwen3-moe", "up_proj", False),
        ("mixtral", ".w3.", False),
        ("mixtral", "gate_up_proj", True),
        ("deepseek", "shared_experts.up_proj", False),
    ],
)
def test_a_projection_that_no_expert_has(tmp_path, model, lost, stacked):
    whole = oracles.generate(model, tmp_path / "whole", save_original_format=not stacked)
    assert found(whole, engine="transformers") == {}
    finding = only(changed(whole, tmp_path / "in", without(whole, lost)))
    assert (finding.code, finding.severity) == ("missing-tensor", "error")
    assert "experts" in finding.subject


@pytest.mark.slow
def test_attention_under_other_names_needs_the_models_own_code(tmp_path):
    tensors = {name.replace("_proj", "") if "attn" in name else name: each for name, each in tiny.llama().items()}
    finding = only(tiny.save(tmp_path / "in", tensors))
    assert (finding.code, finding.subject) == ("missing-tensor", "model.layers.0.self_attn")
    assert "model.layers.0.self_attn.k.weight" in finding.message
    finding = only(tiny.save(tmp_path / "own", tensors, **OWN_CODE))
    assert (finding.code, finding.severity) == ("unchecked", "warning")


@pytest.mark.parametrize("outer", [{"tie_word_embeddings": False}, {}])
def test_a_multimodal_model_without_its_head(tmp_path, outer):
    tensors = {f"language_model.{name}": each for name, each in tiny.llama().items() if name != HEAD}
    tensors |= {"vision_tower.vision_model.head.probe": torch.ones(1, 1, 64), "mtp.head.weight": tiny.randn(320, 256)}
    settings = {key: value for key, value in tiny.CONFIG.items() if key != "tie_word_embeddings"}
    config = {"architectures": ["LlavaForConditionalGeneration"], "model_type": "llava", "text_config": settings}
    assert found(tiny.save(tmp_path / "in", tensors, config | outer)) == {"missing-head": [HEAD]}


def test_mixtrals_experts_under_other_models_names(tmp_path):
    folder = oracles.generate("mixtral", tmp_path / "model")
    names = {".w1.": ".gate_proj.", ".w3.": ".up_proj.", ".w2.": ".down_proj."}
    renamed = {
        re.sub(r"\.w\d\.", lambda found: names[found[0]], name): each for name, each in tiny.load(folder).items()
    }
    [finding] = quantkit.validate(tiny.save(tmp_path / "in", renamed, tiny.config_of(folder))).findings
    assert (finding.code, "w1, w3 and w2" in finding.message) == ("unexpected-tensor", True)


@pytest.mark.parametrize("repeated", [{}, {"rope_theta": 1e6}])
def test_rope_scaling_that_hides_the_base_frequency(llama, tmp_path, convert, repeated):
    from transformers import AutoConfig

    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64} | repeated
    source = changed(llama, tmp_path / "in", rope_parameters={"rope_theta": 1e6}, rope_scaling=yarn)
    kept = AutoConfig.from_pretrained(source).rope_parameters["rope_theta"] == 1e6
    assert kept == bool(repeated)
    assert found(source) == ({} if kept else {"invalid-config": ["rope_scaling"]})
    repaired = AutoConfig.from_pretrained(convert(source, "ct-fp8")[0]).rope_parameters
    assert (repaired["rope_theta"], repaired["rope_type"]) == (1e6, "yarn")


def test_an_adapter_that_was_saved_unmerged(llama, tmp_path, convert):
    module = "model.layers.0.self_attn.q_proj"
    wrapped = {f"{module}.base_layer.weight": tiny.load(llama)[f"{module}.weight"], f"{module}.weight": None}
    source = changed(llama, tmp_path / "in", wrapped | {f"{module}.lora_A.default.weight": tiny.randn(4, 8)})
    with pytest.raises(quantkit.CheckpointError, match="merge_and_unload"):
        convert(source, "int8")
