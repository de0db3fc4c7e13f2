"""Destination checks: protecting the source and an old output, a full disk, and concurrent runs."""

import errno
import fcntl
import json
import os
import shutil
from functools import partial

import pytest

import quantkit
from quantkit.executor import tensor_io
from quantkit.executor.output import disk, journal, publishing
from quantkit.io.containers.gguf import Value, lay_out_file
from tests.executor.output.test_resume import stop
from tests.support import gguf_models, tiny
from tests.support.faults import STAGE, Fault, run_with, visible


@pytest.mark.parametrize("spelling", ["in", "in/../in", "link", ".", "new/../in", "link/new/..", "link/.."])
def test_the_destination_may_not_be_or_hold_the_source(llama, tmp_path, spelling):
    source = shutil.copytree(llama, tmp_path / "in")
    (tmp_path / "link").symlink_to(source)
    with pytest.raises(quantkit.OutputError, match="holds the source"):
        quantkit.convert(source, tmp_path / spelling, "int8:w8a16", overwrite=True)
    assert tiny.files_of(source) == tiny.files_of(llama)


def test_the_destination_may_not_hold_what_the_source_links_to(llama, tmp_path):
    real, links = shutil.copytree(llama, tmp_path / "real"), tmp_path / "links"
    shutil.copytree(real, links, copy_function=os.symlink)
    with pytest.raises(quantkit.OutputError, match="holds the source"):
        quantkit.convert(links, real, "int8:w8a16", overwrite=True)


def test_overwrite_replaces_a_checkpoint_and_nothing_else(llama, llama8, tmp_path, convert):
    folder = shutil.copytree(llama8, tmp_path / "old")
    others = dict.fromkeys(
        ("adapter_model.safetensors", "ds_config.json", "notes.txt", "optimizer.pt", "q4.gguf"), b"old"
    )
    for name in ("chat_template.jinja", "hf_quant_config.json", *others):
        (folder / name).write_text("old")
    with pytest.raises(quantkit.OutputError, match="--overwrite"):
        quantkit.convert(llama, folder, "int8:w8a16")
    report = quantkit.convert(llama, folder, "int8:w8a16", overwrite=True)
    assert tiny.files_of(folder) == tiny.files_of(convert(llama, "int8:w8a16")[0]) | others
    removed, left = report.warnings
    assert "chat_template.jinja, hf_quant_config.json, model-00001" in removed
    assert "adapter_model.safetensors and 4 more" in left

    for name in ("config.json", "quantkit.json"):
        (folder / name).unlink()
    with pytest.raises(quantkit.OutputError, match="named like a file"):
        quantkit.convert(llama, folder / "new.safetensors", "int8:w8a16")
    with pytest.raises(quantkit.OutputError, match="holds no checkpoint"):
        quantkit.convert(llama, folder, "int8:w8a16", overwrite=True)
    with pytest.raises(quantkit.OutputError, match="not a folder"):
        quantkit.convert(llama, folder / "notes.txt", "int8:w8a16", overwrite=True)


