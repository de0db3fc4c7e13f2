"""What scripts and new users rely on: JSON refusals, suggestions, parent folders and the command to serve with."""

import json
import shutil

import pytest

import quantkit
from quantkit.core import errors, plugins
from tests.cli.test_cli import run
from tests.support import surface


@pytest.mark.parametrize(
    "command",
    [
        "convert SRC out --to bf16",
        "inspect SRC",
        "perplexity SRC",
        "generate SRC --prompt a",
        "imatrix SRC --text auto",
        "diff SRC SRC",
    ],
)
def test_every_command_refuses_in_json(command, llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = min(shutil.copytree(llama, tmp_path / "SRC").glob("*.safetensors"))
    file.write_bytes(file.read_bytes()[:-1])
    result = run(*command.split(), "--json")
    refusal = json.loads(result.stdout)
    assert (result.exit_code, refusal["ok"], refusal["error"]["code"]) == (1, False, "checkpoint")
    assert [each["code"] for each in refusal["error"]["findings"]] == ["truncated-file"]


def test_each_kind_of_error_has_its_stable_code():
    assert {each.__name__: each.code for each in errors.QuantkitError.__subclasses__()}.items() >= {
        "UsageError": "usage",
        "CheckpointError": "checkpoint",
        "OutputError": "output",
        "DeviceError": "device",
        "PluginError": "plugin",
        "TextError": "text",
        "QualityError": "quality",
    }.items()


@pytest.mark.slow
def test_a_failed_gate_prints_the_report_with_the_error(trained, tmp_path):
    quantkit.convert(trained, tmp_path / "fp8", "ct-fp8")
    scoring = "--baseline", trained, "--context", 64, "--windows", 1, "--json"
    one = json.loads(run("perplexity", tmp_path / "fp8", *scoring, "--max-kl", 1e-9).stdout)
    assert (one["ok"], one["passed"], one["error"]["code"], one["kl"] > 1e-9) == (False, False, "quality", True)
    several = json.loads(run("perplexity", tmp_path / "fp8", trained, *scoring, "--max-kl", 1).stdout)
    assert (several["ok"], "error" in several) == (True, False)


def test_only_the_first_releases_reports_have_the_older_words():
    older = {"passed", "kept", "file"}  # for ok, unquantized and path
    found = {f"{each.__name__}.{key}" for each in surface.reports() for key in older & each.model_fields.keys()}
    assert found == {"PerplexityReport.passed", "ConvertReport.kept", "ImatrixReport.file"}


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("fp8", "ct-fp8 or fp8-block"),
        ("FP8_DYNAMIC", "ct-fp8"),
        ("FP8_BLOCK", "fp8-block"),
        ("ue8m0", "fp8-block:ue8m0"),
        ("W8A8", "int8"),
        ("W8A16", "int8:w8a16"),
        ("awq", "w4a16"),
        ("int4", "w4a16"),
        ("float16", "fp16"),
        ("Q8_0", "gguf:q8_0"),
        ("q4km", "gguf:q4_k_m"),
        ("gguf-Q3_K_L", "gguf:q3_k_l"),
        ("gguf:q6_k_m", "gguf:q6_k"),
        *(
            (typed, None)
            for typed in ("gguf:q7_k", "fp6", "int16", "int8:channel", "ct-fp8:row", "UD-Q4_K_XL", "", "nf4")
        ),
    ],
)
def test_a_suggestion_is_the_right_format_or_none(typed, meant, llama, tmp_path):
    with pytest.raises(quantkit.UsageError) as refusal:
        quantkit.convert(llama, tmp_path, typed)
    assert (str(refusal.value).partition("Did you mean ")[2].partition("?")[0] or None) == meant


@pytest.mark.slow
def test_every_command_makes_the_folders_that_it_writes_in(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    commands = [
        ("convert", trained, "a/b/fp8", "--to", "ct-fp8", "--html", "c/d/page.html"),
        ("convert", trained, "e/f/q8.gguf", "--to", "gguf:q8_0", "--save-recipe", "g/h/recipe.json"),
        ("convert", trained, "i/j/release", "--to", "gguf:q8_0", "--to", "bf16"),
        ("diff", trained, "a/b/fp8", "--html", "k/l/page.html"),
        ("imatrix", trained, "m/n/imatrix.gguf", "--text", "auto", "--windows", 2, "--context", 64),
    ]
    for command in commands:
        result = run(*command)
        assert result.exit_code == 0, result.stderr
        assert all((tmp_path / word).exists() for word in command if str(word)[1:2] == "/")


def test_a_page_behind_a_broken_link_is_refused_before_any_work(llama, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "nowhere")
    result = run("convert", llama, tmp_path / "out", "--to", "ct-fp8", "--html", tmp_path / "link" / "page.html")
    assert (result.exit_code, "--html" in result.stderr, (tmp_path / "out").exists()) == (1, True, False)


@pytest.mark.parametrize(
    ("arguments", "lines"),
    [
        (["my fp8", "--to", "ct-fp8"], ["vllm serve './my fp8'"]),
        (["out", "--to", "ct-fp8:block", "-o", "block=64"], ["python -m sglang.launch_server --model-path ./out"]),
        (["out", "--to", "fp8-block", "-o", "block=64"], []),  # neither server loads it
        (["out", "--to", "ct-fp8", "--dry-run"], []),
        (["out", "--to", "gguf:q8_0", "--name", "m"], ["llama-server -m ./out/m-Q8_0.gguf"]),
        (["out", "--to", "mlx:q8"], ["mlx_lm.server --model ./out"]),
        (
            ["all", "--to", "gguf:q8_0", "--to", "bf16", "--name", "m"],
            ["llama-server -m ./all/m-Q8_0.gguf", "vllm serve ./all/bf16"],
        ),
    ],
)
@pytest.mark.slow
def test_a_conversion_ends_with_the_command_that_serves_it(arguments, lines, trained, tmp_path, monkeypatch):
    if "mlx:q8" in arguments and "quantkit-mlx" not in plugins.packages():
        pytest.skip("needs the MLX plugin")
    monkeypatch.chdir(tmp_path)
    result = run("convert", trained, *arguments)
    assert result.exit_code == 0
    assert [line.strip() for line in result.stdout.partition("\nTo run ")[2].splitlines()[1:]] == lines
