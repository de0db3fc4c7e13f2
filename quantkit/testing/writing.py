"""What a format that is written must do as well."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import pytest
import torch

import quantkit
from quantkit.formats import registry
from quantkit.io.source import resolve
from quantkit.testing import model
from quantkit.testing.conformance import ReadConformance, Sample
from quantkit.testing.encodings import check_encoding

_WEIGHT = f"{model.DOWN}.weight"
_SPIKED, _ZEROED = "model.layers.0.mlp.up_proj.weight", "model.layers.0.self_attn.o_proj.weight"


class Conformance(ReadConformance):
    """Subclasses give `format` and `max_error`, and may give `options`."""

    options: ClassVar[Mapping[str, object]] = {}

    def export(self, source: Path, folder: Path) -> None:
        self._convert(source, folder)

    def _convert(self, source: Path, folder: Path, **arguments: Any) -> quantkit.ConvertReport:
        return quantkit.convert(source, folder, self.format, options=self.options, **arguments)

    def test_its_encodings_keep_the_protocol(self, sample: Sample) -> None:
        weights = registry.open_checkpoint(resolve(sample.folder)).weights.values()
        for encoding, shape in {each.encoding: each.matrix_shape for each in weights if len(each.shape) == 2}.items():
            check_encoding(encoding, shape)

    def test_the_plan_and_the_report_are_true(self, sample: Sample, tmp_path: Path) -> None:
        planned = self._convert(sample.source, tmp_path / "out", dry_run=True)
        report = self._convert(sample.source, tmp_path / "out")
        assert planned.bytes_out == report.bytes_out == sum(map(len, model.contents(tmp_path / "out").values()))
        before, after = model.load(sample.source), model.load(sample.folded)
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

    def test_its_own_format_keeps_the_values(self, sample: Sample, tmp_path: Path) -> None:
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
        after = self._round_trip(_changed(sample, tmp_path, tensors))
        for name, special in ((_WEIGHT, slice(64, 96)), (_SPIKED, ([200, 201], [7, 200]))):
            assert model.relative_error(after[name][special], tensors[name][special]) <= 3 * self.max_error
        assert max(after[_WEIGHT][:32].abs().max(), after[_ZEROED].abs().max()) < 1e-6

    def test_a_model_with_biases_a_tied_head_and_an_odd_size_in_fp16(self, tmp_path: Path) -> None:
        model.write_llama(tmp_path / "in", unusual=True)
        before, after = model.load(tmp_path / "in"), self._round_trip(tmp_path / "in")
        assert after.keys() == before.keys()
        for name, values in before.items():
            bound = max(self.max_error, 0.004)  # bf16 rounds fp16
            assert model.relative_error(after[name], values) <= (bound if values.ndim == 2 else 0.004), name

    def _round_trip(self, source: Path) -> dict[str, torch.Tensor]:
        self._convert(source, source.with_name("out"))
        quantkit.convert(source.with_name("out"), source.with_name("folded"), "fp32")
        return model.load(source.with_name("folded"))

    @pytest.mark.parametrize("value", [torch.nan, -torch.inf])
    def test_a_weight_that_is_not_finite_is_refused(self, sample: Sample, tmp_path: Path, value: float) -> None:
        tensors = model.load(sample.source)
        tensors[_WEIGHT][100, 100] = value
        with pytest.raises(quantkit.CheckpointError, match="down_proj"):
            self._convert(_changed(sample, tmp_path, tensors), tmp_path / "out")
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
        plain, better = (
            quantkit.perplexity(each, baseline=sample.source, **scoring).kl
            for each in (sample.folder, tmp_path / "out")
        )
        assert plain and better and better < plain


def _changed(sample: Sample, parent: Path, tensors: dict[str, torch.Tensor]) -> Path:
    folder = shutil.copytree(sample.source, parent / "in")
    model.save(folder, tensors)
    return folder
