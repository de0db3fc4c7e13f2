"""Hub ids, against a stand-in for huggingface_hub's download functions."""

import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
import tiny
from huggingface_hub.utils import filter_repo_objects

import quantkit


def test_only_one_set_of_weights_and_the_side_files_are_fetched(llama, tmp_path, monkeypatch, convert):
    remote, snapshot = shutil.copytree(llama, tmp_path / "remote"), tmp_path / "c0ffee"
    snapshot.mkdir()
    (remote / "tokenizer[v2].json").write_text("{}")
    names = [*tiny.files_of(remote), "consolidated.safetensors", "model-q8.gguf", "original/consolidated.00.pth"]

    def fetch(repo_id, name, revision):
        assert (repo_id, revision) == ("owner/model", "c0ffee")
        return shutil.copy(remote / name, snapshot / name)

    def fetch_all(repo_id, revision, allow_patterns):
        for name in filter_repo_objects(names, allow_patterns=allow_patterns):
            fetch(repo_id, name, revision)
        return str(snapshot)

    info = SimpleNamespace(sha="c0ffee", siblings=[SimpleNamespace(rfilename=name) for name in names])
    monkeypatch.setattr(huggingface_hub.HfApi, "model_info", lambda api, repo_id: info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fetch)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", fetch_all)
    folder, report = convert("owner/model", "fp8-block")
    assert tiny.files_of(snapshot) == tiny.files_of(remote)
    assert {each.name for each in report.dropped} == {"consolidated.safetensors", "model-q8.gguf", "original/"}
    assert "owner/model@c0ffee" in (folder / "quantkit.json").read_text()


def test_a_hub_that_does_not_answer(monkeypatch):
    def fail(api, repo_id):
        raise ConnectionError("no route")

    monkeypatch.setattr(huggingface_hub.HfApi, "model_info", fail)
    with pytest.raises(quantkit.CheckpointError, match=r"owner/model is not a path here.*no route"):
        quantkit.inspect("owner/model")


@pytest.mark.parametrize("typo", ["models/typo", "./typo", "a/b/c", "typo.safetensors"])
def test_a_mistyped_path_is_not_sent_to_the_hub(tmp_path, monkeypatch, typo):
    (tmp_path / "models").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(quantkit.CheckpointError, match="does not exist"):
        quantkit.inspect(typo)


def test_offline_mode_reads_the_cache(llama, tmp_path, monkeypatch):
    repository = tmp_path / "models--owner--model"
    shutil.copytree(llama, repository / "snapshots" / "c0ffee")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("c0ffee")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert quantkit.inspect("owner/model") == quantkit.inspect(llama)