@pytest.mark.parametrize(
    ("owner", "step", "code", "words"),
    [
        (tensor_io, "write", errno.ENOSPC, r"needs .* free"),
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
    shutil.rmtree(folder / STAGE, ignore_errors=True)
    assert tiny.files_of(folder) == tiny.files_of(llama8)
    assert sorted(os.listdir(folder)) == sorted(os.listdir(llama8))


def test_too_little_disk_is_found_before_the_work(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(0, 0, 5000))
    with pytest.raises(quantkit.OutputError, match=r"needs 1\.\d\d MB .* 5.00 kB free"):
        quantkit.convert(llama, tmp_path / "out", "int8:w8a16")
    assert not (tmp_path / "out").exists()


def test_two_runs_cannot_share_a_destination(llama, tmp_path):
    def second_run(done, total):
        if done == total:
            with pytest.raises(quantkit.OutputError, match="Another conversion"):
                quantkit.convert(llama, tmp_path, "bf16")

    quantkit.convert(llama, tmp_path, "int8:w8a16", progress=second_run)
    assert quantkit.inspect(tmp_path).format == "int8:w8a16"


def test_files_follow_the_umask(llama, convert):
    before = os.umask(0o027)
    try:
        folder, _ = convert(llama, "int8:w8a16")
    finally:
        os.umask(before)
    assert {file.stat().st_mode & 0o777 for file in folder.iterdir()} == {0o640}


def test_the_destination_may_not_hold_a_link_on_the_way_to_the_source(llama, tmp_path):
    middle = shutil.copytree(llama, tmp_path / "middle", copy_function=os.symlink)
    source = shutil.copytree(middle, tmp_path / "in", copy_function=os.symlink)
    with pytest.raises(quantkit.OutputError, match=f"{middle} is or holds the source {source}"):
        quantkit.convert(source, middle, "int8:w8a16", overwrite=True)


def test_a_subfolder_of_the_destination_may_not_lead_into_the_source(llama, llama8, tmp_path):
    source, folder = shutil.copytree(llama, tmp_path / "in"), shutil.copytree(llama8, tmp_path / "old")
    (source / "licenses").mkdir()
    (source / "licenses" / "MIT.txt").write_text("mine")
    (folder / "licenses").symlink_to(source / "licenses")
    with pytest.raises(quantkit.OutputError, match=f"{folder}/licenses is or holds the source {source}"):
        quantkit.convert(source, folder, "int8:w8a16", overwrite=True)


def test_no_part_of_a_gguf_source_is_replaced_under_any_name(tmp_path):
    model = gguf_models.generate("llama-llama3", tmp_path / "in")
    first, second = quantkit.convert(model, tmp_path / "a.gguf", "gguf", max_shard_size="300kB").files[::-1]
    os.link(tmp_path / second.name, tmp_path / "hard.gguf")
    (tmp_path / "soft-00007-of-00009.gguf").symlink_to(second.name)
    for dst in ("a.gguf", "new/../a.gguf", "hard.gguf", "soft.gguf"):
        with pytest.raises(quantkit.OutputError, match=rf"\.gguf is the source {tmp_path}/a-0000"):
            quantkit.convert(tmp_path / first.name, tmp_path / dst, "gguf:f16", overwrite=True)
    with pytest.raises(quantkit.OutputError, match=f"{model} is the source {model}"):
        quantkit.convert(model, model, "gguf", overwrite=True)
    with pytest.raises(quantkit.OutputError, match="is the source"):
        quantkit.convert(tmp_path / first.name, tmp_path / first.name, "bf16", overwrite=True)
    with pytest.raises(quantkit.OutputError, match=f"{first.name} already exists. Pass --overwrite"):
        quantkit.convert(model, tmp_path / "a.gguf", "gguf")
    assert not (tmp_path / "new").exists()


def test_a_stage_that_is_a_link_is_not_followed(llama, llama8, tmp_path):
    other = shutil.copytree(llama8, tmp_path / "other")
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / STAGE).symlink_to(other)
    with pytest.raises(quantkit.OutputError, match="is a link"):
        quantkit.convert(llama, tmp_path / "out", "int8:w8a16")
    assert tiny.files_of(other) == tiny.files_of(llama8)


def test_what_appears_in_the_destination_during_the_run_is_not_replaced(llama, tmp_path):
    with pytest.raises(quantkit.OutputError, match=r"not empty \(config.json\).*same command continues"):
        quantkit.convert(
            llama, tmp_path, "int8:w8a16", progress=lambda *_: (tmp_path / "config.json").write_text("mine")
        )
    assert visible(tmp_path) == {"config.json": b"mine"}


def test_the_space_check_counts_what_the_stage_holds(llama, tmp_path, monkeypatch):
    if not hasattr(os, "posix_fallocate"):
        pytest.skip("the stage holds its whole size only where it can be preallocated")
    stop(llama, tmp_path, "int8:w8a16")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(0, 0, 5000))
    with pytest.raises(quantkit.OutputError, match=r"needs 5\.\d\d MB .* already holds 1,5.* free \(5,000 bytes"):
        quantkit.convert(llama, tmp_path, "fp32")
    assert quantkit.convert(llama, tmp_path, "int8:w8a16", dry_run=True).warnings == []
    assert quantkit.convert(llama, tmp_path, "int8:w8a16").resumed_bytes


