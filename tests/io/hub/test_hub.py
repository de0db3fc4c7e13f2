"""Hub ids, downloading, and inspecting a model on the hub, against a loopback server."""

import json
import os
import shutil
import subprocess
import sys
import threading

import huggingface_hub
import pytest
import torch

import quantkit
from quantkit.io.hub.address import parse_address, select
from quantkit.io.source import open_source
from tests.cli.test_cli import run
from tests.io.test_torch_files import save_shards
from tests.support import gguf_models, tiny
from tests.support.hub_server import BREAKS, REPO, SIGNATURE

FIRST = "model-00001-of-00002.safetensors"


def cached(tmp_path):
    return {
        name.partition("/")[2]: data
        for name, data in tiny.files_of(tmp_path / "cache/models--owner--model/snapshots").items()
    }


def weight_bytes(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.suffix in (".safetensors", ".gguf", ".bin"))


@pytest.fixture
def remote(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "remote")


@pytest.fixture(scope="module")
def ggufs(tmp_path_factory):
    """One model in two types, one of them in parts and in a folder, beside a projector."""
    root = tmp_path_factory.mktemp("ggufs")
    source = gguf_models.generate("llama", root / "source", hidden_size=512, intermediate_size=2048)
    quantkit.convert(source, root / "repo" / "tiny-Q8_0.gguf", "gguf:q8_0")
    quantkit.convert(source, root / "repo" / "F16" / "tiny-F16.gguf", "gguf:f16", max_shard_size="6MB")
    (root / "repo" / "mmproj-F16.gguf").write_bytes(b"GGUF")
    return root / "repo"


def test_only_one_set_of_weights_and_the_side_files_are_downloaded(hub, remote, tmp_path, convert):
    (remote / "tokenizer[v2].tiktoken").write_text("{}")
    expected = tiny.files_of(remote)
    others = ["consolidated.safetensors", "model-q8.gguf", "pytorch_model.bin"]
    for name in (*others, "original/consolidated.00.pth", ".hidden/notes.txt", "._config.json", "__pycache__/a.pyc"):
        (remote / name).parent.mkdir(exist_ok=True)
        (remote / name).write_text("not to be fetched")
    commit = hub.publish(remote)
    folder, report = convert(REPO, "fp8-block")
    assert cached(tmp_path) == expected
    assert {each.name for each in report.dropped} == {*others, "original/"}
    assert f"{REPO}@{commit}" in (folder / "quantkit.json").read_text()


def test_bin_files_are_downloaded_where_there_are_no_safetensors(hub, tmp_path, convert):
    hub.publish(save_shards(tmp_path / "remote", tiny.llama()))
    tiny.assert_same(tiny.load(convert(REPO, "bf16")[0]), tiny.llama())


def test_a_download_that_cannot_fit_points_to_streaming(hub, remote, convert, monkeypatch):
    hub.publish(remote)
    usage = shutil.disk_usage(remote)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=10**6))
    with pytest.raises(quantkit.CheckpointError, match=r"has 1.00 MB free.*--stream"):
        convert(REPO, "int8:w8a16")
    assert FIRST not in hub.sent


@pytest.mark.slow
def test_offline_mode_follows_a_branch_to_a_commit_that_was_cached_before(hub, llama, llama8, convert, monkeypatch):
    hub.publish(llama)
    convert(REPO, "int8:w8a16")
    convert(f"{REPO}@{hub.publish(llama8)}", "int8:w8a16")
    convert(REPO, "int8:w8a16")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    _, report = convert(REPO, "bf16")
    assert report.source_format == "fp8-block"
    assert "side files are those that the cache has: none" in report.warnings[0]


@pytest.mark.slow
def test_ctrl_c_does_not_wait_for_a_stalled_hub(hub, llama, tmp_path):
    hub.publish(llama)
    asked, over = threading.Event(), threading.Event()
    hub.on_request = lambda name: name == FIRST and (asked.set(), over.wait(120))
    settings = {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": str(tmp_path),
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DOWNLOAD_TIMEOUT": "120",
    }
    with subprocess.Popen([sys.executable, "-m", "quantkit", "inspect", REPO], env=os.environ | settings) as process:
        try:
            assert asked.wait(60)
            process.terminate()  # handled as Ctrl-C is, which a test runner may have set to be ignored
            assert process.wait(60) == 130
        finally:
            over.set()


