"""Names and metadata from a checkpoint stay plain text on every screen and page."""

import json
import os
import struct

import pytest

import quantkit
from tests.cli.test_cli import run
from tests.support import tiny

CONTROL_CODES = {
    "\x1b[2J": r"\x1b[2J",
    "\nwarning: x": r"\nwarning: x",
    "\r": r"\r",
    "\x9b": r"\x9b",
    "\u202e": r"\u202e",
}
ANY_TEXT = CONTROL_CODES | {"\u2028": r"\u2028", "\ud800": r"\ud800"}


def assert_plain(text, raw, escaped):
    assert f"a{escaped}z" in text
    assert f"a{raw}z" not in text


@pytest.mark.parametrize(("raw", "escaped"), CONTROL_CODES.items())
def test_the_name_of_a_tensor(tmp_path, raw, escaped):
    a, b = (
        tiny.save(tmp_path / f"{seed}", tiny.llama() | {f"model.layers.0.a{raw}z.weight": tiny.randn(4, 4, seed=seed)})
        for seed in (1, 2)
    )
    assert_plain(run("inspect", a, "--tensors").stdout, raw, escaped)
    assert_plain(run("convert", a, tmp_path / "out", "--to", "fp8-block", "--dry-run").stdout, raw, escaped)
    assert_plain(run("convert", a, tmp_path / "out", "--to", "gguf").stderr, raw, escaped)
    assert_plain(run("diff", a, b, "--html", tmp_path / "page.html").stdout, raw, escaped)
    assert_plain((tmp_path / "page.html").read_text("utf-8"), raw, escaped)


@pytest.mark.parametrize(("raw", "escaped"), ANY_TEXT.items())
def test_text_from_the_config(tmp_path, raw, escaped):
    source = tiny.save(tmp_path / "in", tiny.llama(), architectures=[f"a{raw}z"])
    assert_plain(run("inspect", source).stdout, raw, escaped)
    printed = run("inspect", source, "--json").stdout
    assert printed.isascii()
    assert json.loads(printed)["architecture"] == f"a{raw}z"


def test_a_file_name_that_is_not_unicode(tmp_path):
    name = os.fsdecode(b"a\xff\nz")
    source = tiny.save(tmp_path / name, tiny.llama())
    (source / f"{name}.pth").touch()
    result = run("convert", source, tmp_path / "out", "--to", "bf16", "--json", "--html", tmp_path / "page.html")
    assert json.loads(result.stdout)["dropped"][0]["name"] == f"{name}.pth"
    assert_plain(result.stderr, "\udcff\n", r"\udcff\n")
    assert_plain((tmp_path / "page.html").read_text("utf-8"), "\udcff\n", r"\udcff\n")


def test_a_gguf_key_in_an_error(tmp_path):
    key = b"a\x1b\xffz"
    (tmp_path / "x.gguf").write_bytes(b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, len(key)) + key + struct.pack("<I", 99))
    assert_plain(run("inspect", tmp_path / "x.gguf").stderr, "\x1b\udcff", r"\x1b\udcff")


def test_other_scripts_are_left_alone(tmp_path):
    source = tiny.save(tmp_path / "in", tiny.llama(), architectures=["模型 é"])
    assert quantkit.inspect(source).architecture in run("inspect", source).stdout
