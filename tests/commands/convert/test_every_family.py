"""Every generative family in the installed transformers converts to an output that reloads right, or is refused."""

import re

import pytest
import torch
import transformers as hf

import quantkit
from tests.support import every_family
from tests.support.validating import found

pytestmark = pytest.mark.slow

CAUSES = r"Nothing would be quantized|Conv1D|split as it loads"
FLOAT32_ONLY = {"ctrl", "hy_v4", "hy_v4_vl"}  # compressed, transformers mixes their dtypes in bf16
STACKED_ONLY = {"qwen3_vl_moe"}  # the engines need their experts one by one, and transformers needs them stacked


def load(kind, folder):
    model_class = getattr(hf, every_family.CLASSES[kind])
    dtype = torch.float32 if kind in FLOAT32_ONLY else torch.bfloat16
    model, info = model_class.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    return model, {key: sorted(names) for key, names in info.items() if names}


def dequantized(model):
    state = model.state_dict()
    return {name: each.float() * state.get(f"{name}_scale", torch.ones(())).float() for name, each in state.items()}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", sorted(every_family.CLASSES.keys() - STACKED_ONLY))
def test_ct_fp8_reloads_in_transformers_or_is_refused(kind, tmp_path):
    try:
        every_family.tiny_model(kind).bfloat16().save_pretrained(tmp_path / "in")
        source, faults = load(kind, tmp_path / "in")
        assert not faults, "it does not reload as saved"
    except Exception as error:
        pytest.skip(f"no tiny {kind} can be made: {' '.join(str(error).split()):.100}")
    try:
        report = quantkit.convert(tmp_path / "in", tmp_path / "out", "ct-fp8")
    except quantkit.CheckpointError as error:
        assert re.search(CAUSES, str(error))
        return
    assert not any("not for transformers" in each for each in report.warnings)
    output, faults = load(kind, tmp_path / "out")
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


@pytest.mark.parametrize("kind", STACKED_ONLY)
def test_where_no_layout_serves_all_the_warning_names_one_for_transformers(kind, tmp_path, convert):
    every_family.tiny_model(kind).bfloat16().save_pretrained(source := tmp_path / "in")
    folder, report = convert(source, "ct-fp8")
    [warning] = [each for each in report.warnings if "This output is not for" in each]
    assert "not for transformers" in warning and "--skip experts" in warning
    assert "experts-unsupported" in found(folder, engine="transformers")
    assert load(kind, convert(source, "ct-fp8", skip=["experts"])[0])[1] == {}
