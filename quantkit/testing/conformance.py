"""The tests that every format must pass: `ReadConformance` if it is only read, `Conformance` if it is also written."""

import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import pytest
import torch
from torch import Tensor

import quantkit
from quantkit.formats import registry
from quantkit.io.source import resolve
from quantkit.testing import model
from quantkit.testing.encodings import check_encoding

_INSPECT = "import sys, quantkit; quantkit.inspect(sys.argv[1]); print(*{'numpy', 'torch'} & sys.modules.keys())"
_WINDOWS: dict[str, Any] = {"context": 64, "windows": 4}
_WEIGHT = f"{model.DOWN}.weight"
_SPIKED, _ZEROED = "model.layers.0.mlp.up_proj.weight", "model.layers.0.self_attn.o_proj.weight"


class Sample(NamedTuple):
    source: Path
    """The unquantized model."""
    folder: Path
    """The same model in the format under test."""
    decoded: Path
    """`folder` converted to fp32."""


class ReadConformance:
    """Tests for a format that is only read. A subclass defines `format`, `max_error` and `export`."""

    format: ClassVar[str]
    """The format's name as `inspect` reports it, including the variant."""
    max_error: ClassVar[float]
    """The largest relative error allowed for any matrix of Gaussian weights."""

    def make_model(self, folder: Path) -> None:
        """Write an unquantized model and its tokenizer into a new folder. The default is a one-layer Llama."""
        model.write_llama(folder)

    def export(self, source: Path, folder: Path) -> Mapping[str, Tensor] | None:
        """Write `source` in the format, ideally with another tool. Optionally return the expected decoded weights."""
        raise NotImplementedError

    @pytest.fixture(scope="class")
    @classmethod
    def sample(cls, tmp_path_factory: pytest.TempPathFactory) -> Sample:
        root = tmp_path_factory.mktemp("conformance")
        sample, suite = Sample(root / "model", root / "exported", root / "decoded"), cls()
        suite.make_model(sample.source)
        torch.save(dict(suite.export(sample.source, sample.folder) or {}), root / "expected.pt")
        quantkit.convert(sample.folder, sample.decoded, "fp32")
        return sample

    def test_the_format_is_installed(self) -> None:
        found = registry.installed_formats().get(self.format.partition(":")[0].lower())
        assert found, registry.plugin_problems() or "its package has no entry point in the group quantkit"
        assert not [problem for problem in registry.plugin_problems() if f" {found.package} {found.version}" in problem]
        assert all(field.description for field in found.item.options.model_fields.values()), "describe each option"

    def test_inspect_reads_only_headers(self, sample: Sample) -> None:
        found, source = quantkit.inspect(sample.folder), quantkit.inspect(sample.source)
        assert (found.format, found.parameters, found.model_type) == (self.format, source.parameters, source.model_type)
        run = subprocess.run([sys.executable, "-c", _INSPECT, sample.folder], capture_output=True, text=True)
        assert (run.returncode, run.stdout.split()) == (0, []), run.stderr or "import torch and numpy in methods"

    def test_validate_finds_no_errors(self, sample: Sample) -> None:
        assert [each for each in quantkit.validate(sample.folder, deep=True).findings if each.severity == "error"] == []

    def test_decoded_weights_match_the_source(self, sample: Sample) -> None:
        before, after = model.load(sample.source), model.load(sample.decoded)
        assert after.keys() == before.keys()
        errors = {name: model.relative_error(after[name], before[name]) for name in before if before[name].any()}
        assert {name: error for name, error in errors.items() if not error <= self.max_error} == {}
        for name, expected in torch.load(sample.folder.with_name("expected.pt")).items():
            assert after[name].to(expected.dtype).equal(expected), name
        assert quantkit.diff(sample.folder, sample.decoded).relative_error == 0

    def test_decoding_does_not_depend_on_band_size(self, sample: Sample, tmp_path: Path) -> None:
        quantkit.convert(sample.folder, tmp_path / "out", "fp32", max_memory="1MB")
        assert model.contents(tmp_path / "out") == model.contents(sample.decoded)

    def test_perplexity_matches_the_decoded_weights(self, sample: Sample) -> None:
        report = quantkit.perplexity(
            sample.folder, baseline=sample.decoded, weights_only=True, device="cpu", **_WINDOWS
        )
        assert report.perplexity == pytest.approx(report.baseline_perplexity, rel=1e-4)
        assert 1 < quantkit.perplexity(sample.folder, **_WINDOWS).perplexity < 2 * report.perplexity

    def test_corruption_is_refused_or_harmless(self, sample: Sample, tmp_path: Path) -> None:
        expected = model.load(sample.decoded)
        for number, fault in enumerate(_corruptions(sample.folder, tmp_path / "in")):
            try:
                quantkit.convert(tmp_path / "in", tmp_path / str(number), "fp32")
            except quantkit.CheckpointError:
                continue
            found = model.load(tmp_path / str(number))
            assert all(name in found and found[name].equal(expected[name]) for name in expected), fault


