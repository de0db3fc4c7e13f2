"""A format registered through the entry-point group converts from and to the built-in ones."""

import pytest

import quantkit
from quantkit.api import Part
from quantkit.core import plugins
from tests.support import calibrating, language, sign_plugin, tiny

WEIGHT = f"{tiny.DOWN}.weight"


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    metadata = tmp_path / "site" / "quantkit_signs-1.0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: quantkit-signs\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[quantkit]\nsigns = tests.support.sign_plugin\n")
    monkeypatch.syspath_prepend(metadata.parent)
    plugins.clear_cache()
    yield
    plugins.clear_cache()


def test_it_is_listed_with_its_package():
    assert {each.name: each.package for each in quantkit.formats()}["signs"] == "quantkit-signs"


@pytest.mark.slow
def test_from_and_to_built_in_formats(llama8, convert):
    folder, report = convert(llama8, "signs", max_memory="4MB")
    assert quantkit.inspect(folder).format == "signs"
    before, stored = tiny.dequantized(llama8), tiny.load(folder)
    assert stored[f"{tiny.DOWN}.signs"].equal(before[WEIGHT] < 0)

    after = tiny.load(convert(folder, "fp32")[0])
    assert after[WEIGHT].abs().equal(stored[f"{tiny.DOWN}.sizes"].expand(256, 512))
    assert report.tensor_errors[WEIGHT] == pytest.approx(tiny.error_between(after, before, [WEIGHT]), rel=1e-4)
    assert tiny.error_between(tiny.dequantized(convert(folder, "ct-fp8:tensor")[0]), after, [WEIGHT]) < 0.04
    tiny.assert_same(tiny.load(convert(folder, "signs")[0]), stored)


@pytest.mark.slow
def test_it_runs_and_diffs_with_no_code_of_its_own(trained, convert):
    folder, converted = convert(trained, "signs")
    folded = language.with_tokenizer(convert(folder, "fp32")[0])
    report = quantkit.perplexity(language.with_tokenizer(folder), baseline=folded, context=64, windows=2, device="cpu")
    assert report.products == {"decoded": 14}
    assert report.perplexity == pytest.approx(report.baseline_perplexity, rel=1e-5)
    assert quantkit.diff(trained, folder).changed_relative_error == pytest.approx(converted.relative_error, rel=1e-4)


@pytest.mark.slow
def test_it_gains_from_calibration_with_no_code_of_its_own(trained, tmp_path, convert):
    text = calibrating.write_text(tmp_path)
    plain, better = (convert(trained, "signs", **each)[0] for each in ({}, {"calibrate": text, **calibrating.SAMPLE}))
    assert calibrating.kl(better, trained, text) < 0.8 * calibrating.kl(plain, trained, text)


def test_its_own_checks_run_in_validate_and_convert(llama, tmp_path, convert):
    folder, _ = convert(llama, "signs")
    assert [each.code for each in quantkit.validate(folder, engine="vllm", deep=True).findings] == [
        "no-tokenizer",
        "unchecked",
    ]
    source = tiny.save(tmp_path / "in", tiny.load(folder), tiny.config_of(folder), hidden_act="relu")
    assert [each.code for each in quantkit.validate(source).findings] == ["signs-relu"]
    with pytest.raises(quantkit.CheckpointError, match="do not suit relu"):
        convert(source, "bf16")


@pytest.mark.slow
def test_it_adds_a_gguf_architecture(tmp_path, convert):
    file, _ = convert(tiny.save(tmp_path / "in", tiny.llama(), model_type="helium", head_dim=64), "gguf:bf16")
    assert b"helium.block_count" in (file / "in-BF16.gguf").read_bytes()
    tiny.assert_same(tiny.load(convert(file, "bf16")[0]), tiny.llama())


class _OneSize(sign_plugin.Signs):
    """Faulty: the size is the whole matrix's, but comes from the band in hand."""

    def parts(self, shape):
        return super().parts(shape) | {"sizes": Part("F32", (1, 1), None)}

    def encode(self, rows, out, statistics):
        out.parts["signs"].copy_(rows < 0)
        out.parts["sizes"].fill_(rows.abs().mean())


def test_bands_that_disagree_on_a_shared_part_are_refused(llama, convert, monkeypatch):
    monkeypatch.setattr(sign_plugin, "Signs", _OneSize)
    with pytest.raises(quantkit.PluginError, match="different values for sizes"):
        convert(llama, "signs", max_memory="300kB")
