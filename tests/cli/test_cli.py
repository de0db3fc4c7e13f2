import json
import os
import pty
import subprocess
import sys
from typing import get_type_hints

import pytest
import typer
from typer.testing import CliRunner

from quantkit.cli import app
from tests.support import tiny


def run(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)


def test_json_goes_to_standard_output_and_warnings_do_not(llama8, tmp_path):
    result = run("convert", llama8, tmp_path, "--to", "FP8-BLOCK:UE8M0", "-o", "block=64", "--device", "cpu", "--json")
    report = json.loads(result.stdout)
    assert report.keys() >= {"bytes_in", "bytes_out", "seconds", "relative_error", "resumed_bytes"}
    assert (report["format"], report["device"], report["options"]) == ("fp8-block:ue8m0", "cpu", {"block": 64})
    assert result.stderr.splitlines() == [f"warning: {warning}" for warning in report["warnings"]] != []

    report = json.loads(run("inspect", tmp_path, "--json").stdout)
    assert report.keys() >= {"architecture", "parameters", "bytes", "bits_per_weight", "stop_token_ids", "warnings"}
    assert report["format"] == "fp8-block:ue8m0"


def test_formats():
    formats = {each["name"]: each for each in json.loads(run("formats", "--json").stdout)}
    assert {variant for each in formats.values() if each["writable"] for variant in each["variants"]} >= {*tiny.FORMATS}
    assert (formats["fp8-block"]["package"], formats["fp8-block"]["options"][0]["name"]) == ("quantkit", "block")
    assert "modelopt-fp8  (quantkit, read only)" in run("formats").stdout


@pytest.mark.slow
def test_the_formats_function_is_not_replaced_by_the_subpackage():
    code = "import quantkit.formats.gguf.imatrix, quantkit.api; assert quantkit.formats()"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_screens_say_what_matters_within_80_columns(llama, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    (tmp_path / "in").symlink_to(llama)
    convert = ("convert", llama, "out", "--to", "fp8-block", "--skip", "down_proj")
    screens = [
        (run(*convert, "--dry-run"), ["Would write out: bf16 -> fp8-block", "bytes in 3 files", "config.json"]),
        (run(*convert), ["of 1.34M parameters", "/s", "kernels", "error", "model.layers.*.mlp.down_proj (2)"]),
        (run("formats"), ["gguf:q4_k_m", "-o types="]),
        (run("diff", "in", "out"), ["21 compared, 12 differ", "2 more that differ"]),
        (run("perplexity", trained, "--baseline", trained, "--context", 64), ["smoke check", "KL divergence"]),
        (run("inspect", "out", "--tensors"), ["bits per weight", "size as bf16", "Unquantized", "256x512"]),
    ]
    for result, words in screens:
        assert result.exit_code == 0
        assert [word for word in words if word not in result.stdout] == []
        assert max(map(len, result.stdout.splitlines())) <= 80


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ([], 2, "Missing option '--to'. A format, such as"),
        (["--outtype", "q8_0"], 2, "options: --to)"),
        (["--to", "bf16", "--dryrun"], 2, "options: --dry-run)"),
        (["--to", "bf16", "--verbose"], 2, "No such option: --verbose\n"),
        (["--to", "fp8-blok"], 2, "There is no format 'fp8-blok'. Did you mean fp8-block? Choose from bf16, ct-fp8, "),
        (["--to", "int8:channel"], 2, "Choose from int8, int8:w8a16."),
        (["--to", "int8", "--max-memory", "2"], 2, "as in 2GB"),
        (["--to", "int8", "--check", "--max-increase", "lots"], 2, "such as 5"),
        (["--to", "bf16", "--device", "cpu", "--device=auto"], 2, "--device takes one value, but is given 2 times"),
        (["--to", "fp8-block", "-o", "block=64", "--option", "block =32"], 2, "-o block is given twice"),
        (["--to", "gguf:q8_0", "--calibrate", "none", "--imatrix", "file"], 2, "one of the two"),
        (["--to", "int8", "--calibrate", "none", "--calibration-windows", "2"], 2, "--calibrate FILE"),
        (["--to", "int8:w8a16", "-o", "smoothing=0.5"], 2, "has none"),
        (["--to", "ct-fp8:row"], 2, "ct-fp8:channel"),
        (["--to", "modelopt-fp8"], 2, "read but not written"),
        (["--to", "fp8-block", "-o", "blocks=64"], 2, "options are: block"),
        (["--to", "fp8-block", "-o", "block=100"], 2, "128, 64 or 32"),
        (["--to", "fp8-block", "-o", "64"], 2, "KEY=VALUE"),
        (["--to", "ct-fp8", "-o", "block=64"], 2, "ct-fp8:block"),
        (["--to", "int8", "--max-memory", "lots"], 2, "--max-memory"),
        (["--to", "int8", "--max-shard-size", "0"], 2, "--max-shard-size"),
        (["--to", "int8", "--device", "tpu"], 2, "cuda:N"),
        (["--to", "int8", "--skip", "re:("], 2, "regular expression"),
        (["--to", "int8", "--skip", "down_prj"], 1, "Did you mean down_proj?"),
        (["--to", "int8", "--skip", "model.layers.9"], 1, "matches no module. `quantkit inspect"),
        (["--to", "ct-fp8", "--device", "cuda:99"], 1, "--device cpu"),
    ],
)
def test_errors(llama, tmp_path, arguments, code, words):
    result = run("convert", llama, tmp_path / "out", *arguments)
    assert (result.exit_code, result.stdout) == (code, "")
    assert words in result.stderr
    as_json = run("convert", llama, tmp_path / "out", *arguments, "--json")
    refusal = json.loads(as_json.stdout)
    assert (as_json.exit_code, as_json.stderr, refusal["ok"]) == (code, result.stderr, False)
    assert refusal["error"]["message"] in result.stderr
    assert (refusal["error"]["code"] == "usage") == (code == 2)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("arguments", [["covnert", "in", "out", "--json"], ["--json", "formats"]])