def _corruptions(original: Path, folder: Path) -> Iterator[str]:
    """Copy `original` to `folder` and corrupt the copy in one way after another. Yield a description of each fault."""
    shutil.copytree(original, folder)
    largest = max(folder.iterdir(), key=lambda file: file.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:-100])
    yield f"{largest.name} is truncated"
    tensors = model.load(original)
    for name in [name for name in tensors if ".layers.0." in name and "down_proj" in name and "bias" not in name]:
        tensor = tensors[name]
        faults: dict[str, Tensor | None] = {"is missing": None}
        if tensor.ndim > 1:
            faults |= {"lacks a row": tensor[1:], "lacks a column": tensor[..., 1:]}
        if tensor.is_floating_point():
            faults["is NaN"] = torch.full(tensor.shape, torch.nan).to(tensor.dtype)
        for fault, changed in faults.items():
            model.save(folder, {key: each for key, each in (tensors | {name: changed}).items() if each is not None})
            yield f"{name} {fault}"


class Conformance(ReadConformance):
    """Tests for a format that is read and written. A subclass defines `format`, `max_error` and perhaps `options`."""

    options: ClassVar[Mapping[str, object]] = {}

    def export(self, source: Path, folder: Path) -> None:
        self._convert(source, folder)

    def _convert(self, source: Path, folder: Path, **arguments: Any) -> quantkit.ConvertReport:
        arguments.setdefault("calibrate", "none")  # smoothing would change the weights on purpose
        return quantkit.convert(source, folder, self.format, size=None, options=self.options, **arguments)

    def test_encodings_follow_the_protocol(self, sample: Sample) -> None:
        weights = registry.open_checkpoint(resolve(sample.folder)).weights.values()
        for encoding, shape in {each.encoding: each.matrix_shape for each in weights if len(each.shape) == 2}.items():
            check_encoding(encoding, shape)

    def test_planned_size_and_reported_errors_are_accurate(self, sample: Sample, tmp_path: Path) -> None:
        planned = self._convert(sample.source, tmp_path / "out", dry_run=True)
        report = self._convert(sample.source, tmp_path / "out")
        assert planned.bytes_out == report.bytes_out == sum(map(len, model.contents(tmp_path / "out").values()))
        before, after = model.load(sample.source), model.load(sample.decoded)
        for name in before:
            measured = model.relative_error(after[name], before[name])
            assert report.tensor_errors.get(name, 0) == pytest.approx(measured, rel=1e-3, abs=1e-9), name

    def test_the_bytes_are_the_same_in_any_budget_and_after_a_resume(self, sample: Sample, tmp_path: Path) -> None:
        def interrupt(done: int, total: int) -> None:
            if done > total // 2:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            self._convert(sample.source, tmp_path / "out", max_memory="1MB", progress=interrupt)
        assert self._convert(sample.source, tmp_path / "out", max_memory="3MB").resumed_bytes
        assert model.contents(tmp_path / "out") == model.contents(sample.folder)

    def test_converting_to_the_same_format_is_lossless(self, sample: Sample, tmp_path: Path) -> None:
        self._convert(sample.folder, tmp_path / "out", max_shard_size="400kB")
        assert quantkit.diff(sample.folder, tmp_path / "out").relative_error == 0

    @pytest.mark.parametrize("other", ["fp8-block", "gguf:q8_0"])
    def test_from_and_to_another_format(self, sample: Sample, tmp_path: Path, other: str) -> None:
        quantkit.convert(sample.folder, tmp_path / "to", other)
        assert quantkit.diff(sample.folder, tmp_path / "to").relative_error < 0.03
        quantkit.convert(sample.source, tmp_path / "model", other)
        self._convert(tmp_path / "model", tmp_path / "from")
        assert quantkit.diff(tmp_path / "model", tmp_path / "from").relative_error <= max(self.max_error, 0.01)

    def test_zeros_and_outliers(self, sample: Sample, tmp_path: Path) -> None:
        tensors = model.load(sample.source)
        weight, spiked = tensors[_WEIGHT], tensors[_SPIKED]
        weight[:32], weight[32:64], weight[64:96] = 0, weight[32:64] * 1e-20, weight[64:96].abs()
        spiked[200, 7], spiked[201, 200] = 100, -100
        tensors[_ZEROED].zero_()
        after = self._round_trip(_copy_with_tensors(sample, tmp_path, tensors))
        for name, special in ((_WEIGHT, slice(64, 96)), (_SPIKED, ([200, 201], [7, 200]))):
            assert model.relative_error(after[name][special], tensors[name][special]) <= 3 * self.max_error
        assert max(after[_WEIGHT][:32].abs().max(), after[_ZEROED].abs().max()) < 1e-6

    def test_a_model_with_biases_a_tied_head_and_an_odd_size_in_fp16(self, tmp_path: Path) -> None:
        model.write_llama(tmp_path / "in", unusual=True)
        before, after = model.load(tmp_path / "in"), self._round_trip(tmp_path / "in")
        assert after.keys() == before.keys()
        for name, values in before.items():
            bound = max(self.max_error, 0.004)  # allows for rounding fp16 to bf16
            assert model.relative_error(after[name], values) <= (bound if values.ndim == 2 else 0.004), name

    def _round_trip(self, source: Path) -> dict[str, torch.Tensor]:
        self._convert(source, source.with_name("out"))
        quantkit.convert(source.with_name("out"), source.with_name("decoded"), "fp32")
        return model.load(source.with_name("decoded"))

    @pytest.mark.parametrize("value", [torch.nan, -torch.inf])
    def test_a_weight_that_is_not_finite_is_refused(self, sample: Sample, tmp_path: Path, value: float) -> None:
        tensors = model.load(sample.source)
        tensors[_WEIGHT][100, 100] = value
        with pytest.raises(quantkit.CheckpointError, match="down_proj"):
            self._convert(_copy_with_tensors(sample, tmp_path, tensors), tmp_path / "out")
        assert not (tmp_path / "out").exists()

    def test_calibration_lowers_the_error_on_its_text(self, sample: Sample, tmp_path: Path) -> None:
        text = model.write_text(tmp_path)
        calibration = {"calibrate": text, "calibration_windows": 8, "calibration_context": 128}
        if not self._convert(sample.source, tmp_path / "out", dry_run=True).quantized_share:
            with pytest.raises(quantkit.UsageError, match="would change nothing"):
                self._convert(sample.source, tmp_path / "out", **calibration)
            return
        self._convert(sample.source, tmp_path / "out", **calibration)
        assert quantkit.validate(tmp_path / "out", deep=True).ok
        scoring: dict[str, Any] = {"text": text, "context": 128, "windows": 8, "weights_only": True, "device": "cpu"}
        plain = quantkit.perplexity(sample.folder, baseline=sample.source, **scoring).kl
        calibrated = quantkit.perplexity(tmp_path / "out", baseline=sample.source, **scoring).kl
        assert plain and calibrated and calibrated < plain


def _copy_with_tensors(sample: Sample, parent: Path, tensors: dict[str, torch.Tensor]) -> Path:
    folder = shutil.copytree(sample.source, parent / "in")
    model.save(folder, tensors)
    return folder
