"""What may be written where: the source, an old output, a full disk, another run."""

import errno
import os
import shutil

import pytest
import tiny

import quantkit
from quantkit.engine import disk, files


@pytest.mark.parametrize("spelling", ["in", "in/../in", "link", ".", "new/../in", "link/new/..", "link/.."])
def test_the_destination_may_not_be_or_hold_the_source(llama, tmp_path, spelling):
    source = shutil.copytree(llama, tmp_path / "in")
    (tmp_path / "link").symlink_to(source)
    with pytest.raises(quantkit.OutputError, match="holds the source"):
        quantkit.convert(source, tmp_path / spelling, "int8", overwrite=True)
    assert tiny.files_of(source) == tiny.files_of(llama)


def test_the_destination_may_not_hold_what_the_source_links_to(llama, tmp_path):
    real, links = shutil.copytree(llama, tmp_path / "real"), tmp_path / "links"
    shutil.copytree(real, links, copy_function=os.symlink)
    with pytest.raises(quantkit.OutputError, match="holds the source"):
        quantkit.convert(links, real, "int8", overwrite=True)


def test_overwrite_replaces_a_checkpoint_and_nothing_else(llama, llama8, tmp_path, convert):
    folder = shutil.copytree(llama8, tmp_path / "old")
    others = dict.fromkeys(
        ("adapter_model.safetensors", "ds_config.json", "notes.txt", "optimizer.pt", "q4.gguf"), b"old"
    )
    for name in ("chat_template.jinja", "hf_quant_config.json", *others):
        (folder / name).write_text("old")
    with pytest.raises(quantkit.OutputError, match="--overwrite"):
        quantkit.convert(llama, folder, "int8")
    report = quantkit.convert(llama, folder, "int8", overwrite=True)
    assert tiny.files_of(folder) == tiny.files_of(convert(llama, "int8")[0]) | others
    removed, left = report.warnings
    assert "chat_template.jinja, hf_quant_config.json, model-00001" in removed
    assert "adapter_model.safetensors and 4 more" in left

    for name in ("config.json", "quantkit.json"):
        (folder / name).unlink()
    with pytest.raises(quantkit.OutputError, match="named like a file"):
        quantkit.convert(llama, folder / "new.safetensors", "int8")
    with pytest.raises(quantkit.OutputError, match="holds no checkpoint"):
        quantkit.convert(llama, folder, "int8", overwrite=True)
    with pytest.raises(quantkit.OutputError, match="not a folder"):
        quantkit.convert(llama, folder / "notes.txt", "int8", overwrite=True)


@pytest.mark.parametrize(
    ("owner", "step", "code", "words"),
    [
        (files, "write", errno.ENOSPC, r"needs .* free"),
        (disk, "sync", errno.EIO, "Input/output error"),
        (os, "rename", errno.EIO, "Input/output error"),
    ],
)
def test_an_old_output_survives_a_failed_replacement(llama, llama8, tmp_path, monkeypatch, owner, step, code, words):
    folder = shutil.copytree(llama8, tmp_path / "old")
    real, calls = getattr(owner, step), iter(range(10**6))

    def fail_once(*arguments):
        if next(calls) == (5 if step == "rename" else 1):
            raise OSError(code, os.strerror(code))
        return real(*arguments)

    monkeypatch.setattr(owner, step, fail_once)
    with pytest.raises(quantkit.OutputError, match=words):
        quantkit.convert(llama, folder, "ct-fp8:tensor", overwrite=True)
    shutil.rmtree(folder / ".quantkit-partial", ignore_errors=True)
    assert tiny.files_of(folder) == tiny.files_of(llama8)
    assert sorted(os.listdir(folder)) == sorted(os.listdir(llama8))


def test_too_little_disk_is_found_before_the_work(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(0, 0, 5000))
    with pytest.raises(quantkit.OutputError, match=r"needs 1\.\d\d MB .* 5.00 kB free"):
        quantkit.convert(llama, tmp_path / "out", "int8")
    assert not (tmp_path / "out").exists()


def test_two_runs_cannot_share_a_destination(llama, tmp_path):
    def second_run(done, total):
        if done == total:
            with pytest.raises(quantkit.OutputError, match="Another conversion"):
                quantkit.convert(llama, tmp_path, "bf16")

    quantkit.convert(llama, tmp_path, "int8", progress=second_run)
    assert quantkit.inspect(tmp_path).format == "int8"


def test_files_follow_the_umask(llama, convert):
    before = os.umask(0o027)
    try:
        folder, _ = convert(llama, "int8")
    finally:
        os.umask(before)
    assert {file.stat().st_mode & 0o777 for file in folder.iterdir()} == {0o640}
