"""GGUF output paths, split files, metadata, and corrupt files."""

import json
import shutil
import subprocess
import sys

import gguf
import pytest

import quantkit
from tests.cli.test_cli import run
from tests.support import language, llama_cpp, tiny
from tests.support.gguf_models import generate, rewritten, tensors_of


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = generate("llama-llama3", tmp_path_factory.mktemp("gguf") / "tiny")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 77, "temperature": 0.5}))
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    return folder


@pytest.fixture(scope="module")
def file(source):
    quantkit.convert(source, source.with_name("tiny.gguf"), "gguf")
    return source.with_name("tiny.gguf")


def test_a_folder_gets_a_named_file_and_keeps_what_it_holds(source, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for to in ("gguf", "GGUF:F16"):
        report = quantkit.convert(source, tmp_path, to)
    assert sorted(tiny.files_of(tmp_path)) == ["notes.txt", "tiny-F16.gguf", "tiny-Q8_0.gguf"]
    assert report.bytes_out == (tmp_path / "tiny-F16.gguf").stat().st_size
    with pytest.raises(quantkit.CheckpointError, match="holds 2 GGUF files"):
        quantkit.inspect(tmp_path)


def test_a_file_is_replaced_only_when_asked_and_never_by_its_own_conversion(source, file, tmp_path):
    copy = shutil.copy(file, tmp_path / "a.gguf")
    (tmp_path / "link.gguf").symlink_to(copy)
    with pytest.raises(quantkit.OutputError, match="--overwrite"):
        quantkit.convert(source, copy, "gguf:f16")
    for dst in (copy, tmp_path / "link.gguf"):
        with pytest.raises(quantkit.OutputError, match="is the source"):
            quantkit.convert(copy, dst, "gguf:f16", overwrite=True)
    with pytest.raises(quantkit.OutputError, match="not a folder"):
        quantkit.convert(source, tmp_path / "a.gguf" / "b.gguf", "gguf")
    with pytest.raises(quantkit.UsageError, match="another kind of file"):
        quantkit.convert(source, tmp_path / "a.safetensors", "gguf")
    assert copy.read_bytes() == file.read_bytes()
    quantkit.convert(source, copy, "gguf:f16", overwrite=True)
    assert quantkit.inspect(copy).format == "gguf:f16"


def test_the_bytes_do_not_depend_on_memory_or_place(source, file, tmp_path):
    quantkit.convert(source, tmp_path / "new" / "other.gguf", "gguf:q8_0", max_memory="1MB")
    assert (tmp_path / "new" / "other.gguf").read_bytes() == file.read_bytes()


def test_a_config_beside_the_file_is_not_its_own(file, llama8, tmp_path):
    folder = shutil.copytree(llama8, tmp_path / "both")
    assert quantkit.inspect(shutil.copy(file, folder / "a.gguf")).format == "gguf:q8_0"
    assert quantkit.inspect(shutil.copy(file, folder / "sha256-0123")).format == "gguf:q8_0"
    assert quantkit.inspect(folder).format == "fp8-block"


def test_split_files(source, file, tmp_path):
    quantkit.convert(source, tmp_path / "a.gguf", "gguf")
    report = quantkit.convert(source, tmp_path / "a.gguf", "gguf", max_shard_size="150kB", overwrite=True)
    names = [f"a-0000{number}-of-00003.gguf" for number in (1, 2, 3)]
    assert sorted(tiny.files_of(tmp_path)) == names
    assert names[0] in report.notes[0]
    for path in (tmp_path, tmp_path / names[0], tmp_path / names[2]):
        assert quantkit.diff(file, path).relative_error == 0

    llama_cpp.run("llama-gguf-split", "--merge", tmp_path / names[0], merged := tmp_path / "merged.gguf")
    llama_cpp.run("llama-gguf-split", "--split-max-tensors", 7, "--no-tensor-first-split", file, tmp_path / "theirs")
    for other in (merged, min(tmp_path.glob("theirs*"))):
        report = quantkit.diff(file, other)
        assert (report.relative_error, report.warnings, quantkit.inspect(other).warnings) == (0, [], [])
    assert llama_cpp.complete(tmp_path / names[0], "The", 4)
    (tmp_path / names[1]).unlink()
    with pytest.raises(quantkit.CheckpointError, match=names[1]):
        quantkit.inspect(tmp_path / names[0])


def test_side_files_come_back_with_all_stop_tokens(source, file, convert):
    back, _ = convert(file, "bf16")
    assert json.loads((back / "generation_config.json").read_text()) == {"eos_token_id": [2, 77], "temperature": 0.5}
    for name in ("tokenizer.json", "tokenizer_config.json"):
        assert json.loads((back / name).read_text()) == json.loads((source / name).read_text())
    assert (back / "chat_template.jinja").read_text() == "{{ messages[0].content }}"
    fields = gguf.GGUFReader(file).fields
    assert fields["general.sampling.temp"].contents() == 0.5
    assert json.loads(fields["quantkit.provenance"].contents())["source"] == {"name": "tiny", "format": "bf16"}


def test_edits_by_other_tools_win_over_our_copies(file, tmp_path, convert):
    changes = {"tokenizer.chat_template": "new", "llama.context_length": 999}
    back, report = convert(rewritten(file, tmp_path / "edited.gguf", lambda key: True, **changes), "bf16")
    assert (back / "chat_template.jinja").read_text() == "new"
    assert tiny.config_of(back)["max_position_embeddings"] == 999
    assert ["edited after it was written" in each for each in report.warnings] == [True, True]


def test_copies_from_a_later_version_are_ignored_with_a_warning(file, tmp_path):
    later = rewritten(file, tmp_path / "later.gguf", lambda key: True, **{"quantkit.version": 3})
    assert ["written by a later quantkit" in each for each in quantkit.inspect(later).warnings] == [True]


def test_from_gguf_to_gguf_every_key_carries_over(file, tmp_path):
    changes = {"general.license": "mit", "general.name": "Mine", "tokenizer.ggml.pre": "viking"}
    quantkit.convert(rewritten(file, tmp_path / "foreign.gguf", **changes), tmp_path / "out.gguf", "gguf:q4_0")
    fields = gguf.GGUFReader(tmp_path / "out.gguf").fields
    assert {key: fields[key].contents() for key in changes} == changes
    assert fields["general.file_type"].contents() == 2
    assert llama_cpp.complete(tmp_path / "out.gguf", "The", 2).startswith("The")


def test_a_missing_tensor_is_refused(file, tmp_path):
    with pytest.raises(quantkit.CheckpointError, match=r"lacks blk\.1\.ffn_up"):
        quantkit.inspect(rewritten(file, tmp_path / "bad.gguf", lambda key: key != "blk.1.ffn_up.weight"))


def test_a_model_with_no_tokenizer_converts_with_a_warning(llama, tmp_path, convert):
    report = quantkit.convert(llama, tmp_path / "bare.gguf", "gguf:bf16")
    assert "tokenizer" in report.warnings[0]
    tiny.assert_same(tiny.load(convert(tmp_path / "bare.gguf", "bf16")[0]), tiny.load(llama))
    assert llama_cpp.chosen_types(tmp_path / "bare.gguf", "q8_0")["output.weight"] == "Q8_0"


@pytest.mark.slow
def test_every_command_takes_a_file(trained, tmp_path):
    source = language.with_tokenizer(shutil.copytree(trained, tmp_path / "in"), merges=[("Ā", "ā")])
    result = run("convert", source, tmp_path / "a.gguf", "--to", "gguf:q4_k_m", "--check", "--context", 64, "--json")
    report = json.loads(result.stdout)
    assert report["kernels"] == ("numba" if report["device"] == "cpu" else "triton")
    assert (report["check"]["format"], report["check"]["passed"]) == ("gguf:q4_k_m", True)
    assert quantkit.diff(source, tmp_path / "a.gguf").relative_error == pytest.approx(report["relative_error"], rel=0.1)
    assert quantkit.generate(tmp_path / "a.gguf", "The", max_tokens=3).products == {"decoded": 15}
    assert "q4_k" in run("inspect", tmp_path / "a.gguf").stdout


@pytest.mark.slow
def test_inspect_and_a_dry_run_stay_light(source, file, tmp_path):
    foreign = rewritten(file, tmp_path / "foreign.gguf")
    code = (
        f"import quantkit, sys; quantkit.inspect({str(file)!r}); quantkit.inspect({str(foreign)!r}); "
        f"quantkit.convert({str(source)!r}, {str(tmp_path / 'x.gguf')!r}, 'gguf:q4_k_m', dry_run=True); "
        "print(sys.modules.keys() & {'torch', 'numpy', 'numba', 'gguf', 'transformers'})"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data[:-1000], "1,000 bytes are missing"),
        (lambda data: data[:500], "middle of its header"),
        (lambda data: b"", "not a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: b"GGUF\0\0\0\3" + data[8:], "big-endian"),
        (lambda data: data[:16] + b"\xff" * 8 + data[24:], "GGUF keys; the limit"),
        (lambda data: data.replace(b"blk.1.ffn_up.", b"blk.0.ffn_up."), "names blk.0.ffn_up.weight twice"),
        (lambda data: data.replace(b"blk.1.ffn_up.", b"blk.1.ffn_xx."), "holds blk.1.ffn_xx.weight"),
        (lambda data: data.replace(b"token_embd", b"token_xxxx"), "not a language model"),
    ],
)
def test_a_corrupt_file_is_refused(file, tmp_path, damage, words):
    (tmp_path / "bad.gguf").write_bytes(damage(file.read_bytes()))
    with pytest.raises(quantkit.CheckpointError, match=words):
        quantkit.inspect(tmp_path / "bad.gguf")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"architecture": "rwkv7"}, "'rwkv7'. quantkit reads .*llama"),
        ({"llama.block_count": 1}, "holds blk.1.attn_k.weight and 8 more"),
        ({"llama.feed_forward_length": 128}, r"is \[256, 128\], where its keys call for \[128, 128\]"),
        ({"llama.attention.head_count": 0}, "head_count"),
    ],
)
def test_keys_that_disagree_with_the_tensors_are_refused(file, tmp_path, changes, words):
    with pytest.raises(quantkit.CheckpointError, match=words):
        quantkit.inspect(rewritten(file, tmp_path / "bad.gguf", **changes))


def test_nan_and_overflow_are_refused(source, tmp_path):
    for value, to, words in ((float("nan"), "gguf:q4_0", "holds NaN"), (1e30, "gguf:q8_0", "overflows q8_0")):
        tensors = tiny.load(source)
        tensors["model.layers.1.self_attn.k_proj.weight"][5, 5] = value
        folder = tiny.save(tmp_path / to, tensors, tiny.config_of(source))
        with pytest.raises(quantkit.CheckpointError, match=f"k_proj.weight.*{words}"):
            quantkit.convert(folder, tmp_path / "out.gguf", to)
    assert not list(tmp_path.glob("*out*"))


def test_the_gguf_package_reads_what_is_written(source, file):
    stored = tensors_of(file)["blk.1.ffn_up.weight"]
    expected = gguf.quantize(tiny.load(source)["model.layers.1.mlp.up_proj.weight"].float().numpy(), stored.tensor_type)
    assert stored.data.tobytes() == expected.tobytes()
