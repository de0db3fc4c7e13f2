"""Several outputs from one run, and the model cards and GGUF keys that make outputs ready to publish."""

import json
import os
import re
import shlex
import shutil
from pathlib import Path
from xml.etree import ElementTree

import gguf
import pytest
from huggingface_hub import ModelCard

import quantkit
from quantkit.calibration import calibrator, sensitivity
from quantkit.executor import direct_reads
from quantkit.executor.output.staging import Stage
from quantkit.runner.model import Runner
from tests.cli.test_cli import run
from tests.support import calibrating, tiny

CARD = """---
license: other
license_name: tiny-licence
license_link: LICENSE
language: [en, no]
version: 1.10
datasets: [owner/data]
pipeline_tag: text-generation
tags:
- chat
- onnx
base_model:
- owner/parent
- /home/alice/checkpoints/step-100
model-index:
- name: tiny
  results: []
---

# Tiny
"""


@pytest.fixture
def source(trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "alice" / "tiny")
    (folder / "README.md").write_text(CARD, "utf-8")
    (folder / "LICENSE").write_text("Do good.", "utf-8")
    (folder / "config.json").write_text(json.dumps(tiny.config_of(folder) | {"_name_or_path": "/home/alice/base"}))
    settings = json.loads((file := folder / "tokenizer_config.json").read_text())
    file.write_text(json.dumps(settings | {"special_tokens_map_file": "/home/alice/base/special_tokens_map.json"}))
    return folder


@pytest.fixture
def text(source):
    return calibrating.write_text(source.parent)


