"""Hub ids, against a stand-in for huggingface_hub's download functions."""

import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
import tiny
from huggingface_hub.utils import filter_repo_objects
from test_torch_files import save_shards

import quantkit


def serve(monkeypatch, remote, *other_names):
    """Makes `remote` the repository owner/model. Returns the folder that downloads go to."""
    snapshot, names = remote.with_name("c0ffee"), [*tiny.files_of(remote), *other_names]
    snapshot.mkdir()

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
    return snapshot


def test_only_one_set_of_weights_and_the_side_files_are_fetched(llama, tmp_path, monkeypatch, convert):
    remote = shutil.copytree(llama, tmp_path / "remote")
    (remote / "tokenizer[v2].json").write_text("{}")
    others = ["consolidated.safetensors", "model-q8.gguf", "pytorch_model.bin"]
    snapshot = serve(monkeypatch, remote, *others, "original/consolidated.00.pth")
    folder, report = convert("owner/model", "fp8-block")
    assert tiny.files_of(snapshot) == tiny.files_of(remote)
    assert {each.name for each in report.dropped} == {*others, "original/"}
    assert "owner/model@c0ffee" in (folder / "quantkit.json").read_text()


def test_bin_files_are_fetched_where_there_are_no_safetensors(tmp_path, monkeypatch, convert):
    snapshot = serve(monkeypatch, remote := save_shards(tmp_path / "remote", tiny.llama()), "tf_model.h5")
    tiny.assert_same(tiny.load(convert("owner/model", "bf16")[0]), tiny.llama())
    assert tiny.files_of(snapshot) == tiny.files_of(remote)


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["adapter_config.json", "adapter_model.bin"], "LoRA"),
        (["mmproj.gguf", "q4.gguf"], "hf download owner/model q4.gguf"),
        (["fp8/model.safetensors"], "hf download owner/model --include 'fp8/"),
    ],
)
def test_a_repository_with_no_model_is_not_fetched(tmp_path, monkeypatch, names, words):
    snapshot = serve(monkeypatch, tmp_path / "remote", "config.json", *names)
    with pytest.raises(quantkit.CheckpointError, match=words):
        quantkit.inspect("owner/model")
    assert not tiny.files_of(snapshot)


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
