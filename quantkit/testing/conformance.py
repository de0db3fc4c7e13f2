"""What every format must do, written or only read."""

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
from quantkit.formats import installed
from quantkit.testing import model

_INSPECT = "import sys, quantkit; quantkit.inspect(sys.argv[1]); print(*{'numpy', 'torch'} & sys.modules.keys())"
_WINDOWS: dict[str, Any] = {"context": 64, "windows": 4}


class Sample(NamedTuple):
    source: Path
    """The unquantized model."""
    folder: Path
    """The same in the format."""
    folded: Path
    """That, converted to fp32."""


class ReadConformance:
    """For a format that is only read. Subclasses give `format`, `max_error` and `export`."""

    format: ClassVar[str]
    """As `inspect` reports it, with its variant."""
    max_error: ClassVar[float]
    """The most relative error that any matrix of Gaussian weights may have."""

    def make_model(self, folder: Path) -> None:
        """Write an unquantized model and its tokenizer into a new folder. By default a Llama of one layer."""
        model.write_llama(folder)

    def export(self, source: Path, folder: Path) -> Mapping[str, Tensor] | None:
        """Write that model in the format, best with an outside tool. Return the values that weights must decode to."""
        raise NotImplementedError

    @pytest.fixture(scope="class")
    @classmethod
    def sample(cls, tmp_path_factory: pytest.TempPathFactory) -> Sample:
        root = tmp_path_factory.mktemp("conformance")
        sample, suite = Sample(root / "model", root / "exported", root / "folded"), cls()
        suite.make_model(sample.source)
        torch.save(dict(suite.export(sample.source, sample.folder) or {}), root / "expected.pt")
        quantkit.convert(sample.folder, sample.folded, "fp32")
        return sample

    def test_it_is_installed(self) -> None:
        found = installed.formats().get(self.format.partition(":")[0].lower())
        assert found, installed.problems() or "its package has no entry point in the group quantkit"
        assert not [problem for problem in installed.problems() if f" {found.package} {found.version}" in problem]
        assert all(field.description for field in found.item.options.model_fields.values()), "describe each option"

    def test_inspect_knows_it_from_headers(self, sample: Sample) -> None:
        ours, theirs = quantkit.inspect(sample.folder), quantkit.inspect(sample.source)
        assert (ours.format, ours.parameters, ours.model_type) == (self.format, theirs.parameters, theirs.model_type)
        run = subprocess.run([sys.executable, "-c", _INSPECT, sample.folder], capture_output=True, text=True)
        assert (run.returncode, run.stdout.split()) == (0, []), run.stderr or "import these inside the methods"

    def test_it_validates(self, sample: Sample) -> None:
        assert [each for each in quantkit.validate(sample.folder, deep=True).findings if each.severity == "error"] == []

    def test_it_decodes_to_the_model(self, sample: Sample) -> None:
        before, after = model.load(sample.source), model.load(sample.folded)
        assert after.keys() == before.keys()
        errors = {name: model.relative_error(after[name], before[name]) for name in before if before[name].any()}
        assert {name: error for name, error in errors.items() if not error <= self.max_error} == {}
        for name, expected in torch.load(sample.folder.with_name("expected.pt")).items():
            assert after[name].to(expected.dtype).equal(expected), name
        assert quantkit.diff(sample.folder, sample.folded).relative_error == 0

    def test_it_is_read_alike_in_any_bands(self, sample: Sample, tmp_path: Path) -> None:
        quantkit.convert(sample.folder, tmp_path / "out", "fp32", max_memory="1MB")
        assert model.contents(tmp_path / "out") == model.contents(sample.folded)

    def test_it_scores_as_its_values_do(self, sample: Sample) -> None:
        report = quantkit.perplexity(sample.folder, baseline=sample.folded, weights_only=True, device="cpu", **_WINDOWS)
        assert report.perplexity == pytest.approx(report.baseline_perplexity, rel=1e-4)
        assert 1 < quantkit.perplexity(sample.folder, **_WINDOWS).perplexity < 2 * report.perplexity

    def test_damage_is_refused_or_changes_nothing(self, sample: Sample, tmp_path: Path) -> None:
        expected = model.load(sample.folded)
        for number, fault in enumerate(_damage(sample.folder, tmp_path / "in")):
            try:
                quantkit.convert(tmp_path / "in", tmp_path / str(number), "fp32")
            except quantkit.CheckpointError:
                continue
            found = model.load(tmp_path / str(number))
            assert all(name in found and found[name].equal(expected[name]) for name in expected), fault


def _damage(original: Path, folder: Path) -> Iterator[str]:
    """Leaves a copy with one fault after another in `folder`."""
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
