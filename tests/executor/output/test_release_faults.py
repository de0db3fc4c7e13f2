"""Kills, power cuts and a full disk in a calibrated release. QUANTKIT_TEST_FAULTS=100 kills it at 100 points."""

import os
import random
import shutil
from collections import Counter
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest

import quantkit
from quantkit.calibration import snapshots
from quantkit.commands.convert.release import JOURNAL
from tests.support import calibrating, gguf_models, tiny
from tests.support.faults import POINTS, STAGE, Fault, run_with, visible

COUNT = int(os.environ.get("QUANTKIT_TEST_FAULTS", 4))
# Split files, static scales, and a smoothed output, which has a calibration pass of its own.
TARGETS = ["gguf:q4_0", "ct-fp8:tensor", "int8"]
SETTINGS = {"max_shard_size": "200kB", "options": {"ct-fp8.activations": "static"}, "device": "cpu"}
NO_FAULT = Fault("kill", "none", 0)

pytestmark = [pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning"), pytest.mark.slow]


class Case(NamedTuple):
    convert: object
    new: dict
    old: Path
    """A release of the same outputs, calibrated on less text."""
    outputs: list
    """For each output, the names of its files. The last makes it loadable."""
    calls: dict
    """How often a run reaches each fault point, with and without an old release."""


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    root = tmp_path_factory.mktemp("release")
    source = gguf_models.generate("llama-llama3", root / "tiny", num_hidden_layers=3, intermediate_size=128)
    (source / "LICENSE").write_text("Do good.")
    sample = {"calibrate": calibrating.write_text(root), "calibration_context": 64}

    def convert(folder, windows=4, **more):
        return quantkit.convert(source, folder, TARGETS, calibration_windows=windows, **sample, **SETTINGS, **more)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(snapshots, "_INTERVAL_SECONDS", 0)
        reports = convert(root / "new").outputs
        convert(root / "old", windows=3)
        shutil.copytree(root / "old", root / "True")
        runs = {over: partial(convert, root / str(over), overwrite=over) for over in (False, True)}
        calls = {over: run_with(NO_FAULT, root, run).calls for over, run in runs.items()}
        folders = ["" if each.path.endswith(".gguf") else Path(each.path).name for each in reports]
        outputs = [[str(Path(at, file.name)) for file in each.files] for at, each in zip(folders, reports, strict=True)]
        yield Case(convert, visible(root / "new"), root / "old", outputs, calls)


def finished_files(folder, case, old):
    """Check that whatever looks finished is so. Return the inodes of the new outputs that are in place."""
    found, inodes = visible(folder), {}
    for names in (names for names in case.outputs if names[-1] in found):
        content = [found.get(name) for name in names]
        if content == [case.new[name] for name in names]:
            inodes |= {name: (folder / name).stat().st_ino for name in names}
        else:
            assert content == [old.get(name) for name in names]
    if "README.md" in found:
        assert {name: found[name] for name in found if not name.startswith(".")} in (old, case.new)
    assert found.get("LICENSE") in (None, case.new["LICENSE"])
    return inodes


def run_scenario(case, fault, overwrite, root):
    """Inject the fault, and run the same command again. Return a word for what the fault had left."""
    folder = root / "release"
    root.mkdir()
    if overwrite:
        shutil.copytree(case.old, folder)
    old, convert = visible(folder), partial(case.convert, folder, overwrite=overwrite)
    if not (outcome := run_with(fault, root, convert)).injected:  # the number of calls depends on timing
        shutil.rmtree(root)
        return run_scenario(case, fault._replace(index=fault.index * 9 // 10), overwrite, root)
    assert isinstance(outcome.result, quantkit.OutputError | quantkit.ReleaseReport | None), outcome.result
    finished, left = finished_files(folder, case, old), "a whole release"
    if (folder / JOURNAL).exists() or "README.md" not in visible(folder) or not finished:
        report = convert()
        assert not [warning for warning in report.warnings if "Started over" in warning]
        is_resumed = any(each.resumed_bytes for each in report.outputs)
        left = "finished outputs" if finished else "staged work" if is_resumed else "nothing"
    assert tiny.files_of(folder) == case.new
    assert {name: (folder / name).stat().st_ino for name in finished} == finished
    assert not list(folder.rglob(f"*{STAGE}"))
    shutil.rmtree(root)
    return left


@pytest.mark.parametrize(("kind", "count"), [("kill", COUNT), ("power", COUNT // 4), ("ENOSPC", COUNT // 4)])
def test_the_same_command_finishes_the_release(case, tmp_path, kind, count):
    counts = Counter()
    for seed in range(count):
        rng, point = random.Random(f"{kind}{seed}"), POINTS[-1 - seed % len(POINTS)]
        overwrite = rng.random() < 0.5
        fault = Fault(kind, point, rng.randrange(case.calls[overwrite][point]), seed)
        try:
            counts[run_scenario(case, fault, overwrite, tmp_path / "disk")] += 1
        except BaseException as error:
            error.add_note(f"{fault}, overwrite={overwrite}")
            raise
    print(kind, dict(counts))
    assert counts["finished outputs"] >= count // 10


@pytest.mark.parametrize("kind", ["power", "EIO"])
def test_a_fault_at_the_end_leaves_a_whole_card_and_licence_or_none(case, tmp_path, kind):
    last = Fault(kind, "remove", case.calls[False]["remove"] - 1, seed=1)
    assert run_scenario(case, last, False, tmp_path / "disk") == "finished outputs"
