"""Every generative family in the installed transformers converts to an output that reloads right, or is refused.

A mixture of experts must come out over 90% quantized, unless it is listed here.
"""

import re

import pytest
import torch
import transformers as hf

import quantkit
from quantkit.formats.hf.selection import EXPECTED_REASONS
from tests.support import every_family, tiny
from tests.support.validating import found

pytestmark = pytest.mark.slow

CAUSES = r"Nothing would be quantized|would stay unquantized|Conv1D|split as it loads"
FLOAT32_ONLY = {"ctrl", "hy_v4", "hy_v4_vl"}  # compressed, transformers mixes their dtypes in bf16
# transformers loads these families' experts only as unquantized stacks.
STACKED_ONLY = "aria diffusion_gemma gemma4 gpt_oss granitemoe hy_v4 lara_mini minimax_m3_vl_text mistral4 muse_spark"
STACKED_ONLY += " qwen3_vl_moe step3p7 zaya"
FORMATS = {"gpt_oss": "fp8-block"}  # no engine has biases for its experts in ct-fp8
REFUSED_EXPERTS = {
    "dbrx ergo inkling jetmoe": "no engine is known to load this model's stacked experts quantized",
    "switch_transformers": "not known to be a linear layer that engines quantize",
    "nemo_speechlm unlimited_ocr": "split as it loads",
}


def load(kind, folder):
    model_class = getattr(hf, every_family.CLASSES[kind])
    dtype = torch.float32 if kind in FLOAT32_ONLY else torch.bfloat16
    model, info = model_class.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    return model, {key: sorted(names) for key, names in info.items() if names}


def dequantized(model):
    state = model.state_dict()
    return {name: each.float() * state.get(f"{name}_scale", torch.ones(())).float() for name, each in state.items()}


def quantized_share(source, report):
    """Of the linear layers and experts: not the embeddings, heads, routers and towers."""
    sizes = {name.removesuffix(".weight"): tensor.numel() for name, tensor in tiny.load(source).items()}
    quantized = report.quantized_share * report.parameters
    return quantized / (
        quantized + sum(sizes[each.name] for each in report.kept if each.reason not in EXPECTED_REASONS)
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", sorted(every_family.CLASSES))
def test_fp8_reloads_in_transformers_or_is_refused(kind, tmp_path):
    try:
        every_family.tiny_model(kind, wide_experts=True).bfloat16().save_pretrained(tmp_path / "in")
        source, faults = load(kind, tmp_path / "in")
        assert not faults, "it does not reload as saved"
    except Exception as error:
        pytest.skip(f"no tiny {kind} can be made: {' '.join(str(error).split()):.100}")
    has_experts = every_family.has_experts(source)
    cause = next((cause for kinds, cause in REFUSED_EXPERTS.items() if kind.startswith(tuple(kinds.split()))), None)
    try:
        report = quantkit.convert(tmp_path / "in", folder := tmp_path / "out", FORMATS.get(kind, "ct-fp8"))
    except quantkit.CheckpointError as error:
        assert cause or not has_experts, error
        assert re.search(cause or CAUSES, str(error))
        return
    assert not cause
    assert not has_experts or quantized_share(tmp_path / "in", report) > 0.9
    is_stacked = has_experts and kind.startswith((*STACKED_ONLY.split(), "ernie4_5_vl_moe"))  # it splits ERNIE's
    assert any("not for transformers" in each for each in report.warnings) == is_stacked
    if is_stacked:
        quantkit.convert(folder, folder := tmp_path / "back", "bf16")
    output, faults = load(kind, folder)
    assert faults == {}
    ours = dequantized(output)
    for name, theirs in dequantized(source).items() if "llama4" not in kind else ():  # it rebuilds Llama 4's experts
        assert torch.equal(ours[name], theirs) or (ours[name] - theirs).norm() < 0.05 * theirs.norm(), name
    try:
        expected = every_family.logits(source)
    except Exception:
        return  # it takes inputs of its own kind, such as boxes or codebooks
    # Rounding the activations flips routers in a random model, so the logits are only loosely close.
    assert torch.cosine_similarity(every_family.logits(output).flatten(), expected.flatten(), 0) > 0.8


@pytest.mark.parametrize("kind", ["granitemoe", "qwen3_vl_moe"])
def test_where_no_layout_serves_all_the_warning_names_one_for_transformers(kind, tmp_path, convert):
    every_family.tiny_model(kind).bfloat16().save_pretrained(source := tmp_path / "in")
    folder, report = convert(source, "ct-fp8")
    [warning] = [each for each in report.warnings if "This output is not for" in each]
    assert "not for transformers" in warning and "--skip experts" in warning
    assert "experts-unsupported" in found(folder, engine="transformers")
    assert load(kind, convert(source, "ct-fp8", skip=["experts"])[0])[1] == {}