def counted(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(
        owner, name, lambda *arguments, **keywords: calls.append(arguments) or original(*arguments, **keywords)
    )
    return calls


def contents(path):
    return tiny.files_of(path) if (path := Path(path)).is_dir() else path.read_bytes()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_outputs_share_one_pass_and_equal_those_of_single_runs(source, text, convert, monkeypatch, device):
    arguments = {"calibrate": text, "device": device, **calibrating.SAMPLE}
    searches, passes = (
        counted(monkeypatch, sensitivity, "measure_costs"),
        counted(monkeypatch, calibrator, "run_layer_by_layer"),
    )
    shown = []
    targets = ["gguf:q4_0", "gguf", "w4a16", "fp8-block", "bf16"]
    folder, release = convert(
        source, targets, size=["8bpw", "9bpw"], progress=lambda *each: shown.append(each), **arguments
    )
    assert (len(searches), len(passes)) == (1, 1)
    assert [done for done, _ in shown] == sorted(done for done, _ in shown) and shown[-1][0] == shown[0][1]
    names = ["tiny-Q4_0.gguf", "tiny-8bpw.gguf", "tiny-9bpw.gguf", "w4a16-8bpw", "w4a16-9bpw", "fp8-block", "bf16"]
    assert [each.path for each in release.outputs] == [str(folder / name) for name in names]
    assert set(os.listdir(folder)) == {*names, "README.md", "LICENSE"}
    for each in release.outputs[:-1:2]:
        _, single = convert(source, each.format, size=each.size, **arguments)
        assert contents(single.path) == contents(each.path), each.path
        assert single.calibration == each.calibration


def test_only_the_last_output_keeps_the_source_out_of_the_page_cache(source, convert, monkeypatch):
    reads = counted(monkeypatch, direct_reads, "read_uncached")
    convert(source, "ct-fp8", device="cpu")
    alone = sum(len(into) for _, _, into, _ in reads)
    convert(source, ["gguf:q8_0", "bf16", "ct-fp8"], device="cpu")
    assert sum(len(into) for _, _, into, _ in reads) == 2 * alone > 0


def test_smoothing_and_static_scales_are_each_outputs_own(source, text, convert):
    arguments = {"calibrate": text, "device": "cpu", **calibrating.SAMPLE}
    _, release = convert(source, ["nvfp4:w4a4", "int8", "ct-fp8:tensor"], options={"kv_cache": "fp8"}, **arguments)
    for each in release.outputs:
        assert contents(convert(source, each.format, options={"kv_cache": "fp8"}, **arguments)[0]) == contents(
            each.path
        )


@pytest.mark.parametrize("is_calibrated", [False, True])
def test_an_interrupt_loses_no_finished_output(source, text, convert, tmp_path, monkeypatch, is_calibrated):
    targets, arguments = (
        ["gguf:q8_0", "ct-fp8", "gguf:q4_0"],
        {"calibrate": text, **calibrating.SAMPLE} if is_calibrated else {},
    )
    expected, _ = convert(source, targets, **arguments)
    publish, calls = Stage.publish, []

    def interrupt_the_second(stage):
        calls.append(stage)
        if len(calls) == 2:
            raise KeyboardInterrupt
        publish(stage)

    monkeypatch.setattr(Stage, "publish", interrupt_the_second)
    with pytest.raises(KeyboardInterrupt):
        quantkit.convert(source, folder := tmp_path / "release", targets, **arguments)
    first = (folder / "tiny-Q8_0.gguf").stat()
    release = quantkit.convert(source, folder, targets, **arguments)
    assert (folder / "tiny-Q8_0.gguf").stat().st_ino == first.st_ino
    assert release.outputs[0].resumed_bytes == first.st_size and release.outputs[1].resumed_bytes
    assert sorted(os.listdir(folder)) == sorted(os.listdir(expected))
    assert all(contents(folder / name) == contents(expected / name) for name in os.listdir(folder))


def test_a_failed_gate_holds_back_only_its_output(source, text, tmp_path, monkeypatch):
    folder, targets, check = (
        tmp_path / "release",
        ["gguf:q2_k", "gguf:q8_0"],
        {"check": True, "text": text, "context": 128},
    )
    passes = counted(monkeypatch, Runner, "hidden_states")
    with pytest.raises(
        quantkit.QualityError, match=r"KL divergence of tiny-Q2_K\.gguf.*other outputs were written"
    ) as caught:
        quantkit.convert(source, folder, targets, max_kl=1e-4, **check)
    assert len({runner for runner, *_ in passes if runner.name == "the source"}) == 1
    assert [each.check.passed for each in caught.value.report.outputs] == [False, True]
    assert [path.name for path in folder.glob("[!.]*")] == ["tiny-Q8_0.gguf"]
    with pytest.raises(quantkit.OutputError, match="already exists"):  # it does not pass this limit
        quantkit.convert(source, folder, targets, max_kl=1e-12, **check)
    release = quantkit.convert(source, folder, targets, max_kl=1, **check)
    assert release.outputs[1].check.kl == caught.value.report.outputs[1].check.kl
    assert release.card == str(folder / "README.md")


def test_an_output_of_a_changed_source_does_not_count_as_finished(source, text, tmp_path):
    arguments = source, tmp_path / "release", ["gguf:q2_k", "gguf:q8_0"]
    with pytest.raises(quantkit.QualityError):
        quantkit.convert(*arguments, check=True, text=text, context=128, max_kl=1e-4)
    os.utime(source / "model.safetensors", (1, 1))
    with pytest.raises(quantkit.OutputError, match="already exists"):
        quantkit.convert(*arguments, check=True, text=text, context=128)


def test_the_card_of_a_release(source, text, tmp_path, monkeypatch):
    flags = "--to", "gguf:q8_0", "--to", "gguf", "--to", "fp8-block", "--size", "5bpw", "-o", "types=output=q8_0"
    sample = "--calibrate", text, "--calibration-windows", 8, "--calibration-context", 128
    naming = "--name", "Tiny-Chat", "--base-model", "owner/tiny"
    result = run(
        "convert",
        source,
        folder := tmp_path / "release",
        *flags,
        *sample,
        *naming,
        "--check",
        "--text",
        text,
        "--context",
        128,
        "--json",
    )
    outputs = json.loads(result.stdout)["outputs"]
    card = ModelCard.load(folder / "README.md")
    assert card.data.to_dict() == {
        **{"license": "other", "license_name": "tiny-licence", "license_link": "LICENSE", "language": ["en", "no"]},
        **{"pipeline_tag": "text-generation", "tags": ["chat", "gguf", "fp8-block", "quantkit"]},
        **{"base_model": "owner/tiny", "base_model_relation": "quantized", "datasets": ["owner/data"]},
    }
    for each in outputs:
        assert re.search(rf"\| `{Path(each['path']).name}` \|.*\| {each['check']['kl']:.5f} ", card.text)
    assert "llama-server -m ./Tiny-Chat-Q8_0.gguf\n" in card.text
    plot = ElementTree.parse(folder / "kl.svg").getroot()
    small, large = sorted((float(each.get("cx")), float(each.get("cy"))) for each in plot.findall("{*}circle"))[:2]
    assert small[1] < large[1]  # the smaller file lies higher
    assert (folder / "LICENSE").read_text() == "Do good."
    for file in (file for file in folder.rglob("*") if file.is_file()):
        assert b"alice" not in file.read_bytes() and str(tmp_path).encode() not in file.read_bytes(), file

    _, _, _, _, *words = shlex.split(re.search("^quantkit convert owner/tiny release .*", card.text, re.MULTILINE)[0])
    monkeypatch.chdir(text.parent)
    assert run("convert", source, again := tmp_path / "again", *words, "--base-model", "owner/tiny").exit_code == 0
    assert all(contents(again / name) == contents(folder / name) for name in os.listdir(folder))


def test_a_card_is_replaced_only_if_quantkit_wrote_it(source, tmp_path):
    arguments = source, tmp_path / "release", ["gguf:q8_0", "gguf:f16"]
    assert any("--base-model" in each for each in quantkit.convert(*arguments).warnings)
    with pytest.raises(quantkit.OutputError, match="earlier release"):
        quantkit.convert(*arguments[:2], ["gguf:q4_0"])
    card = Path(quantkit.convert(*arguments, overwrite=True).card)
    card.write_text(edited := card.read_text("utf-8").replace("quantized copies", "fine copies"), "utf-8")
    with pytest.raises(quantkit.OutputError, match="Move it away"):
        quantkit.convert(*arguments, overwrite=True)
    assert card.read_text("utf-8") == edited


def test_a_later_release_leaves_nothing_untrue_behind(source, text, tmp_path):
    quantkit.convert(source, folder := tmp_path / "release", ["gguf:q8_0", "gguf:f16"])
    targets, check = ["gguf:q8_0", "gguf:q2_k"], {"check": True, "text": text, "context": 128, "overwrite": True}
    with pytest.raises(quantkit.QualityError):
        quantkit.convert(source, folder, targets, max_kl=1e-4, **check)
    assert not (folder / "README.md").exists()
    assert any(
        "also holds tiny-F16.gguf" in each for each in quantkit.convert(source, folder, targets, **check).warnings
    )
    (source / "LICENSE").write_text("Do better.")
    with pytest.raises(quantkit.OutputError, match="differs from the source's LICENSE"):
        quantkit.convert(source, folder, targets, overwrite=True)


def test_flags_apply_to_the_formats_that_take_them(source, convert):
    options = {"gguf.types": "output=q8_0", "w4a16.types": "down_proj=w8a16", "group": 64}
    _, release = convert(source, ["gguf:q4_0", "w4a16"], options=options, include=["lm_head"])
    first, second = release.outputs
    assert (first.types["output.weight"], second.types["lm_head"]) == ("q8_0", "w4a16")
    assert (second.types["model.layers.0.mlp.down_proj"], second.options["group"]) == ("w8a16", 64)


def test_a_release_of_a_gguf_file_keeps_its_licence(source, convert):
    card = ModelCard.load(convert(convert(source, "gguf:f16")[1].path, ["gguf:q8_0", "gguf:q4_0"])[1].card)
    assert (card.data.license, card.data.license_name, card.data.language) == ("other", "tiny-licence", ["en", "no"])


def test_a_dry_run_of_a_release_writes_nothing(source, convert, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("quantkit.executor.output.destination.free_bytes", lambda folder: 2_000_000)
        folder, planned = convert(source, ["gguf:q8_0", "ct-fp8"], dry_run=True)
    assert [any("Free some space" in text for text in each.warnings) for each in (*planned.outputs, planned)] == [
        False,
        False,
        True,
    ]
    assert not folder.exists() and planned.card is None
    written = convert(source, ["gguf:q8_0", "ct-fp8"])[1]
    assert [each.files for each in planned.outputs] == [each.files for each in written.outputs]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_copied_card_says_that_the_model_is_quantized(source, hub, convert, encoding):
    (source / "README.md").write_bytes(CARD.replace("\n", "\r\n").encode(encoding))
    hub.publish(source)
    folder, _ = convert("owner/model", "ct-fp8")
    card = ModelCard.load(folder / "README.md")
    assert (card.data.base_model, card.data.base_model_relation, card.data.license) == (
        "owner/model",
        "quantized",
        "other",
    )
    assert "language: [en, no]\nversion: 1.10\n" in (folder / "README.md").read_text("utf-8")
    assert "model-index" not in card.content and "alice" not in card.content
    assert re.fullmatch(r"\s*> This model was quantized[^\n]*\n\n# Tiny\n", card.text)
    assert (convert(folder, "fp8-block")[0] / "README.md").read_bytes() == (folder / "README.md").read_bytes()
    assert ModelCard.load(convert(source, "ct-fp8")[0] / "README.md").data.base_model is None
    quantkit.convert(folder, named := folder.with_name("named"), "fp8-block", base_model="me/given")
    assert ModelCard.load(named / "README.md").data.base_model == "me/given"
    quantkit.convert(source, folder, "ct-fp8", base_model="me/other", overwrite=True)
    for to in ("fp8-block", "fp16", "ct-fp8"):  # each replaces the card that the last one wrote
        quantkit.convert("owner/model", folder, to, overwrite=True)
        assert ((folder / "README.md").read_bytes() == (source / "README.md").read_bytes()) == (to == "fp16")


@pytest.mark.parametrize("content", [b"---\nlicense: [\n---\n", b"---\n- a\n---\n", "# Tiny".encode("utf-16")])
def test_a_card_that_cannot_be_read_is_copied_with_a_warning(source, convert, content):
    (source / "README.md").write_bytes(content)
    for to in ("gguf:q8_0", "ct-fp8"):
        folder, report = convert(source, to)
        assert any("README.md cannot be read" in each for each in report.warnings)
    assert (folder / "README.md").read_bytes() == content


def test_gguf_keys_come_from_the_card(source, convert):
    _, report = convert(source, "gguf:q8_0", name="Tiny Chat")
    renamed = convert(report.path, "gguf:q4_0", name="Other")[1]
    for path, name in ((report.path, "Tiny Chat"), (renamed.path, "Other")):
        keys = {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}
        general = gguf.Keys.General
        expected = {
            **{general.NAME: name, general.LICENSE: "other", general.LICENSE_NAME: "tiny-licence"},
            **{general.LICENSE_LINK: "LICENSE", general.TAGS: ["chat", "onnx", "text-generation"]},
            **{general.LANGUAGES: ["en", "no"], general.BASE_MODEL_COUNT: 1},
            general.BASE_MODEL_REPO_URL.format(id=0): "https://huggingface.co/owner/parent",
        }
        assert {key: keys[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("dst", "arguments", "message"),
    [
        ("out.gguf", {}, "need a folder"),
        ("out", {"options": {"colour": 1}}, "no option 'colour'"),
        ("out", {"name": "../up"}, "--name takes"),
        ("out", {"base_model": "/home/alice/model"}, "takes a hub id"),
        ("out", {"save_recipe": "recipe.json"}, "for one output"),
    ],
)
def test_wrong_usage(source, tmp_path, dst, arguments, message):
    with pytest.raises(quantkit.UsageError, match=message):
        quantkit.convert(source, tmp_path / dst, ["gguf:q8_0", "ct-fp8"], **arguments)