@pytest.mark.slow
def test_offline_mode_reads_what_was_downloaded(hub, remote, llama, convert, monkeypatch):
    hub.publish(remote)
    convert(REPO, "int8:w8a16")
    hub.requests.clear()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert quantkit.inspect(REPO) == quantkit.inspect(llama)
    with pytest.raises(quantkit.CheckpointError, match="The cache lacks its revision v2"):
        quantkit.inspect(f"{REPO}@v2")
    assert not hub.requests


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["adapter_model.bin"], "LoRA"),
        (["mmproj.gguf"], "multimodal projector"),
        (["fp8/model.safetensors"], "hf download owner/model --include 'fp8/"),
    ],
)
def test_a_repository_with_no_model_is_not_fetched(hub, tmp_path, names, words):
    for name in ("config.json", *names):
        (tmp_path / "remote" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "remote" / name).write_text("{}")
    hub.publish(tmp_path / "remote")
    with pytest.raises(quantkit.CheckpointError, match=words):
        quantkit.inspect(REPO)
    assert hub.sent.keys() == {"the listing"}


@pytest.mark.parametrize(
    ("link", "advice"),
    [
        (f"https://huggingface.co/{REPO}/tree/main", REPO),
        (f"hf.co/{REPO}", REPO),
        (f"hf://{REPO}", REPO),
        ("s3://bucket/folder", "OWNER/MODEL"),
    ],
)
def test_a_link_is_not_taken_for_a_hub_id(hub, link, advice):
    with pytest.raises(quantkit.UsageError, match=rf"is a link.* such as {advice}.$"):
        quantkit.inspect(link)
    assert not hub.sent


@pytest.mark.parametrize("typo", ["models/typo", "models/a/typo.gguf", "./typo", "a/b/c", "typo.safetensors"])
def test_a_mistyped_path_is_not_sent_to_the_hub(hub, tmp_path, monkeypatch, typo):
    (tmp_path / "models").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(quantkit.CheckpointError, match="does not exist"):
        quantkit.inspect(typo)


@pytest.mark.slow
@pytest.mark.parametrize("lists_sizes", [True, False])
def test_inspect_takes_under_a_hundredth_of_the_weights_from_a_flaky_server(hub, remote, tmp_path, lists_sizes):
    (remote / "LICENSE.pdf").write_bytes(bytes(100_000))
    hub.publish(remote)
    hub.lists_sizes = lists_sizes
    hub.be_flaky()
    assert quantkit.inspect(REPO, tensors=True) == quantkit.inspect(remote, tensors=True)
    assert hub.sent.total() < 0.01 * weight_bytes(remote)
    assert hub.faults.keys() >= {*BREAKS}
    assert not (tmp_path / "cache").exists()
    assert not os.listdir(tmp_path / "tmp")


@pytest.mark.slow
def test_validate_and_a_dry_run_report_the_same_as_for_a_local_copy(hub, tmp_path):
    tensors = tiny.block_fp8(tiny.llama()) | {"model.layers.0.self_attn.k_scale": torch.tensor(0.0)}
    tensors["model.layers.0.self_attn.v_scale"] = torch.tensor(1.0)
    folder = tiny.save(tmp_path / "in", tensors, tie_word_embeddings=True, quantization_config=tiny.BLOCK_FP8)
    (folder / "figure.png").write_bytes(bytes(100_000))
    (folder / "tokenizer.model").write_text("version https://git-lfs.github.com/spec/v1\n")
    hub.publish(folder)
    there, here = (quantkit.validate(each) for each in (REPO, folder))
    assert [each.code for each in there.findings] == [each.code for each in here.findings]
    assert {"tied-head-differs", "lfs-pointer"} <= {each.code for each in there.findings}
    assert str(tmp_path) not in there.model_dump_json()
    assert hub.sent.total() < 0.02 * weight_bytes(folder)

    (folder / "tokenizer.model").unlink()
    there, here = (quantkit.convert(each, tmp_path / "out", "int8:w8a16", dry_run=True) for each in (REPO, folder))
    assert (there.bytes_in, there.changes, there.dropped) == (here.bytes_in, here.changes, here.dropped)
    assert there.files[1:] == here.files[1:]  # after the provenance
    assert any("not all the KV-cache scales are usable" in each.reason for each in there.dropped)
    assert "figure.png" not in hub.sent
    assert not (tmp_path / "cache").exists()


@pytest.mark.slow
def test_deep_validation_reads_the_real_values(hub, tmp_path):
    tensors = tiny.llama()
    tensors[f"{tiny.DOWN}.weight"][5, 5] = float("nan")
    hub.publish(tiny.save(tmp_path / "in", tensors))
    assert quantkit.validate(REPO).ok
    assert "not-finite" in {each.code for each in quantkit.validate(REPO, deep=True).findings}


def test_headers_are_fetched_in_parallel(hub, remote):
    hub.publish(remote)
    both = threading.Barrier(2, timeout=20)
    hub.on_request = lambda name: name.endswith(".safetensors") and not hub.requests[name] and both.wait()
    quantkit.inspect(REPO)
    assert not both.broken


