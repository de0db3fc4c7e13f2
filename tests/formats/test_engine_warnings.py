"""What `convert` writes, and says, where an engine would misread a layout. tests/engines asks the engines."""

import pytest
import torch

import quantkit
from tests.support import every_family, oracles, tiny
from tests.support.engines import models
from tests.support.validating import OWN_CODE, changed, failing, found


def not_for(report):
    return [each for each in report.warnings if each.startswith("This output is not for")]


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    return models.write(tmp_path_factory.mktemp("narrow") / "llama", models.CONFIGS["llama"](192))


@pytest.mark.parametrize("dry_run", [False, True])
def test_convert_names_each_engine_and_the_format_to_use_for_it(narrow, convert, dry_run):
    sglang, vllm = sorted(not_for(convert(narrow, "fp8-block", dry_run=dry_run)[1]))
    assert "drops every weight_scale_inv" in sglang
    assert "For SGLang, convert with `--to ct-fp8`." in sglang
    assert "blocks of 64x64" in vllm
    assert "For vLLM, convert with `--to ct-fp8`." in vllm
    assert convert(narrow, "ct-fp8", dry_run=dry_run)[1].warnings == []


@pytest.mark.parametrize(
    ("architecture", "language_model", "dropped"),
    [
        ("LlamaForCausalLM", None, True),
        ("MistralForCausalLM", None, True),
        ("Phi3ForCausalLM", None, True),
        ("Qwen2ForCausalLM", None, False),
        ("LlavaForConditionalGeneration", "llama", True),
        ("LlavaForConditionalGeneration", "qwen2", False),
    ],
)
def test_the_classes_whose_block_scales_sglang_drops(llama8, tmp_path, architecture, language_model, dropped):
    settings = {"text_config": {"model_type": language_model}} if language_model else {}
    source = changed(llama8, tmp_path / "in", architectures=[architecture], model_type="novel", **settings)
    findings = quantkit.validate(source, engine="sglang").findings
    assert [each.severity for each in findings if each.code == "scale-name"] == ["error"] * dropped


@pytest.mark.parametrize("to", ["w4a16", "int8:w8a16"])
def test_packed_integers_skip_the_shapes_that_sglang_has_no_kernel_for(narrow, convert, to):
    folder, report = convert(narrow, to)
    kept = {each.name.rpartition(".")[2] for each in report.kept if "SGLang" in each.reason}
    assert kept == {"q_proj", "k_proj", "v_proj", "o_proj"}
    assert (failing(folder), not_for(report)) == ("", [])


def test_validate_finds_such_a_shape_in_another_tools_output(narrow, tmp_path, convert):
    module = "model.layers.0.self_attn.o_proj"
    folder, _ = convert(narrow, "int8:w8a16")
    packed = {
        f"{module}.weight": None,
        f"{module}.weight_packed": torch.zeros(192, 48, dtype=torch.int32),
        f"{module}.weight_scale": torch.ones(192, 1, dtype=torch.bfloat16),
        f"{module}.weight_shape": torch.tensor([192, 192]),
    }
    config = tiny.quantization_of(folder)
    config["ignore"] = [each for each in config["ignore"] if not each.endswith("o_proj")]
    assert failing(changed(folder, tmp_path / "in", packed, quantization_config=config), "unaligned") == "sglang"


def test_a_short_name_for_sglang_is_left_out_if_it_would_match_a_quantized_module(tmp_path, convert):
    tensors = {name.replace("model.", "model.language_model."): each for name, each in tiny.llama().items()}
    tensors["mtp.layers.0.mlp.down_proj.weight"] = tiny.randn(256, 512)
    source = tiny.save(tmp_path / "in", tensors, model_type="novel", **OWN_CODE)
    entries = tiny.skip_list(convert(source, "ct-fp8", skip=["re:model.*down_proj"])[0])
    assert [each for each in entries if each.startswith("layers.")] == ["layers.1.mlp.down_proj"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("skip", "engines"), [(["experts"], "sglang"), (["shared_experts"], "sglang"), (["experts", "shared_experts"], "")]
)
def test_a_shared_expert_that_sglang_loads_among_the_routed_ones(tmp_path, convert, skip, engines):
    every_family.tiny_model("glm4_moe").save_pretrained(tmp_path / "in")
    folder, report = convert(tmp_path / "in", "ct-fp8", skip=skip)
    assert failing(folder, "experts-unsupported") == engines
    assert len(not_for(report)) == bool(engines)


@pytest.mark.slow
def test_unquantized_experts_beside_packed_weights_do_not_load_in_transformers(tmp_path, convert):
    source = oracles.generate("qwen3-moe", tmp_path / "in")
    folder, report = convert(source, "w4a16", skip=["experts"])
    assert failing(folder, "module-unsupported") == "transformers"
    assert len(not_for(report)) == 1
    with pytest.raises((RuntimeError, AssertionError), match=r"conversion|missing_key"):  # 5.17 leaves them at random
        oracles.load(folder)


@pytest.mark.slow
def test_the_ignore_list_is_checked_against_transformers_own_model(tmp_path, convert):
    every_family.tiny_model("whisper").save_pretrained(tmp_path / "in")
    folder, _ = convert(tmp_path / "in", "ct-fp8")
    assert found(folder, engine="transformers") == {}
    config = tiny.quantization_of(folder)
    config["ignore"].remove("proj_out")
    edited = changed(folder, tmp_path / "edited", quantization_config=config)
    assert found(edited, engine="transformers") == {"skip-missing": ["proj_out"]}


@pytest.mark.slow
def test_a_model_whose_weights_transformers_splits_is_refused(tmp_path, convert):
    every_family.tiny_model("hrm_text").save_pretrained(source := tmp_path / "in")
    with pytest.raises(quantkit.CheckpointError, match=r"split as it loads.*--allow module-unsupported"):
        convert(source, "ct-fp8")
    folder, _ = convert(source, "ct-fp8", allow=["module-unsupported"])
    assert "module-unsupported" in found(folder, engine="transformers")
