"""`diff`, and the HTML pages of `diff` and `convert`."""

import json
import re
from html.parser import HTMLParser

import pytest
import torch

import quantkit
from tests.cli.test_cli import run
from tests.support import oracles, tiny

WEIGHT = f"{tiny.DOWN}.weight"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("a", "b"), [("bf16", "int8"), ("fp8-block", "ct-fp8:tensor"), ("fp8-block:ue8m0", "fp16"), ("fp32", "ct-fp8")]
)
def test_errors_equal_those_of_an_outside_reader(llama, convert, a, b):
    a, b = convert(llama, a)[0], convert(llama, b)[0]
    before, after = tiny.dequantized(a), tiny.dequantized(b)
    expected = {name: tiny.error_between(after, before, [name]) for name in before}
    for max_memory in ("2GB", "1MB"):
        report = quantkit.diff(a, b, max_memory=max_memory)
        errors = {tensor.name: tensor.relative_error for tensor in report.tensors}
        assert errors == pytest.approx(expected, rel=1e-4)
        assert list(errors.values()) == sorted(errors.values(), reverse=True)
        assert report.relative_error == pytest.approx(tiny.error_between(after, before, before), rel=1e-4)


def test_it_agrees_with_convert_and_sees_a_lossless_change(llama, convert):
    folder, converted = convert(llama, "fp8-block")
    assert quantkit.diff(llama, folder).changed_relative_error == pytest.approx(converted.relative_error, rel=1e-4)
    assert "error    none" in run("diff", folder, convert(folder, "ct-fp8:block")[0]).stdout


@pytest.mark.parametrize("name", ["qwen3-moe", "llama4"])
def test_stacked_experts_against_separate_ones(name, tmp_path, convert):
    source = oracles.generate(name, tmp_path / "in", save_original_format=False)
    folder, converted = convert(source, "ct-fp8")
    for report in (quantkit.diff(source, folder), quantkit.diff(folder, source)):
        assert report.warnings == []
        errors = {tensor.name: tensor.relative_error for tensor in report.tensors if tensor.relative_error}
        assert errors == pytest.approx(converted.tensor_errors, rel=0.01)
        assert any(".experts.2.up_proj" in name for name in errors)


def test_what_cannot_be_compared_is_named(llama, tmp_path):
    other = tiny.llama() | {"extra": torch.ones(3), "model.norm.weight": torch.ones(8)}
    del other[WEIGHT]
    result = run("diff", llama, tiny.save(tmp_path / "other", other), "--json")
    report = json.loads(result.stdout)
    assert (report["a"]["only_here"], report["b"]["only_here"]) == ([WEIGHT], ["extra"])
    assert (report["different_shapes"], len(result.stderr.splitlines())) == (["model.norm.weight"], 3)
    with pytest.raises(quantkit.CheckpointError, match="no tensor with the same name"):
        quantkit.diff(llama, tiny.save(tmp_path / "alien", {"x": torch.ones(2)}))


def test_activation_scales_are_compared_too(tmp_path):
    config, name = {"quant_method": "fp8", "activation_scheme": "static"}, f"{tiny.DOWN}.input_scale"
    a, b = (
        tiny.save(tmp_path / str(scale), tiny.tensor_fp8(tiny.llama()) | {name: scale}, quantization_config=config)
        for scale in (torch.tensor(1.0), torch.tensor([3.0]))
    )
    worst = quantkit.diff(a, b).tensors[0]
    assert (worst.name, worst.relative_error) == (name, 2.0)


def test_a_tied_head_is_the_embedding(llama, tmp_path):
    tensors = tiny.llama()
    del tensors["lm_head.weight"]
    report = quantkit.diff(tiny.save(tmp_path / "tied", tensors, tie_word_embeddings=True), llama)
    assert (report.tensors[0].name, report.warnings) == ("lm_head.weight", [])
    assert report.tensors[0].relative_error > 1


def test_zeros_masks_and_extreme_values(tmp_path):
    values = {
        "zero": (0.0, 0.0),
        "grown": (0.0, 3.0),
        "mask": (-torch.inf,) * 2,
        "huge": (1e30, 2e30),
        "small": (1e-30, 3e-30),
    }
    a, b = (
        tiny.save(tmp_path / str(side), {name: torch.tensor(pair[side]) for name, pair in values.items()})
        for side in (0, 1)
    )
    errors = {tensor.name: tensor.relative_error for tensor in quantkit.diff(a, b).tensors}
    assert errors == pytest.approx({"zero": 0, "grown": 1, "mask": 0, "huge": 1, "small": 2})
    with pytest.raises(quantkit.CheckpointError, match=r"huge of .*nan holds NaN"):
        quantkit.diff(a, tiny.save(tmp_path / "nan", {"huge": torch.tensor(torch.nan)}))


def tags_of(page):
    tags = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(page.read_text("utf-8"))
    return tags


def test_the_pages_have_a_cell_for_each_layer_and_module(llama, tmp_path):
    assert (
        run(
            "convert", llama, tmp_path / "out", "--to", "int8", "--calibrate", "none", "--html", tmp_path / "out/a.html"
        ).exit_code
        == 0
    )
    report = quantkit.diff(llama, tmp_path / "out", html=tmp_path / "new/b.html")
    for page in (tmp_path / "out/a.html", tmp_path / "new/b.html"):
        cells = {each["title"].partition(":")[0]: each["class"] for tag, each in tags_of(page) if "title" in each}
        assert cells.keys() == {f"{module}.weight" for module in tiny.quantized_modules(tmp_path / "out")}
        assert (cells[report.tensors[0].name], cells[report.tensors[13].name]) == ("s7", "s0")
        assert not re.search(r"src=|href=|url\(|@import|<script", page.read_text("utf-8"))
        assert "2.69 MB" in page.read_text("utf-8")


def test_names_stay_text_in_a_page(tmp_path):
    name = '<img src=x>.0."><script>'
    a, b = (tiny.save(tmp_path / f"<b>{size}", {name: torch.full((2,), size)}) for size in (1.0, 2.0))
    quantkit.diff(a, b, html=tmp_path / "page.html")
    assert {tag for tag, _ in tags_of(tmp_path / "page.html")}.isdisjoint({"img", "script", "b"})


def test_a_page_that_cannot_be_written_is_refused_first(llama, tmp_path):
    for page, code in ((llama / "config.json", 2), (llama / "config.json/page.html", 1)):
        assert run("convert", llama, tmp_path / "out", "--to", "ct-fp8", "--html", page).exit_code == code
        assert not (tmp_path / "out").exists()