@pytest.mark.slow
def test_inspecting_imports_neither_torch_nor_numpy(hub, remote, tmp_path):
    hub.publish(remote)
    script = f"""
import quantkit, sys
quantkit.inspect({REPO!r}), quantkit.validate({REPO!r}), quantkit.convert({REPO!r}, "out", "int8:w8a16", dry_run=True)
print({{"torch", "numpy"}} & sys.modules.keys())
"""
    settings = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
    assert subprocess.check_output([sys.executable, "-c", script], env=os.environ | settings) == b"set()\n"


@pytest.mark.parametrize("zipped", [True, False])
def test_bin_files_are_inspected_in_place(hub, tmp_path, zipped):
    (folder := tmp_path / "in").mkdir()
    torch.save(tiny.llama(), folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    (folder / "config.json").write_text(json.dumps(tiny.CONFIG))
    hub.publish(folder)
    assert quantkit.inspect(REPO, tensors=True) == quantkit.inspect(folder, tensors=True)
    assert hub.sent.total() < 0.02 * weight_bytes(folder)


def test_damage_is_named_as_it_is_on_the_hub(hub, remote):
    os.truncate(remote / FIRST, (remote / FIRST).stat().st_size - 1000)
    commit = hub.publish(remote)
    expected = f"{REPO}@{commit[:12]}/{FIRST} is truncated: 1,000 bytes are missing"
    with pytest.raises(quantkit.CheckpointError, match=f"^{expected}"):
        quantkit.inspect(REPO)
    assert quantkit.validate(REPO).findings[0].message.startswith(expected)
    (remote / FIRST).unlink()
    assert [each.code for each in quantkit.validate(REPO).findings] == ["missing-file"]


def test_a_placeholder_holds_no_zeros_to_mistake_for_weights(hub, remote):
    hub.publish(remote)
    with open_source(REPO) as source:
        assert (source.folder / FIRST).read_bytes() == b""


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("no-range", "the whole file when a range was asked for"),
        ("shifted", r"sent bytes 1-\d+/\d+ when bytes 0-"),
        ("resized", "sent bytes 0-"),
        ("long", "more bytes than were asked for"),
        ("gzip", "a response encoded as gzip"),
        ("hang-up", "did not serve"),
        ("short", "its responses are empty"),
        ("forbidden", "403"),
    ],
)
def test_a_bad_response_is_an_error_and_not_a_finding(hub, remote, fault, words):
    hub.publish(remote)
    hub.fault = lambda name: fault if name == FIRST else None
    with pytest.raises(quantkit.CheckpointError, match=words) as caught:
        quantkit.validate(REPO)
    assert FIRST in str(caught.value)
    assert SIGNATURE not in str(caught.value)