def test_wrong_usage_before_the_command_is_json_too(arguments):
    result = run(*arguments)
    error = json.loads(result.stdout)["error"]
    assert (result.exit_code, error["code"]) == (2, "usage")
    assert arguments[0] in error["message"]


def test_every_option_that_takes_one_value_refuses_two():
    refused = set()
    for name, command in typer.main.get_command(app).commands.items():
        for option in (each for each in command.params if each.opts[0].startswith("-")):
            if not (option.multiple or option.is_flag):
                result = run(name, "model", option.opts[0], "1", option.opts[0], "1")
                assert (result.exit_code, f"{option.opts[0]} takes one value" in result.stderr) == (2, True)
                refused.add(option.opts[0])
    assert refused >= {"--device", "--engine", "--baseline", "--prompt", "--text", "--html", "--token"}


def test_an_option_named_like_its_metavar_states_its_flag():
    """Typer 0.27 would spell such a flag as the metavar is spelled: --SIZE."""
    for command in app.registered_commands:
        for name, hint in get_type_hints(command.callback, include_extras=True).items():
            for option in getattr(hint, "__metadata__", ()):
                if isinstance(option, typer.models.OptionInfo) and (option.metavar or "").lower() == name:
                    assert option.default == f"--{name}"  # under Annotated, the first flag stands here


def test_switches_and_repeatable_options_may_be_repeated(llama, tmp_path):
    flags = "--skip", "down_proj", "--skip", "o_proj", "--dry-run", "--dry-run", "--json"
    kept = json.loads(run("convert", llama, tmp_path, "--to", "ct-fp8", *flags).stdout)["kept"]
    assert {each["name"].rpartition(".")[2] for each in kept} >= {"down_proj", "o_proj"}


def test_help_is_not_truncated_within_80_columns(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert "..." not in run("--help").stdout.partition("Commands:")[2]
    for command in ([], *([each.callback.__name__] for each in app.registered_commands)):
        screen = run(*command, "--help").stdout
        assert max(map(len, screen.splitlines())) <= 80
        assert ("For example:\n    quantkit " in screen) == (command != ["formats"])


@pytest.mark.slow
def test_a_machine_without_triton_converts_and_scores(trained, tmp_path):
    """As on a Mac. A fresh interpreter, since other tests have imported Triton."""
    code = """
import sys
sys.modules["triton"] = None
import quantkit
source, folder = sys.argv[1:]
for to in ("fp8-block", "gguf:q8_0"):
    out = f"{folder}/{to.partition(':')[0]}"
    report = quantkit.convert(source, out, to)
    assert report.device == "cpu" and 0 < report.relative_error < 0.03
    assert quantkit.validate(out, deep=True).ok
    assert quantkit.perplexity(out, baseline=source, context=64, windows=1).kl < 0.01
"""
    ended = subprocess.run([sys.executable, "-c", code, trained, tmp_path], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr


def test_names_cannot_send_terminal_escapes(tmp_path):
    source = tiny.save(tmp_path / "in", tiny.llama() | {"\x1b[2J.weight": tiny.randn(4, 4)})
    assert "\\x1b[2J.weight" in run("inspect", source, "--tensors").stdout


@pytest.mark.slow
def test_a_terminal_gets_a_bar_with_rate_and_time_left(llama, tmp_path):
    reader, terminal = pty.openpty()
    command = [
        sys.executable,
        "-m",
        "quantkit",
        "convert",
        llama,
        tmp_path,
        "--to",
        "int8",
        "--calibrate",
        "none",
        "--json",
    ]
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "80"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, env=environment) as process:
        os.close(terminal)
        shown = b""
        with pytest.raises((OSError, EOFError)):  # a closed pty raises EIO on Linux, and gives EOF on macOS
            while chunk := os.read(reader, 4096):
                shown += chunk
            raise EOFError
        assert json.load(process.stdout)["format"] == "int8"
    os.close(reader)
    assert process.returncode == 0
    assert all(word in shown for word in (b"converting", b"B/s", b"0:00:00"))