def test_the_space_check_counts_the_attempts_of_a_cluster_that_was_killed(llama, tmp_path, monkeypatch):
    (attempts := tmp_path / STAGE / "attempts-0").mkdir(parents=True)
    (attempts / "0-0.partial").write_bytes(os.urandom(2_000_000))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(0, 0, 5000))
    quantkit.convert(llama, tmp_path, "int8:w8a16")
    assert not (tmp_path / STAGE).exists()


def test_a_lock_on_a_file_that_was_just_removed_does_not_count(tmp_path, monkeypatch):
    flock, third = fcntl.flock, []

    def as_one_run_ends_and_a_third_begins(descriptor, flags):
        monkeypatch.setattr(fcntl, "flock", flock)
        (tmp_path / "stage" / disk.LOCK).unlink()
        third.append((tmp_path / "stage" / disk.LOCK).open("w"))
        flock(third[0], flags)
        flock(descriptor, flags)

    monkeypatch.setattr(fcntl, "flock", as_one_run_ends_and_a_third_begins)
    with pytest.raises(quantkit.OutputError, match="Another conversion"), disk.exclusive(tmp_path / "stage"):
        pass
    third[0].close()


def half_published(source, old, folder):
    """Return a destination whose publish was killed after the old config and weights were moved aside."""
    shutil.copytree(old, folder)
    replace = partial(quantkit.convert, source, folder, "int8:w8a16", overwrite=True, device="cpu")
    assert run_with(Fault("kill", "rename", len(os.listdir(old)) + 1), folder, replace).killed
    return folder


def test_after_a_kill_among_the_renames_a_dry_run_changes_nothing_and_a_refused_run_restores(llama, llama8, tmp_path):
    before = tiny.files_of(folder := half_published(llama, llama8, tmp_path / "old"))
    assert "puts back" in quantkit.convert(llama, folder, "bf16", dry_run=True).warnings[0]
    assert tiny.files_of(folder) == before
    with pytest.raises(quantkit.CheckpointError, match="does not exist"):
        quantkit.convert(tmp_path / "nowhere", folder, "bf16", overwrite=True)
    assert visible(folder) == tiny.files_of(llama8)


@pytest.mark.parametrize(("name", "words"), [("config.json", "has appeared since"), (f"{STAGE}/moves", "is damaged")])
def test_an_old_output_that_cannot_be_put_back_is_left_alone(llama, llama8, tmp_path, name, words):
    folder = half_published(llama, llama8, tmp_path / "old")
    (folder / name).write_text("something else\n")
    (folder / STAGE / disk.LOCK).unlink()
    before = tiny.files_of(folder)
    with pytest.raises(quantkit.OutputError, match=f"{words}.*are in {folder / STAGE}/old"):
        quantkit.convert(llama, folder, "bf16", overwrite=True)
    assert tiny.files_of(folder) == before


