"""`--include`, and the refusal of an output that would be mostly unquantized."""

import json

import pytest

import quantkit
from tests.support import tiny
from tests.support.validating import OWN_CODE

MIXER = "model.layers.0.mixer"


def source_with(tmp_path, **modules):
    extra = {f"{MIXER}.{leaf}.weight": tiny.randn(*shape) for leaf, shape in modules.items()}
    return tiny.save(tmp_path / "in", tiny.llama() | extra, model_type="novel", **OWN_CODE)


def test_an_output_that_would_be_mostly_unquantized_is_refused_unless_asked_for(tmp_path, convert):
    source = source_with(tmp_path, novel_proj=(8192, 256))
    with pytest.raises(quantkit.CheckpointError, match=r"\d\d% .* stay unquantized: not known.*novel_proj.*--include"):
        convert(source, "ct-fp8")
    assert any("stay unquantized" in each for each in convert(source, "ct-fp8", allow="mostly-unquantized")[1].warnings)
    assert convert(source, "ct-fp8", skip="novel_proj")[1].warnings == []


@pytest.mark.parametrize(("to", "key"), [("fp8-block", "block"), ("ct-fp8:block", "block"), ("w4a16", "group")])
def test_smaller_blocks_are_the_default_where_the_experts_need_them(to, key, tmp_path, convert):
    """Gemma 4's and Nemotron 3's experts have a width that 128 does not divide, although it divides the hidden size."""
    if to not in (variant for each in quantkit.formats() for variant in each.variants):
        pytest.skip(f"needs the plugin for {to}")
    shapes = {"gate_proj": (704, 256), "up_proj": (704, 256), "down_proj": (256, 704)}
    experts = {f"{MIXER}.experts.{e}.{leaf}.weight": tiny.randn(*shapes[leaf]) for e in range(4) for leaf in shapes}
    source = tiny.save(tmp_path / "in", tiny.llama() | experts, model_type="novel", **OWN_CODE)
    report = convert(source, to, dry_run=True)[1]
    assert (report.options[key], report.quantized_share > 0.9) == (64, True)
    assert key == "group" or any("as 128 does not divide the width 704" in each for each in report.warnings)
    assert convert(source, to, dry_run=True, skip="experts")[1].options[key] == 128
    with pytest.raises(quantkit.CheckpointError, match="would stay unquantized"):
        convert(source, to, options={key: 128})


def test_modules_that_a_skipped_one_takes_along_count_as_asked_for(llama, convert):
    assert convert(llama, "ct-fp8", skip=["gate_proj", "q_proj"])[1].quantized_share < 0.4


def test_include_quantizes_an_unknown_module_and_says_so(tmp_path, convert):
    source = source_with(tmp_path, novel_proj=(128, 256), other_proj=(128, 256), third_proj=(128, 256))
    folder, report = convert(source, "ct-fp8", include=["mixer"], skip=["other_proj"])
    included = {f"{MIXER}.novel_proj", f"{MIXER}.third_proj"}
    assert {each for each in tiny.quantized_modules(folder) if MIXER in each} == included
    assert [each for each in tiny.skip_list(folder) if MIXER in each] == [f"{MIXER}.other_proj"]
    assert any(each.startswith("Quantized by --include") for each in report.warnings)
    assert json.loads((folder / "quantkit.json").read_text())["include"] == ["mixer"]


def test_include_quantizes_what_the_source_left_out(llama, convert):
    partial, _ = convert(llama, "ct-fp8", skip=["down_proj"])
    folder, report = convert(partial, "ct-fp8", include=["down_proj"])
    tiny.assert_same(tiny.load(folder), tiny.load(convert(llama, "ct-fp8")[0]))
    assert not any("--include" in each for each in report.warnings)


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("embed_tokens", "embedding"),
        ("gate", "router"),
        ("ragged_proj", "not a multiple of 16"),
        ("in_proj_a", "fused with a module that stays unquantized"),
        ("input_layernorm", "matches no linear layer"),
        ("absent", "--include 'absent' matches no module"),
    ],
)
def test_include_refuses_what_engines_would_misread(tmp_path, convert, pattern, cause):
    source = source_with(tmp_path, gate=(16, 256), ragged_proj=(100, 256), in_proj_a=(16, 256), in_proj_b=(16, 256))
    with pytest.raises(quantkit.CheckpointError, match=cause):
        convert(source, "ct-fp8", include=[pattern])


@pytest.mark.parametrize("to", ["bf16", "gguf:q8_0"])
def test_include_is_only_for_quantized_folders(llama, convert, to):
    with pytest.raises(quantkit.UsageError, match="no use for --include"):
        convert(llama, to, include=["lm_head"])