@pytest.mark.slow
def test_revisions(hub, llama, llama8):
    old = hub.publish(llama)
    hub.publish(llama8, "refs/pr/1")
    assert quantkit.inspect(REPO).format == quantkit.inspect(f"{REPO}@{old}").format == "bf16"
    assert quantkit.inspect(f"{REPO}@refs/pr/1").format == "fp8-block"
    assert json.loads(run("validate", REPO, "--revision", "refs/pr/1", "--json").stdout)["format"] == "fp8-block"
    assert quantkit.diff(REPO, f"{REPO}@refs/pr/1").relative_error > 0
    with pytest.raises(quantkit.CheckpointError, match="has no branch, tag or commit v9"):
        quantkit.inspect(REPO, revision="v9")
    for source in (f"{REPO}@main", llama):
        with pytest.raises(quantkit.UsageError, match="--revision"):
            quantkit.inspect(source, revision="v9")


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        ("perplexity", "--context", 64, "--windows", 1, "--baseline", f"{REPO}@v2"),
        ("generate", "--prompt", "Once", "--raw", "--max-tokens", 1),
        ("imatrix", "--text", __file__, "--context", 64, "--windows", 2),
    ],
    ids=lambda command: command[0],
)
def test_the_commands_that_run_a_model_take_a_revision_and_a_token(hub, trained, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    hub.publish(trained, "v2")
    hub.token = "hf_private"
    assert "--token" in run(*command, REPO, "--revision", "v2").stderr
    assert "no branch, tag or commit main" in run(*command, REPO, "--token", hub.token).stderr
    assert run(*command, REPO, "--revision", "v2", "--token", hub.token).exit_code == 0


@pytest.mark.slow
@pytest.mark.parametrize("stream", [True, False])
def test_a_token_opens_a_private_model_and_is_written_nowhere(hub, llama, tmp_path, monkeypatch, stream):
    hub.publish(llama)
    hub.token = "hf_private"
    for wrong in ((), ("--token", "hf_wrong"), ("--token", "hf_wrong\nx")):
        refused = run("inspect", REPO, *wrong)
        assert refused.exit_code and "token" in refused.stderr and "hf_wrong" not in refused.output
    flags = ("--to", "int8:w8a16", "--json", "--html", tmp_path / "page.html", *["--stream"] * stream)
    result = run("convert", REPO, tmp_path / "out", "--token", hub.token, *flags)
    assert result.exit_code == 0
    assert not any(b"hf_private" in data for data in (result.output.encode(), *tiny.files_of(tmp_path).values()))
    assert run("diff", REPO, REPO, "--token", hub.token).exit_code == 0
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert quantkit.validate(REPO).ok


@pytest.mark.slow
@pytest.mark.parametrize(
    ("named", "file"),
    [
        (":tiny-Q8_0.gguf", "tiny-Q8_0.gguf"),
        ("/tiny-Q8_0.gguf@main", "tiny-Q8_0.gguf"),
        (":q8_0", "tiny-Q8_0.gguf"),
        (":F16", "F16/tiny-F16-00001-of-00003.gguf"),
        ("/F16/tiny-F16-00002-of-00003.gguf", "F16/tiny-F16-00001-of-00003.gguf"),
    ],
)
def test_one_gguf_file_can_be_named(hub, ggufs, named, file):
    hub.publish(ggufs)
    report = quantkit.inspect(REPO + named, tensors=True)
    assert [each.name for each in report.dropped] == ["mmproj-F16.gguf"] and "projector" in report.warnings[0]
    assert report.model_copy(update={"dropped": [], "warnings": []}) == quantkit.inspect(ggufs / file, tensors=True)
    assert hub.sent.total() < 0.01 * sum((ggufs / name).stat().st_size for name in hub.sent if name.endswith(".gguf"))


def test_a_type_never_selects_a_draft_model_or_a_projector():
    def chosen(text, names):
        return select(parse_address(text, None), names, None).entry

    drafts = ["mtp-tiny-Q8_0.gguf", "MTP/tiny-mtp-Q8_0.gguf", "eagle3-tiny-Q8_0.gguf", "dflash-tiny-F16.gguf"]
    names = [*drafts, "mmproj-tiny-Q8_0.gguf", "mtp-variants/tiny-MTP-Q8_0.gguf"]
    assert chosen(f"{REPO}:Q8_0", names) == chosen(REPO, names) == names[-1]
    assert chosen(f"{REPO}:{drafts[0]}", names) == drafts[0]
    with pytest.raises(quantkit.CheckpointError, match="has no GGUF model F16"):
        chosen(f"{REPO}:F16", names)
    with pytest.raises(quantkit.CheckpointError, match=r"only GGUF files that are named like draft models.* Name one"):
        chosen(REPO, drafts)


@pytest.mark.slow
def test_gguf_files_to_choose_from_are_listed_and_a_lone_one_is_taken(hub, ggufs, tmp_path, convert):
    hub.publish(ggufs)
    for named in ("", ":q4_0"):
        with pytest.raises(quantkit.CheckpointError, match=r"Name one, as in owner/model:F16/.*, tiny-Q8_0.gguf\.$"):
            quantkit.inspect(REPO + named)
    expected = tiny.load(convert(ggufs / "tiny-Q8_0.gguf", "bf16")[0])
    tiny.assert_same(tiny.load(convert(f"{REPO}:q8_0", "bf16")[0]), expected)
    assert cached(tmp_path).keys() == {"tiny-Q8_0.gguf"}

    lone = shutil.copytree(ggufs, tmp_path / "lone", ignore=shutil.ignore_patterns("F16", "mmproj*"))
    hub.publish(lone)
    hub.be_flaky()
    assert quantkit.validate(REPO) == quantkit.validate(lone / "tiny-Q8_0.gguf")
    os.truncate(lone / "tiny-Q8_0.gguf", 5000)
    hub.fault = lambda name: None
    assert [each.code for each in quantkit.validate(REPO).findings] == ["truncated-file"]


@pytest.mark.slow
def test_another_tools_gguf_has_its_rope_factors_read_from_the_hub(hub, tmp_path, convert):
    [ours] = convert(gguf_models.generate("llama-llama3", tmp_path / "in"), "gguf:f16")[0].iterdir()
    (remote := tmp_path / "remote").mkdir()
    gguf_models.rewritten(ours, remote / "theirs.gguf")
    hub.publish(remote)
    streamed, local = convert(REPO, "bf16", stream=True)[0], convert(remote, "bf16")[0]
    assert tiny.config_of(streamed) == tiny.config_of(local)
    assert tiny.config_of(streamed)["rope_parameters"]["rope_type"] == "llama3"


@pytest.mark.slow
@pytest.mark.real
def test_the_real_hub(smollm2):
    remote, local = (quantkit.inspect(src, tensors=True) for src in ("HuggingFaceTB/SmolLM2-135M-Instruct", smollm2))
    unfetched = {"dropped", "warnings"}  # the repository has ONNX exports too
    assert remote.model_dump(exclude=unfetched) == local.model_dump(exclude=unfetched)
