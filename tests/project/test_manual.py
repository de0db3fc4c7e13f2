"""The manual: its examples run, its links lead somewhere, and its lists are whole."""

import json
import re
import shlex

import pytest
import typer
from safetensors.torch import save_file
from typer.testing import CliRunner

import quantkit
from quantkit.cli import app
from quantkit.core import plugins
from quantkit.testing import model
from tests import ROOT
from tests.support import manual, surface

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md")), ROOT / "plugins/README.md"]
MEASUREMENTS = {"quality.md", "performance.md"}  # their commands are benchmarks of real models
NOT_RUN = {
    r"python3 -m venv ": "installs quantkit",
    r"pip install \./plugins/": "installs a plugin, as test_plugin_packages.py does",
    r"quantkit .* --device cuda": "needs GPUs, so its flags are only parsed",
    r"quantkit convert \S+/SmolVLM|llama-mtmd-cli ": "needs the real model, which the projectors' tests run",
    r"hf upload ": "needs an account",
    r"quantkit .* --ray ": "needs a cluster, so its flags are only parsed",
}
SERVE = re.compile(r"(llama-server -m|vllm serve|mlx_lm\.server --model) \S+")
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def text_of(page):
    return (ROOT / page).read_text("utf-8")


def blocks(page, language):
    return [body for kind, body in _BLOCK.findall(text_of(page)) if kind == language]


def pages_with(language):
    pages = (page for page in PAGES if page.name not in MEASUREMENTS and blocks(page, language))
    return [str(page.relative_to(ROOT)) for page in pages]


def write_adapter(folder):
    shapes = {"A": (4, 512), "B": (256, 4)}
    factors = {f"base_model.model.{model.DOWN}.lora_{key}.weight": model.random_matrix(shapes[key]) for key in shapes}
    config = {"peft_type": "LORA", "base_model_name_or_path": "owner/model", "r": 4, "lora_alpha": 4}
    folder.mkdir()
    save_file(factors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config | {"target_modules": ["down_proj"]}))


@pytest.fixture
def desk(tmp_path, monkeypatch, hub):
    """A working folder with what the examples name. The hub has the same model, and the example plugin is installed."""
    (folder := tmp_path / "desk").mkdir()
    monkeypatch.chdir(folder)
    model.write_llama(folder / "model")
    (folder / "model/chat_template.jinja").write_text("{% for each in messages %}{{ each.content }}{% endfor %}")
    hub.publish(folder / "model")
    text = model.write_text(folder).read_text("utf-8")
    (folder / "chats.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": text}]}))
    quantkit.convert("model", "theirs.gguf", "gguf:q4_k_m")
    write_adapter(folder / "my-adapter")
    (metadata := tmp_path / "site/quantkit_example-0.1.0.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: quantkit-example\nVersion: 0.1.0\n")
    (metadata / "entry_points.txt").write_text("[quantkit]\nexample = quantkit_example\n")
    for path in (metadata.parent, ROOT / "plugins/example"):
        monkeypatch.syspath_prepend(path)
    plugins.clear_cache()
    yield
    plugins.clear_cache()


@pytest.mark.slow
@pytest.mark.parametrize("page", pages_with("sh"))
def test_the_shell_examples_run_in_order(page, desk):
    """No server is started. A line that starts one must begin as a conversion above it has advised."""
    printed = []
    for line in "".join(blocks(page, "sh")).splitlines():
        program, *words = shlex.split(line, comments=True)
        if serve := SERVE.match(line):
            assert f"  {serve[0]}" in printed
        elif not any(re.match(pattern, line) for pattern in NOT_RUN):
            assert program == "quantkit", line
            result = CliRunner().invoke(app, words, catch_exceptions=False)
            assert result.exit_code == 0, f"{line}\n{result.output}"
            printed += result.stdout.splitlines()
        elif program == "quantkit":
            manual.PROGRAM.commands[words[0]].make_context(words[0], words[1:], typer.Context(manual.PROGRAM))


@pytest.mark.parametrize(
    "page", [*sorted(ROOT.glob("docs/guides/*.md")), ROOT / "docs/plugins.md"], ids=lambda page: page.stem
)
def test_each_guide_has_the_model_served(page):
    assert SERVE.search(blocks(page, "sh")[-1])


@pytest.mark.slow
def test_the_python_example_runs(desk, capsys):
    """The tutorial's blocks are parts of the example plugin, which test_plugin_packages.py compares and runs."""
    assert pages_with("python") == ["docs/plugins.md", "docs/python.md"]
    [example] = blocks("docs/python.md", "python")
    exec(example)
    printed = capsys.readouterr().out.splitlines()
    assert len(printed) == example.count("print(")
    assert printed[0].startswith("0.02")


def test_every_block_says_what_it_is():
    kinds = {kind for page in PAGES if page.name not in MEASUREMENTS for kind, _ in _BLOCK.findall(text_of(page))}
    assert kinds <= {"sh", "python", "toml", "text"}


def anchors(page):
    headings = re.findall(r"^#+ (.*)", _BLOCK.sub("", text_of(page)), re.MULTILINE)
    names = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
    return {f"{name}-{repeat}" if repeat else name for name in names for repeat in range(names.count(name))}


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:)([^)]+)\)", text_of(page))]
    broken = []
    for page, link in links:
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{page.name}: {link}")
    assert len(links) > 40
    assert broken == []


def test_the_readme_and_the_source_name_the_pages_that_exist():
    pages = {str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md")}
    assert set(re.findall(r"docs/[\w/-]+\.md", text_of("README.md"))) == pages
    files = [*ROOT.glob("quantkit/**/*.py"), *ROOT.glob("plugins/**/*.py"), *ROOT.glob("benchmarks/*.py")]
    assert {page for file in files for page in re.findall(r"docs/[\w/-]+\.md", text_of(file))} <= pages


def test_the_reference_is_current():
    assert text_of(manual.PAGE) == manual.current_page(), "run `python -m tests.support.manual`"


def unmentioned(names, page):
    return set(names) - set(re.findall(r"`([\w:-]+)`", text_of(page)))


def test_the_table_of_finding_codes_has_those_of_the_source():
    assert manual.finding_codes() == set(surface.finding_codes())


def test_every_format_is_described():
    assert unmentioned([each.name for each in quantkit.formats()], "docs/formats.md") == set()


def test_every_promised_member_is_shown_in_the_user_docs():
    docs = text_of("docs/plugins.md") + text_of("docs/python.md")
    shown = set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`[^`\n]+`", docs, re.DOTALL))))
    assert {member for members in surface.DOCUMENTED.values() for member in members.split()} - shown == set()


def test_every_public_name_and_report_key_is_described():
    keys = [key for report in surface.reports() for key in report.model_fields]
    assert unmentioned([*keys, *(name for name in quantkit.__all__ if name[0].isupper())], "docs/python.md") == set()
