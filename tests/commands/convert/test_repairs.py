"""Names and configs that have one meaning are repaired, and every other mismatch with the model is refused by name."""

import json
import subprocess
import sys

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import quantkit
from tests.support import every_family, oracles, tiny
from tests.support.validating import OWN_CODE, changed, findings, found

pytestmark = pytest.mark.slow

HEAD = "lm_head.weight"


def saved(kind, folder, edit=None, **settings):
    """A tiny model as transformers saves it. `edit` takes its tensors and the model, and returns other tensors."""
    model = every_family.tiny_model(kind).bfloat16()
    model.save_pretrained(folder)
    if edit:
        tensors = edit(load_file(folder / "model.safetensors"), model)
        save_file({name: each.contiguous().clone() for name, each in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(every_family.merged(tiny.config_of(folder), settings)))
    return folder


def renamed(old, new):
    return lambda tensors, _: {name.replace(old, new, 1): each for name, each in tensors.items()}


def without(part):
    return lambda tensors, _: {name: each for name, each in tensors.items() if part not in name}


def assert_repaired(convert, broken, clean, line, to="ct-fp8"):
    """The output is the clean model's, a line says what was done, and `validate` had announced the repair."""
    assert all(each.repairable for each in quantkit.validate(broken).findings if each.severity == "error")
    (ours, report), (theirs, _) = convert(broken, to), convert(clean, to)
    tiny.assert_same(tiny.load(ours), tiny.load(theirs))
    assert tiny.config_of(ours) == tiny.config_of(theirs)
    assert any(line in each for each in report.warnings)


@pytest.mark.parametrize("to", ["bf16", "ct-fp8"])
@pytest.mark.parametrize("kind", ["mixtral", "phimoe", "minimax_m2", "lfm2_moe", "granitemoe", "qwen3_moe", "hy_v3"])
def test_a_raw_state_dict_gets_its_names_on_disk(tmp_path, convert, kind, to):
    def state_dict(tensors, model):
        return {name: each for name, each in model.state_dict().items() if name != HEAD or HEAD in tensors}

    raw = saved(kind, tmp_path / "raw", state_dict)
    assert "in-memory-names" in found(raw, engine="sglang").keys() - found(raw, engine="transformers").keys()
    assert_repaired(convert, raw, saved(kind, tmp_path / "clean"), "in-memory names", to)


def test_names_on_disk_are_kept_where_save_pretrained_would_write_others(tmp_path, convert):
    """Kimi Linear is published with its dense layer under `mlp`, which transformers saves as `block_sparse_moe`."""
    source = saved("kimi_linear", tmp_path / "in", renamed("layers.0.block_sparse_moe.", "layers.0.mlp."))
    assert "model.layers.0.mlp.down_proj.weight" in tiny.load(source)
    assert tiny.load(convert(source, "bf16")[0]).keys() == tiny.load(source).keys()


def test_a_raw_mixtral_gives_the_same_gguf(tmp_path, convert):
    clean = oracles.generate("mixtral", tmp_path / "a/model")
    raw = oracles.generate("mixtral", tmp_path / "b/model", save_original_format=False)
    assert tiny.files_of(convert(raw, "gguf:q8_0")[0]) == tiny.files_of(convert(clean, "gguf:q8_0")[0])


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe", "llama4_text"])
def test_stacks_in_another_familys_orientation_are_refused(tmp_path, convert, kind):
    def transposed(_, model):
        return {name: each.mT if each.ndim == 3 else each for name, each in model.state_dict().items()}

    with pytest.raises(quantkit.CheckpointError, match=r"experts\.\S+ .* calls for"):
        convert(saved(kind, tmp_path / "in", transposed), "ct-fp8")


@pytest.mark.parametrize(
    ("kind", "old", "new"),
    [
        ("llama", "", "_orig_mod."),
        ("llama", "", "module._orig_mod."),
        ("llama", "", "base_model.model."),
        ("llama", "layers.0.", "layers.0._checkpoint_wrapped_module."),
        ("llama", "", "model."),
        ("qwen3", "model.", "model.model."),
        ("mixtral", "", "student."),
        ("cohere2", "model.", "model.model.model."),
        ("qwen3_vl", "language_model.", "language_model." * 3),
        ("qwen3_5", "model.", "model.language_model."),
        ("gemma3", "language_model.", "language_model." * 2),
        ("whisper", "", "_orig_mod.net."),
        ("bart", "", "net."),  # its final_logits_bias is optional, and must not be left under the prefix
    ],
)
def test_a_stray_prefix_is_removed(tmp_path, convert, kind, old, new):
    broken = saved(kind, tmp_path / "broken", renamed(old, new))
    assert not quantkit.validate(broken).ok
    assert_repaired(convert, broken, saved(kind, tmp_path / "clean"), "Removed")


def test_a_source_that_converts_can_be_compared_with_its_output(tmp_path, convert):
    source = saved("llama", tmp_path / "in", renamed("", "_orig_mod."))
    report = quantkit.diff(source, convert(source, "bf16")[0])
    assert (report.relative_error, report.warnings) == (0, [])


def test_a_wrapper_is_removed_from_a_quantized_model_of_an_unknown_type(llama8, tmp_path, convert):
    tensors = tiny.load(llama8) | {
        f"model.layers.{n}.self_attn.{x}_scale": torch.ones(()) for n in (0, 1) for x in "kv"
    }
    config = tiny.config_of(llama8) | {"model_type": "novel"}
    broken = tiny.save(tmp_path / "broken", {f"module.{name}": each for name, each in tensors.items()}, config)
    assert_repaired(convert, broken, tiny.save(tmp_path / "clean", tensors, config), "Removed", "fp8-block")


def two_copies(tensors, _):
    return {f"{who}.{name}": each for name, each in tensors.items() for who in ("student", "teacher")}


def draft_in_place_of_a_layer(tensors, _):
    return {name.replace("model.layers.0.mlp", "draft.layers.0.mlp"): each for name, each in tensors.items()} | {
        "draft.layers.0.input_layernorm.weight": torch.ones(64)
    }


def lost_beside_a_stray(tensors, model):
    return without("h.1.mlp.dense_h_to_4h")(tensors, model) | {"probe.weight": torch.ones(2)}


def with_extra(pattern, *shape):
    return lambda tensors, _: tensors | {pattern.format(layer): torch.ones(shape) for layer in range(4)}


@pytest.mark.parametrize(
    ("kind", "edit", "settings", "named"),
    [
        ("qwen3_vl", renamed("language_model.", "text_tower."), {}, "text_tower"),
        ("cohere2", two_copies, {}, "student"),
        ("cohere2", draft_in_place_of_a_layer, {}, r"model\.layers\.0\.mlp is missing"),
        ("kimi_linear", lambda _, model: model.state_dict(), {}, "conv1d.weight are transformers' in-memory names"),
        ("qwen3_vl", without("visual."), {}, r"model\.visual is missing"),
        ("gemma3", without("projector"), {}, "multi_modal_projector"),
        ("llava", without("encoder.layers.1.mlp.fc1.bias"), {}, r"layers\.1\.mlp\.fc1\.bias is missing"),
        ("cohere2", without("layers.2.input_layernorm"), {}, r"model\.layers\.2\.input_layernorm\.weight is missing"),
        ("cohere2", without("layers.2.input_layernorm"), OWN_CODE, r"layers\.2\.input_layernorm"),
        ("starcoder2", without("model.norm.bias"), {}, r"model\.norm\.bias is missing"),
        ("t5", without("block.3.layer.1.DenseReluDense.wi"), {}, r"DenseReluDense\.wi\.weight is missing"),
        ("minimax_m2", without("layers.1.block_sparse_moe.experts.2."), {}, r"layers\.1\.block_sparse_moe\.experts"),
        ("qwen3_5_text", without("layers.0.linear_attn.A_log"), {}, "A_log is missing"),
        ("llama", None, {"mlp_bias": True}, r"gate_proj\.bias is missing|down_proj\.bias is missing"),
        ("llama", with_extra("model.layers.{}.self_attn.q_proj.bias", 64), {}, r"q_proj\.bias is stored"),
        ("llama", with_extra("model.layers.{}.self_attn.q_norm.weight", 16), {}, r"q_norm\.weight is stored"),
        ("llama", with_extra("model.layers.0.mlp.up_proj.lora_A.weight", 4, 64), {}, "lora_A"),
        ("starcoder2", None, {"num_hidden_layers": 3}, r"model\.layers\.3\.\S+ is stored"),
        ("qwen3_5_text", None, {"num_hidden_layers": 3, "layer_types": None}, r"model\.layers\.3\.\S+ is stored"),
        ("starcoder2", None, {"intermediate_size": 256}, r"c_(fc|proj)\.\w+ loads as"),
        ("gemma2", None, {"layer_types": ["sliding_attention", "full_attention"] * 3}, "layer_types"),
        ("llama", None, {"rope_parameters": {"rope_type": "llama3"}}, "factor"),
        ("llama", None, {"hidden_act": "swiglu"}, "swiglu"),
        ("qwen3", None, {"layer_types": ["full"] * 4}, "layer_types"),
        ("qwen3", None, {"layer_types": ["sliding_attention"] * 4}, "sliding_window"),
        ("smollm3", None, {"no_rope_layers": [1, 0]}, "no_rope_layers"),
        ("mixtral", None, {"num_experts_per_tok": 5}, "num_experts_per_tok"),
        ("phi3", without("post_attention_layernorm"), OWN_CODE, "post_attention_layernorm"),
        ("falcon", lost_beside_a_stray, OWN_CODE, r"h\.1\.mlp\.dense_h_to_4h"),
        ("starcoder2", None, {"num_hidden_layers": 10**9}, "num_hidden_layers"),
    ],
)
def test_what_cannot_be_repaired_is_refused_by_name(tmp_path, kind, edit, settings, named):
    source = saved(kind, tmp_path / "in", edit, **settings)
    assert any(each.severity == "error" for each in findings(source, engine="vllm"))
    with pytest.raises(quantkit.CheckpointError, match=named):
        quantkit.convert(source, tmp_path / "out", "ct-fp8")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("has_file", [True, False])
def test_a_prefix_stays_where_the_models_own_code_may_expect_it(tmp_path, convert, has_file):
    source = saved("qwen2", tmp_path / "in", renamed("", "backbone."), auto_map={"AutoModel": "scorer.Scorer"})
    if has_file:
        (source / "scorer.py").write_text("class Scorer: ...")
    assert ("backbone.model.norm.weight" in tiny.load(convert(source, "bf16")[0])) == has_file


def test_buffers_that_old_releases_saved_are_no_fault(llama, tmp_path):
    names = (f"model.layers.{n}.self_attn.rotary_emb.{x}" for n in (0, 1) for x in ("inv_freq", "cos_cached"))
    assert found(changed(llama, tmp_path / "in", {name: torch.ones(32) for name in names})) == {}


def test_a_sentence_transformers_model_is_held_to_the_encoder_that_it_names(tmp_path):
    hf.T5EncoderModel(every_family.tiny_model("t5").config).save_pretrained(tmp_path)
    (tmp_path / "modules.json").write_text("[]")
    assert quantkit.validate(tmp_path).ok


def test_a_left_over_tensor_is_copied_and_named(llama, tmp_path, convert):
    extra = {"probe.weight": tiny.randn(2, 256)}
    folder, report = convert(changed(llama, tmp_path / "in", extra), "ct-fp8")
    assert torch.equal(tiny.load(folder)["probe.weight"], extra["probe.weight"])
    assert any("has no place for probe.weight" in each for each in report.warnings)


def test_an_embedding_model_needs_no_head_whatever_class_it_names(tmp_path, convert):
    source = saved("qwen3", tmp_path / "in", without("lm_head"))
    assert found(source)["missing-head"] == [HEAD]
    module = {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}
    (source / "modules.json").write_text(json.dumps([module]))
    assert not hf.AutoModel.from_pretrained(convert(source, "ct-fp8")[0], output_loading_info=True)[1]["missing_keys"]


@pytest.mark.parametrize("entries", [2, 6])
@pytest.mark.parametrize("kind", ["qwen3", "qwen2_vl", "smollm3"])
def test_layer_types_that_are_all_alike_are_fitted_to_the_layers(tmp_path, convert, kind, entries):
    stale = {"layer_types": ["full_attention"] * entries}
    broken = saved(kind, tmp_path / "broken", **({"text_config": stale} if "_vl" in kind else stale))
    assert found(broken)["invalid-config"] == ["config.json"]
    assert_repaired(convert, broken, saved(kind, tmp_path / "clean"), "layer_types")


@pytest.mark.parametrize("top", [None, False])
@pytest.mark.parametrize("kind", ["qwen3_vl", "qwen3_5", "llava"])
def test_a_tie_in_the_text_config_alone_is_stated_at_both_levels(tmp_path, convert, kind, top):
    source = saved(kind, tmp_path / "in", without("lm_head"), text_config={"tie_word_embeddings": True})
    config = tiny.config_of(source) | {"tie_word_embeddings": top}
    (source / "config.json").write_text(json.dumps({key: each for key, each in config.items() if each is not None}))
    folder, _ = convert(source, "ct-fp8")
    config, model = tiny.config_of(folder), oracles.load(folder, dequantize=False)
    assert config["tie_word_embeddings"] is config["text_config"]["tie_word_embeddings"] is True
    assert model.lm_head.weight is model.get_input_embeddings().weight


@pytest.mark.parametrize("settings", [{"hidden_size": 256.0}, {"num_hidden_layers": "2"}])
def test_a_count_that_is_not_written_as_an_integer(llama, tmp_path, convert, settings):
    assert_repaired(convert, changed(llama, tmp_path / "in", **settings), llama, "whole number")


def test_a_trained_head_unties_the_config(llama, tmp_path, convert):
    assert_repaired(convert, changed(llama, tmp_path / "in", tie_word_embeddings=True), llama, "unties")


@pytest.mark.parametrize("kind", ["gemma2", "mamba"])
def test_a_trained_head_unties_a_family_that_ties_by_default(tmp_path, convert, kind):
    source = saved(
        kind, tmp_path / "in", with_extra(HEAD, 384, 64), **{"tie_word_embeddings": None} if kind == "gemma2" else {}
    )
    assert tiny.config_of(convert(source, "bf16")[0])["tie_word_embeddings"] is False


@pytest.mark.parametrize(("kind", "head"), [("whisper", "proj_out"), ("biogpt", "output_projection")])
@pytest.mark.parametrize("to", ["ct-fp8", "int8:w8a16"])
def test_a_tied_head_is_ignored_under_its_own_name(tmp_path, convert, kind, head, to):
    source = saved(kind, tmp_path / "in")
    folder, _ = convert(source, to, allow="mostly-unquantized")  # Marlin takes none of the narrow attention
    assert head in tiny.skip_list(folder)
    load = getattr(hf, every_family.CLASSES[kind]).from_pretrained
    ours, theirs = (every_family.logits(load(each)) for each in (folder, source))
    assert (ours - theirs).norm() < 0.1 * theirs.norm()


@pytest.mark.parametrize("prefix", ["", "pretrained_model."])
@pytest.mark.parametrize("to", ["gguf:f16", "ct-fp8"])
def test_a_value_head_is_left_out(tmp_path, convert, prefix, to):
    head = {"v_head.summary.weight": torch.ones(1, 256), "v_head.summary.bias": torch.zeros(1)}
    tensors = {prefix + name: each for name, each in tiny.llama().items()} | head
    folder, report = convert(tiny.save(tmp_path / "a/model", tensors), to)
    assert {each.name for each in report.dropped} == head.keys()
    assert tiny.files_of(folder) == tiny.files_of(convert(tiny.save(tmp_path / "b/model", tiny.llama()), to)[0])


@pytest.mark.parametrize("settings", [{"architectures": ["LlamaRewardModel"]}, OWN_CODE])
def test_a_reward_model_keeps_its_value_head(tmp_path, convert, settings):
    tensors = tiny.llama() | {"v_head.weight": torch.ones(1, 256)}
    folder, _ = convert(tiny.save(tmp_path / "in", tensors, **settings), "ct-fp8")
    assert "v_head.weight" in tiny.load(folder)


@pytest.mark.parametrize("kind", ["llama", "mixtral", "deepseek_v3", "qwen3_vl", "qwen3_5_moe"])
def test_an_ordinary_checkpoint_of_a_known_family_needs_no_transformers(tmp_path, kind):
    source = saved(kind, tmp_path / "in")
    plan = f"quantkit.convert({str(source)!r}, {str(tmp_path / 'out')!r}, 'ct-fp8')"
    script = f"import sys, quantkit; {plan}; assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
