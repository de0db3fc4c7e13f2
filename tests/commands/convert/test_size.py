"""`--size`, recipes, and types that a pattern pins."""

import json
import re
import shutil

import gguf
import pytest

import quantkit
from quantkit.calibration import sensitivity
from tests.support import calibrating, gguf_models, llama_cpp, oracles, tiny
from tests.support.validating import changed


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return calibrating.write_text(tmp_path_factory.mktemp("text"))


@pytest.fixture
def fit(trained, text, convert):
    def run(to, size, source=trained, **arguments):
        return convert(source, to, size=size, calibrate=text, device="cpu", **calibrating.SAMPLE, **arguments)

    return run


def total_bytes(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def stored_types(file):
    return {name: type.lower() for name, type in gguf_models.types_of(file).items() if "norm" not in name}


def test_a_gguf_file_fills_the_size_and_beats_the_mix_of_that_size(trained, text, fit, convert):
    _, preset = convert(trained, "gguf:q3_k_m", calibrate=text, **calibrating.SAMPLE)
    folder, report = fit("gguf", preset.bytes_out)
    assert 0.98 * preset.bytes_out < total_bytes(folder) == report.bytes_out <= preset.bytes_out
    assert report.types == stored_types(report.path) != preset.types
    provenance = json.loads(gguf.GGUFReader(report.path).fields["quantkit.provenance"].contents())
    assert (provenance["types"], provenance["size"]) == (report.types, str(preset.bytes_out))
    kl = calibrating.kl(report.path, trained, text)
    assert kl < 0.9 * calibrating.kl(preset.path, trained, text)
    assert llama_cpp.perplexity(report.path, text, 128, 4) == pytest.approx(
        llama_cpp.perplexity(preset.path, text, 128, 4), rel=0.05
    )


@pytest.mark.parametrize(("to", "size"), [("w4a16", "8bpw"), ("nvfp4", "8bpw"), ("ct-fp8", "11bpw"), ("int8", "11bpw")])
def test_a_folder_keeps_the_size_and_loses_less(trained, text, fit, convert, to, size):
    folder, report = fit(to, size)
    limit = float(size.removesuffix("bpw")) * report.parameters / 8
    assert total_bytes(folder) == report.bytes_out <= limit
    assert (report.bytes_out < 0.98 * limit) == any("no better mix" in note for note in report.notes)
    assert len(set(report.types.values())) > 1
    assert json.loads((folder / "quantkit.json").read_text())["types"] == report.types
    plain, _ = convert(trained, to, calibrate=text, **calibrating.SAMPLE)
    assert calibrating.kl(folder, trained, text) < 0.8 * calibrating.kl(plain, trained, text)
    found, expected = (oracles.logits(oracles.load(each, dequantize=False)) for each in (folder, trained))
    assert (found - expected).norm() < 0.05 * expected.norm()


def test_a_sensitive_tensor_gets_more_bits(trained, fit, tmp_path):
    """Dividing one layer's output by 100 makes its weights unimportant, and leaves their relative error the same."""
    tensors = tiny.load(trained)
    tensors["model.layers.0.mlp.down_proj.weight"] /= 100
    source = changed(trained, tmp_path / "in", tensors)
    for file in trained.glob("tokenizer*"):
        shutil.copy(file, source)
    types = fit("gguf", "5bpw", source)[1].types
    assert types["blk.0.ffn_up.weight"] == "iq1_s"
    assert types["output.weight"] in ("q6_k", "q8_0")


@pytest.mark.parametrize("to", ["gguf", "w4a16"])
def test_a_size_that_is_too_small_is_refused_with_the_smallest(trained, convert, monkeypatch, to):
    monkeypatch.setattr(sensitivity, "measure_costs", None)  # the headers suffice
    for dry_run in (False, True):
        with pytest.raises(quantkit.CheckpointError, match="cannot be met") as caught:
            convert(trained, to, size="1bpw", dry_run=dry_run)
    megabytes, bits = re.search(r"can is ([\d.]+)MB, or ([\d.]+)bpw", str(caught.value)).groups()
    for size, smaller in (
        (f"{megabytes}MB", f"{float(megabytes) - 0.02:.2f}MB"),
        (f"{bits}bpw", f"{float(bits) - 0.02:.2f}bpw"),
    ):
        folder, report = convert(trained, to, size=size, dry_run=True)
        assert not folder.exists()
        assert any("can be met" in note for note in report.notes)
        with pytest.raises(quantkit.CheckpointError, match="cannot be met"):
            convert(trained, to, size=smaller, dry_run=True)


@pytest.mark.parametrize("to", ["gguf", "w4a16", "int8"])
def test_a_large_size_reaches_the_best_type(trained, fit, to):
    _, report = fit(to, "1GB")
    assert set(report.types.values()) == {"bf16"}
    assert any("has its best type" in note for note in report.notes)
    assert quantkit.diff(trained, report.path).relative_error == 0


def test_the_size_covers_every_file_and_implies_the_built_in_sample(trained, convert):
    folder, report = convert(trained, "gguf", size="900kB", max_shard_size="300kB", calibration_windows=4)
    assert len(report.files) > 2
    assert 0.98 * 900e3 < total_bytes(folder) <= 900e3
    assert report.calibration.text == "auto"


@pytest.mark.parametrize("size", ["10bpw", "13bpw"])
def test_a_mix_may_have_no_4_bit_module_left(trained, fit, size):
    folder, report = fit("w4a16", size, include=["lm_head"])
    assert set(report.types.values()) == {"w8a16", "bf16"}
    assert quantkit.inspect(folder).format == "int8:w8a16"
    found, expected = (oracles.logits(oracles.load(each, dequantize=False)) for each in (folder, trained))
    assert (found - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize(("first", "to"), [("gguf:q4_0", "gguf"), ("nvfp4", "nvfp4"), ("ct-fp8", "ct-fp8")])
def test_a_quantized_source_that_fits_is_copied(trained, fit, convert, first, to):
    _, source = convert(trained, first)
    _, report = fit(to, 2 * source.bytes_out, source.path)
    assert report.types == source.types
    assert all(change.copied for change in report.changes if change.parameters > 10_000)


def test_gpt_oss_cannot_mix_types_in_mxfp4(tmp_path, convert):
    source = oracles.generate("gpt-oss", tmp_path / "in")
    for arguments in ({"size": "8bpw", "dry_run": True}, {"options": {"types": "experts=bf16"}}):
        with pytest.raises(quantkit.CheckpointError, match="cannot mix types"):
            convert(source, "mxfp4", **arguments)


def test_pinned_types_hold_under_a_size(fit):
    types = fit("gguf", "6bpw", options={"types": "attn_q=q2_k,output=f16"}, skip=["blk.1.attn_v"])[1].types
    assert [types[f"{name}.weight"] for name in ("blk.1.attn_q", "output", "blk.1.attn_v")] == ["q2_k", "f16", "bf16"]
    types = fit("w4a16", "10bpw", options={"types": "layers.0.*.k_proj=w4a16"})[1].types
    assert {types[f"model.layers.0.self_attn.{each}_proj"] for each in "qkv"} == {"w4a16"}


@pytest.mark.parametrize(("to", "size"), [("gguf", "5bpw"), ("w4a16", "8bpw")])
def test_a_recipe_gives_the_same_weights_with_no_search(trained, text, fit, convert, tmp_path, monkeypatch, to, size):
    _, searched = fit(to, size, save_recipe=tmp_path / "recipe.json")
    monkeypatch.setattr(sensitivity, "measure_costs", None)
    _, again = convert(trained, to, recipe=tmp_path / "recipe.json", calibrate=text, **calibrating.SAMPLE)
    assert quantkit.diff(searched.path, again.path).relative_error == 0
    assert convert(trained, to, recipe=searched.path)[1].types == again.types == searched.types


def test_a_recipe_can_be_edited(trained, convert, tmp_path):
    _, preset = convert(trained, "gguf:q4_k_m", save_recipe=(file := tmp_path / "recipe.json"), dry_run=True)
    types = json.loads(file.read_text())["types"]
    assert types == preset.types
    with pytest.raises(quantkit.OutputError, match="Only a real run"):
        convert(trained, "gguf:q8_0", save_recipe=file, overwrite=True, dry_run=True)

    def applied(edited, **arguments):
        file.write_bytes(json.dumps({"types": edited}, indent=1).replace("\n", "\r\n").encode("utf-8-sig"))
        return convert(trained, "gguf", recipe=file, **arguments)[1]

    report = applied(types | {"blk.0.attn_q.weight": "Q5_0", "blk.9.attn_q.weight": "q8_0"})
    assert stored_types(report.path) == types | {"blk.0.attn_q.weight": "q5_0"}
    assert any("blk.9.attn_q" in warning for warning in report.warnings)
    assert quantkit.inspect(report.path).format == "gguf:q4_k_m"
    with pytest.raises(quantkit.CheckpointError, match=r"no type for output\.weight"):
        applied({name: type for name, type in types.items() if name != "output.weight"})
    with pytest.raises(quantkit.CheckpointError, match=r"gives output\.weight the type 'q1_0'"):
        applied(unknown := types | {"output.weight": "q1_0"})
    assert applied(unknown, options={"types": "output=q8_0"}).types["output.weight"] == "q8_0"
    with pytest.raises(quantkit.CheckpointError, match="no recipe"):
        applied([])
    with pytest.raises(quantkit.OutputError, match="already exists"):
        convert(trained, "gguf:q8_0", save_recipe=file, overwrite=True)


def test_fused_modules_share_a_type(llama, convert, tmp_path):
    _, report = convert(llama, "w4a16", options={"types": "layers.0.mlp.up_proj=w8a16"})
    assert [name for name, type in report.types.items() if type == "w8a16"] == [
        "model.layers.0.mlp.gate_proj",
        "model.layers.0.mlp.up_proj",
    ]
    (file := tmp_path / "recipe.json").write_text(
        json.dumps({"types": report.types | {"model.layers.0.mlp.up_proj": "bf16"}})
    )
    with pytest.raises(quantkit.CheckpointError, match="Engines fuse"):
        convert(llama, "w4a16", recipe=file)
    with pytest.raises(quantkit.CheckpointError, match="mixes ct-fp8, bf16"):
        convert(llama, "ct-fp8", options={"types": "up_proj=w8a16"})
    with pytest.raises(quantkit.CheckpointError, match="matches no module"):
        convert(llama, "w4a16", options={"types": "embed_tokens=w8a16"})


def test_the_page_shows_the_types_by_layer(trained, convert, tmp_path):
    convert(trained, "gguf:q4_0", options={"types": "blk.1.ffn_up=q6_k"}, html=tmp_path / "page.html")
    table = re.search(r'<table class="heat">(.*?)</table>', (tmp_path / "page.html").read_text("utf-8"), re.DOTALL)[1]
    header, *rows = (re.findall(r">(\w+)</t[dh]>", row) for row in table.splitlines())
    cells = {(row[0], name): type for row in rows for name, type in zip(header[1:], row[1:], strict=True)}
    assert len(cells) == 14
    assert {place: type for place, type in cells.items() if type != "q4_0"} == {("1", "ffn_up"): "q6_k"}


@pytest.mark.parametrize(
    ("to", "arguments", "message"),
    [
        ("gguf:q4_k_m", {"size": "1GB"}, "Use --to gguf"),
        ("bf16", {"size": "1GB"}, "which bf16 fixes"),
        ("gguf", {"size": "4.5"}, "Give the unit"),
        ("gguf", {"size": "0bpw"}, "positive size"),
        ("gguf", {"size": "9" * 400 + "bpw"}, "positive size"),
        ("gguf", {"max_shard_size": "9" * 400 + "GB"}, "positive size"),
        ("ct-fp8", {"skip": ["re:a{99999999999}"]}, "not a valid regular expression"),
        ("gguf", {"size": ["1GB", "1gb"]}, "twice"),
        ("gguf", {"size": "1GB", "recipe": "recipe.json"}, "one of the two"),
        ("gguf", {"size": "1GB", "calibrate": "none"}, "does not go with --calibrate none"),
        ("gguf", {"size": "1GB", "imatrix": "imatrix.gguf"}, "does not go with --imatrix"),
        ("gguf", {"size": "1GB", "ray": "local"}, "--size passes text"),
        ("gguf", {"size": "1GB", "dry_run": True, "save_recipe": "recipe.json"}, "does not search"),
        ("fp8-block", {"save_recipe": "recipe.json"}, "cannot mix"),
        ("w4a16", {"save_recipe": "config.json"}, "checkpoint's file"),
    ],
)
def test_wrong_usage(llama, convert, to, arguments, message):
    with pytest.raises(quantkit.UsageError, match=message):
        convert(llama, to, **arguments)


def test_a_recipe_with_a_type_that_is_not_a_name_is_refused_by_entry(llama, convert, tmp_path):
    (recipe := tmp_path / "recipe.json").write_text('{"types": {"lm_head": "bf16", "model.layers.0.mlp.up_proj": 8}}')
    with pytest.raises(quantkit.CheckpointError, match=r"the type of model\.layers\.0\.mlp\.up_proj is not a name"):
        convert(llama, "ct-fp8", recipe=recipe)
