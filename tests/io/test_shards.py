"""An index of an earlier save is passed over, and an unfinished download or an ambiguous folder is refused."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

import quantkit
from tests.support import tiny
from tests.support.hub_server import REPO
from tests.support.validating import only

KINDS = {"model.safetensors": save_file, "pytorch_model.bin": torch.save}
INDEX = "model.safetensors.index.json"


def write_set(folder, tensors, count, kind="model.safetensors", first=1, index=False, files=True):
    """Write `count` shards, or with 0 the single file, and with `index` their index."""
    stem, suffix = kind.split(".")
    names = [f"{stem}-{n + first:05}-of-{count:05}.{suffix}" for n in range(count)] or [kind]
    weight_map = {name: names[n % len(names)] for n, name in enumerate(tensors)}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(tiny.CONFIG))
    for file in names if files else ():
        KINDS[kind]({name: tensors[name] for name in tensors if weight_map[name] == file}, folder / file)
    if index:
        (folder / f"{kind}.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def older():
    return {name: 2 * tensor for name, tensor in tiny.llama().items()}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("count", "first"), [(3, 1), (3, 0), (1, 1), (0, 1)])
def test_a_complete_set_beside_an_index_whose_files_are_gone(tmp_path, convert, kind, count, first):
    source = write_set(tmp_path / "in", older(), 5, kind, index=True, files=False)
    folder, report = convert(write_set(source, tiny.llama(), count, kind, first), "bf16")
    tiny.assert_same(tiny.load(folder), tiny.llama())
    [warning] = report.warnings
    assert f"{kind}.index.json" in warning and "earlier save" in warning
    assert (only(source).subject, only(source).severity) == (f"{kind}.index.json", "error" if count > 1 else "warning")


@pytest.mark.parametrize("earlier", [lambda names: names[1:], lambda names: names[:-1], lambda names: ["gone", *names]])
def test_an_earlier_index_of_files_with_the_same_names(tmp_path, convert, earlier):
    source = write_set(tmp_path / "in", dict.fromkeys(earlier(list(tiny.llama()))), 2, index=True, files=False)
    folder, report = convert(write_set(source, tiny.llama(), 2), "bf16")
    tiny.assert_same(tiny.load(folder), tiny.llama())
    [warning] = report.warnings
    assert INDEX in warning and "earlier save" in warning


def test_shards_of_two_saves_under_the_same_names_are_refused(tmp_path, convert):
    source = write_set(tmp_path / "in", tiny.llama(), 3, index=True)
    shifted = write_set(tmp_path / "other", {"extra": torch.ones(1)} | older(), 3)
    shutil.copy(shifted / "model-00001-of-00003.safetensors", source)
    with pytest.raises(quantkit.CheckpointError, match="is in both"):
        convert(source, "bf16")


def test_an_unfinished_download_is_refused_whatever_lies_beside_it(tmp_path, convert):
    source = write_set(tmp_path / "in", tiny.llama(), 3, index=True)
    (source / "model-00002-of-00003.safetensors").unlink()
    write_set(source, older(), 2)
    with pytest.raises(quantkit.CheckpointError, match=r"00002-of-00003.* is missing.* than model-00001-of-00002"):
        convert(source, "bf16")
    for file in ("00001-of-00003", "00003-of-00003", "00002-of-00002"):
        (source / f"model-{file}.safetensors").unlink()
    with pytest.raises(quantkit.CheckpointError, match=r"00001-of-00003.* is missing"):
        convert(source, "bf16")
    (source / "model-00001-of-00002.safetensors").rename(source / "model_mtp.safetensors")
    with pytest.raises(quantkit.CheckpointError, match=r"00001-of-00003.* is missing"):
        convert(source, "bf16")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("count", [0, 2])
def test_two_complete_sets_need_an_index_that_names_one(tmp_path, convert, kind, count):
    source = write_set(tmp_path / "in", older(), 5, kind, index=True, files=False)
    write_set(write_set(source, older(), count, kind), tiny.llama(), 3, kind)
    with pytest.raises(quantkit.CheckpointError, match=r"00001-of-00003\.\w+ each start a complete set"):
        convert(source, "bf16")
    folder, _ = convert(write_set(source, tiny.llama(), 3, kind, index=True), "bf16")
    tiny.assert_same(tiny.load(folder), tiny.llama())


def test_overwrite_replaces_the_shards_and_the_earlier_index(llama, tmp_path):
    folder = write_set(write_set(tmp_path / "out", older(), 5, index=True, files=False), older(), 2)
    quantkit.convert(llama, folder, "bf16", overwrite=True)
    assert tiny.files_of(folder).keys() == {"config.json", "model.safetensors", "quantkit.json"}


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
def test_on_the_hub(hub, tmp_path, convert, stream):
    source = write_set(write_set(tmp_path / "in", older(), 5, index=True, files=False), tiny.llama(), 2)
    hub.publish(source)
    folder, report = convert(REPO, "bf16", stream=stream)
    tiny.assert_same(tiny.load(folder), tiny.llama())
    assert [each.name for each in report.dropped] == [INDEX]