def test_the_moves_of_a_later_quantkit_are_left_alone(llama, llama8, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(journal, "VERSION", 2)
        folder = half_published(llama, llama8, tmp_path / "old")
    (folder / STAGE / disk.LOCK).unlink()
    before = tiny.files_of(folder)
    with pytest.raises(quantkit.OutputError, match="moves has version 2, and this quantkit reads version 1"):
        quantkit.convert(llama, folder, "bf16", overwrite=True)
    assert tiny.files_of(folder) == before


def test_a_disk_that_fails_as_the_old_output_is_put_back_loses_nothing(llama, llama8, tmp_path):
    again = partial(quantkit.convert, llama, half_published(llama, llama8, tmp_path / "old"), "int8:w8a16")
    error = run_with(Fault("EIO", "rename", 2, lasting=True), tmp_path, again).result
    assert isinstance(error, quantkit.OutputError)
    assert "Do not delete" in str(error)
    with pytest.raises(quantkit.OutputError, match="Pass --overwrite"):
        again()
    assert visible(tmp_path / "old") == tiny.files_of(llama8)


@pytest.mark.parametrize("name", ["config.json", "quantkit.json"])
def test_an_output_that_is_edited_after_its_last_rename_stays_published(llama, llama8, tmp_path, monkeypatch, name):
    folder = shutil.copytree(llama8, tmp_path / "out")
    with monkeypatch.context() as patch:
        patch.setattr(publishing, "finish", lambda stage: None)
        quantkit.convert(llama, folder, "int8:w8a16", overwrite=True)
    assert publishing.has_pending_publish(folder / STAGE)
    (folder / name).write_text((folder / name).read_text() + " ")
    edited = visible(folder)
    with pytest.raises(quantkit.OutputError, match="Pass --overwrite"):
        quantkit.convert(llama, folder, "fp16")
    assert tiny.files_of(folder) == edited


def test_a_half_published_destination_inside_the_source_adds_no_side_files(llama, llama8, tmp_path, convert):
    source = shutil.copytree(llama, tmp_path / "llama")
    report = quantkit.convert(source, half_published(source, llama8, source / "out"), "int8:w8a16", overwrite=True)
    assert "has been put back" in " ".join(report.warnings)
    assert report.resumed_bytes
    assert tiny.files_of(source / "out") == tiny.files_of(convert(llama, "int8:w8a16")[0])


def test_an_empty_path_is_not_the_current_folder(llama, llama8, tmp_path, monkeypatch):
    monkeypatch.chdir(folder := shutil.copytree(llama8, tmp_path / "here"))
    with pytest.raises(quantkit.UsageError, match="DST is empty"):
        quantkit.convert(llama, "", "int8:w8a16", overwrite=True)
    with pytest.raises(quantkit.UsageError, match="SRC is empty"):
        quantkit.inspect("")
    assert tiny.files_of(folder) == tiny.files_of(llama8)


def test_a_tilde_that_names_no_user_is_part_of_the_name(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    quantkit.convert(llama, "~no-such-user", "int8:w8a16")
    assert (
        quantkit.inspect("~no-such-user").format == quantkit.inspect(tmp_path / "~no-such-user").format == "int8:w8a16"
    )


@pytest.mark.parametrize("linked", [False, True])
def test_overwrite_leaves_no_chat_template_of_the_old_model(llama, llama8, tmp_path, linked):
    folder = shutil.copytree(llama8, tmp_path / "old")
    (templates := (tmp_path if linked else folder) / "additional_chat_templates").mkdir()
    (templates / "tool_use.jinja").write_text("old")
    if linked:
        (folder / templates.name).symlink_to(templates)
    [warning] = quantkit.convert(llama, folder, "int8:w8a16", overwrite=True).warnings
    assert "removes these files of the old checkpoint: additional_chat_templates" in warning
    assert not (folder / templates.name / "tool_use.jinja").exists()
    assert (templates / "tool_use.jinja").exists() == linked


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
    return folder


def assert_stopped(source, dst, to, name, cause=""):
    """The run is refused with the file's name, in a dry run too, and nothing changes."""
    before = tiny.files_of(dst.parent)
    for dry_run in (True, False):
        with pytest.raises(quantkit.OutputError, match=f", {name} would be {cause}[^,]*. --overwrite replaces only"):
            quantkit.convert(source, dst, to, overwrite=True, dry_run=dry_run)
    assert tiny.files_of(dst.parent) == before


@pytest.mark.parametrize("ours", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        "probe.safetensors",
        "model-probe.safetensors",
        "model-00007-of-00009.safetensors",
        "pytorch_model.bin",
        "adapter_config.json",
        "params.json",
        "README.md",
        "LICENSE/mine.txt",
        "licenses",
    ],
)
def test_what_is_in_the_way_of_overwrite_stops_the_run(llama, tmp_path, convert, name, ours):
    source = shutil.copytree(llama, tmp_path / "in")
    write(source, dict.fromkeys(("README.md", "LICENSE", "licenses/MIT.txt"), "theirs"))
    folder = convert(llama, "bf16")[0] if ours else shutil.copytree(llama, tmp_path / "old")
    assert_stopped(source, write(folder, {name: "mine"}), "int8:w8a16", name.partition("/")[0])


def test_overwrite_never_replaces_a_card_or_licence_that_differs(llama, tmp_path, convert):
    source = write(shutil.copytree(llama, tmp_path / "in"), {"README.md": "theirs"})
    folder, _ = convert(source, "bf16")
    assert_stopped(source, write(folder, {"README.md": "edited"}), "int8:w8a16", "README.md", "overwritten")
    mine = dict.fromkeys(("LICENSE", "probe.bin", "probe.pt", "q4.gguf", "lora/model.safetensors"), "mine")
    write(folder, mine | {"README.md": "theirs", "tokenizer.model": "of the old tokenizer"})
    with pytest.raises(quantkit.OutputError, match=r"Pass --overwrite .* old checkpoint: tokenizer\.model\.$"):
        quantkit.convert(source, folder, "int8:w8a16")
    quantkit.convert(source, folder, "int8:w8a16", overwrite=True)
    assert tiny.files_of(folder) == tiny.files_of(convert(source, "int8:w8a16")[0]) | dict.fromkeys(mine, b"mine")


def test_overwrite_does_not_write_through_a_linked_folder(llama, tmp_path, convert):
    source = write(shutil.copytree(llama, tmp_path / "in"), {"licenses/MIT.txt": "theirs"})
    folder, _ = convert(source, "bf16")
    (folder / "licenses").rename(tmp_path / "shared")
    (folder / "licenses").symlink_to(tmp_path / "shared")
    assert_stopped(source, folder, "int8:w8a16", "licenses would be overwritten, licenses/MIT.txt")
    quantkit.convert(llama, folder, "int8:w8a16", overwrite=True)
    assert tiny.files_of(tmp_path / "shared") == {"MIT.txt": b"theirs"}


def test_overwrite_replaces_one_gguf_model(tmp_path):
    model, folder = gguf_models.generate("llama-llama3", tmp_path / "in"), tmp_path / "out"
    other = shutil.copytree(model, tmp_path / "other")
    quantkit.convert(other, folder / "a.gguf", "gguf", max_shard_size="300kB")
    before = tiny.files_of(write(folder, {"a-00007-of-00009.gguf": "mine", "b.gguf": "mine"}))
    assert_stopped(model, folder / "b.gguf", "gguf", "b.gguf")
    for to in ("gguf", "gguf:f16"):
        quantkit.convert(model, folder / "a.gguf", to, overwrite=True)
    assert tiny.files_of(folder).items() > before.items()
    assert quantkit.inspect(folder / "a.gguf").format == "gguf:f16"
    with pytest.raises(quantkit.OutputError, match=r"a-00001-of-00002\.gguf would be overwritten"):
        quantkit.convert(model, folder / "a.gguf", "gguf", max_shard_size="300kB", overwrite=True)


def test_a_project_with_a_config_and_some_tensors_is_no_checkpoint(llama, tmp_path):
    files = dict.fromkeys(("config.json", "last.ckpt", "embeddings.safetensors", "vocab.txt"), b"{}")
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(quantkit.OutputError, match="holds no checkpoint"):
        quantkit.convert(llama, tmp_path, "int8:w8a16", overwrite=True)
    assert tiny.files_of(tmp_path) == files


BPE, WORDPIECE = ({"tokenizer.json": json.dumps({"model": {"type": kind}})} for kind in ("BPE", "WordPiece"))


def test_overwrite_keeps_files_that_are_only_named_like_a_tokenizers(llama, tmp_path, convert):
    source = write(shutil.copytree(llama, tmp_path / "in"), BPE)
    names = ("vocab.txt", "dict.txt", "my_tokenizer_v2.model", "experiment.spm", "emoji.json", "router_config.json")
    mine = dict.fromkeys((*names, "my_tokenizer/tokenizer.json"), "mine")
    before = tiny.files_of(folder := write(convert(source, "bf16")[0], mine))
    quantkit.convert(source, folder, "bf16", overwrite=True)
    assert tiny.files_of(folder) == before
    assert_stopped(llama, folder, "bf16", "vocab.txt", "loaded with the new model")
    assert_stopped(write(source, WORDPIECE), folder, "bf16", "vocab.txt", "loaded with the new model")
    assert_stopped(write(source, {"vocab.txt": "theirs"}), folder, "bf16", "vocab.txt", "overwritten")


@pytest.mark.parametrize(("tokenizer", "names"), [(BPE, ["vocab.json", "merges.txt"]), (WORDPIECE, ["vocab.txt"])])
def test_overwrite_removes_the_vocabulary_of_the_old_tokenizer(llama, tmp_path, convert, tokenizer, names):
    folder = write(convert(llama, "bf16")[0], tokenizer | dict.fromkeys(names, "old"))
    quantkit.convert(llama, folder, "bf16", overwrite=True)
    assert tiny.files_of(folder) == tiny.files_of(convert(llama, "bf16")[0])


def test_overwrite_replaces_what_the_old_checkpoint_needs_to_load(llama, tmp_path, convert):
    config = json.dumps(tiny.config_of(llama) | {"auto_map": {"AutoModel": "own.Own"}})
    files = {"config.json": config, "modules.json": '[{"path": "1_Pooling"}]', "params.json": '{"dim": 256}'}
    source = write(shutil.copytree(llama, tmp_path / "in"), files | {"own.py": "a = 1", "1_Pooling/config.json": "{}"})
    folder, _ = convert(source, "bf16")
    write(source, {"own.py": "a = 2", "1_Pooling/config.json": '{"a": 2}'})
    quantkit.convert(source, folder, "bf16", overwrite=True)
    assert tiny.files_of(folder) == tiny.files_of(convert(source, "bf16")[0])
    quantkit.convert(llama, folder, "bf16", overwrite=True)
    assert tiny.files_of(folder) == tiny.files_of(convert(llama, "bf16")[0]) | {"own.py": b"a = 2"}


def test_overwrite_replaces_an_output_whose_weights_were_deleted(llama, convert):
    before = tiny.files_of(folder := convert(llama, "bf16")[0])
    (folder / "model.safetensors").unlink()
    quantkit.convert(llama, folder, "bf16", overwrite=True)
    assert tiny.files_of(folder) == before


def test_overwrite_replaces_a_truncated_gguf_file_unless_it_is_of_another_kind(tmp_path):
    model, file = gguf_models.generate("llama-llama3", tmp_path / "in"), tmp_path / "out/a.gguf"
    quantkit.convert(model, file, "gguf")
    whole = file.read_bytes()
    for size in (4, 5000, len(whole) - 1000):
        os.truncate(file, size)
        quantkit.convert(model, file, "gguf", overwrite=True)
        assert file.read_bytes() == whole
    keys = {"general.type": Value("string", "adapter"), "general.name": Value("string", "x" * 200)}
    file.write_bytes(lay_out_file(file.name, keys, {})[0][:100])
    assert_stopped(model, file, "gguf", "a.gguf", "overwritten")


def test_overwrite_leaves_other_weights_in_a_module_s_folder(llama, convert):
    module = {"modules.json": '[{"path": "2_Dense"}]', "2_Dense/config.json": "{}", "2_Dense/model.safetensors": "old"}
    folder = write(convert(llama, "bf16")[0], module | {"2_Dense/probe.safetensors": "mine"})
    quantkit.convert(llama, folder, "bf16", overwrite=True)
    assert tiny.files_of(folder) == tiny.files_of(convert(llama, "bf16")[0]) | {"2_Dense/probe.safetensors": b"mine"}
