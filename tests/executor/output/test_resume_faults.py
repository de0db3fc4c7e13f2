"""Kills, power cuts and write errors at seeded points. QUANTKIT_TEST_FAULTS=100 runs 100 of each."""

import errno
import os
import random
import shutil
from collections import Counter
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import pytest

import quantkit
from tests.support import gguf_models, tiny
from tests.support.faults import POINTS, STAGE, Fault, run_with, visible
from tests.support.validating import OWN_CODE

COUNT = int(os.environ.get("QUANTKIT_TEST_FAULTS", 7))
CASES = [
    ("llama", "bf16", {"max_shard_size": "1MB"}),
    ("llama", "fp8-block", {}),
    ("llama", "ct-fp8:tensor", {"max_shard_size": "600kB"}),
    ("tokenized", "gguf:q8_0", {}),
    ("tokenized", "gguf:q4_0", {"max_shard_size": "80kB"}),
    ("stacked", "fp8-block", {"max_shard_size": "600kB"}),
    ("experts", "bf16", {}),  # into transposed stacks, which are written in runs
]
NO_FAULT = Fault("kill", "none", 0)

pytestmark = [pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning"), pytest.mark.slow]


class Case(NamedTuple):
    source: Path
    convert: object
    report: object
    new: dict
    old: Path
    entries: set
    """The files that make the old or the new output loadable."""
    calls: dict
    """How often a run reaches each fault point, with and without an old output."""


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    root, layer = tmp_path_factory.mktemp("sources"), "model.layers.0.mlp.experts"
    stacks = {f"{layer}.gate_up_proj": tiny.randn(3, 256, 768), f"{layer}.down_proj": tiny.randn(3, 384, 256)}
    shapes = {"gate_proj": (128, 64), "up_proj": (128, 64), "down_proj": (64, 128)}
    experts = {
        f"{layer}.{expert}.{leaf}.weight": tiny.randn(*shape, seed=3 * expert + seed)
        for seed, (leaf, shape) in enumerate(shapes.items())
        for expert in range(2)
    }
    llama = tiny.save(root / "llama", tiny.llama())
    (llama / "licenses").mkdir()
    (llama / "licenses" / "card.md").write_text("a side file in a subfolder")
    return {
        "llama": llama,
        "tokenized": gguf_models.generate("llama-llama3", root / "tokenized"),
        "stacked": tiny.save(root / "stacked", tiny.llama() | stacks, model_type="qwen3_vl_moe", **OWN_CODE),
        "experts": tiny.save(
            root / "experts", tiny.block_fp8(experts), model_type="llama4_text", quantization_config=tiny.BLOCK_FP8
        ),
    }


@pytest.fixture(scope="module")
def cases(sources, tmp_path_factory):
    @cache
    def prepare(index):
        (name, to, flags), root = CASES[index], tmp_path_factory.mktemp("case")

        def convert(folder, to=to, **more):
            dst = folder / "model.gguf" if to.startswith("gguf") else folder
            return quantkit.convert(sources[name], dst, to, device="cpu", **({"max_memory": "1MB"} | flags | more))

        report = convert(root / "new")
        old = convert(root / "old", "gguf:f16" if to.startswith("gguf") else "fp32", max_shard_size="300kB")
        shutil.copytree(root / "old", root / "True")
        calls = {
            over: run_with(NO_FAULT, root, partial(convert, root / str(over), overwrite=over)).calls
            for over in (False, True)
        }
        entries = {report.files[-1].name, old.files[-1].name}
        return Case(sources[name], convert, report, visible(root / "new"), root / "old", entries, calls)

    return prepare


def assert_safe(folder, case, old):
    """Nothing loadable is partial or mixed, and the old output is all there until the new one is."""
    found = visible(folder)
    if case.entries & found.keys():
        assert found in (old, case.new)
    assert any(found.items() <= whole.items() for whole in (old, case.new))
    staged = [path for path in folder.rglob("*") if path.is_file() and STAGE in str(path)]
    assert {path.suffix for path in staged} <= {".partial", ".old", ""}
    if found != case.new:
        aside = {str(path).partition(f"{STAGE}/old/")[2].removesuffix(".old"): path.read_bytes() for path in staged}
        assert old.items() <= (found | aside).items()


def inject(fault, root, folder, convert):
    """Run with the fault. If the run ends before reaching it, restore the folder and retry with an earlier fault."""
    before = root.with_name("before")
    while True:
        shutil.rmtree(before, ignore_errors=True)
        fresh = not list(folder.glob(f"*{STAGE}"))
        if fresh:
            shutil.copytree(root, before)
        if (outcome := run_with(fault, root, convert)).injected or not fresh:
            return outcome
        assert fault.index, "the run never reaches this point"
        fault = fault._replace(index=min(fault.index - 1, outcome.calls[fault.point] * 3 // 4))
        shutil.rmtree(root)
        before.rename(root)


def run_scenario(case, kind, seed, root):
    """Inject up to three faults in a row, then run without any. Return counts of what happened."""
    rng, counts, folder = random.Random(f"{kind}{seed}"), Counter(), root / "models" / "out"
    root.mkdir(parents=True)
    if overwrite := rng.random() < 0.5:
        shutil.copytree(case.old, folder)
    old, source = visible(folder), tiny.files_of(case.source)
    convert = partial(case.convert, folder, overwrite=overwrite)

    for repeat in range(rng.choice((1, 1, 2, 3))):
        point = rng.choice(POINTS) if repeat else POINTS[seed % len(POINTS)]
        index = rng.randrange(case.calls[overwrite][point]) // (repeat + 1)
        error = rng.choice(("ENOSPC", "EIO"))
        fault = Fault(error if kind == "error" else kind, point, index, seed, lasting=rng.random() < 0.3)
        outcome = inject(fault, root, folder, partial(convert, max_memory=rng.choice(("1MB", "400kB"))))
        counts["faults"] += outcome.injected
        assert outcome.injected or repeat
        assert_safe(folder, case, old)
        if isinstance(outcome.result, Exception):
            assert isinstance(outcome.result, quantkit.OutputError), outcome.result
            assert os.strerror(getattr(errno, error)) in str(outcome.result)
        elif not outcome.killed:
            assert visible(folder) == case.new
        if visible(folder) == case.new:
            break

    if visible(folder) == case.new or (overwrite and rng.random() < 0.5):
        expected = case.new if visible(folder) == case.new else old
        with pytest.raises(quantkit.OutputError, match="Pass --overwrite"):
            convert(overwrite=False)
        assert visible(folder) == expected
    if visible(folder) == case.new:
        counts["already whole"] += 1
    else:
        report = convert(max_memory=rng.choice(("300kB", "1MB", "2GB")))
        assert not [warning for warning in report.warnings if "Started over" in warning]
        # Bands of another height round their float32 sums differently, resumed or not.
        assert report.relative_error == pytest.approx(case.report.relative_error, rel=1e-4)
        assert report.tensor_errors == pytest.approx(case.report.tensor_errors, rel=1e-4)
        assert report.resumed_bytes < report.bytes_out
        counts["resumed" if report.resumed_bytes else "nothing saved"] += 1
    assert tiny.files_of(folder) == case.new
    assert not list(folder.glob(f"*{STAGE}"))
    assert tiny.files_of(case.source) == source
    return counts


@pytest.mark.parametrize("kind", ["kill", "power", "error"])
def test_no_fault_leaves_a_loadable_part_or_changes_the_bytes(cases, tmp_path, kind):
    counts = Counter()
    for seed in range(COUNT):
        try:
            counts += run_scenario(cases(seed % len(CASES)), kind, seed, tmp_path / str(seed) / "disk")
        except BaseException as error:
            error.add_note(f"seed {seed}: {CASES[seed % len(CASES)]}")
            raise
        shutil.rmtree(tmp_path / str(seed))
    print(kind, dict(counts))
    assert counts["resumed"] >= COUNT // 4


@pytest.mark.parametrize("kind", ["kill", "power"])
@pytest.mark.parametrize("index", [0, 4])
def test_every_rename_of_a_replacement_can_be_cut_short(cases, tmp_path, kind, index):
    case, folder = cases(index), tmp_path / "out"
    shutil.copytree(case.old, folder)
    old, count = visible(folder), case.calls[True]["rename"]
    # The last rename is of the old files' folder, once the new output is in place.
    for number in range(count - 1) if COUNT >= 100 else (1, count - 2):
        convert = partial(case.convert, folder, overwrite=True)
        assert run_with(Fault(kind, "rename", number, number), tmp_path, convert).killed
        assert_safe(folder, case, old)
        run_with(Fault(kind, "rename", number // 2, number), tmp_path, partial(case.convert, folder))  # in the rollback
        assert_safe(folder, case, old)
        with pytest.raises(quantkit.OutputError, match="Pass --overwrite"):
            case.convert(folder)
        assert visible(folder) == old
    assert convert().resumed_bytes
    assert tiny.files_of(folder) == case.new
