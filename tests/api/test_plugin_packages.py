"""The packages in plugins/: the example installed with pip, and all of them kept to the public API."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys

import pytest

import quantkit
from quantkit import api, testing
from quantkit.api import gguf, simd
from quantkit.core import plugins
from quantkit.formats import registry
from tests import ROOT

pytestmark = pytest.mark.slow

EXAMPLE = ROOT / "plugins/example"
MANUAL = (ROOT / "docs/plugins.md").read_text()


@pytest.fixture(scope="module")
def with_example(tmp_path_factory):
    """Runs Python where the example has been built and installed, away from its source."""
    root = tmp_path_factory.mktemp("example")
    install = "-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation", "--target", root / "site"
    path = os.pathsep.join(filter(None, [str(root / "site"), os.environ.get("PYTHONPATH")]))

    def run(*arguments):
        done = subprocess.run(
            [sys.executable, *arguments],
            capture_output=True,
            text=True,
            cwd=root,
            env=os.environ | {"PYTHONPATH": path},
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run(*install, shutil.copytree(EXAMPLE, root / "source"))
    (root / "source/quantkit_example.py").unlink()
    return run


def test_the_example_converts_inspects_and_scores_through_its_entry_point(with_example, trained, tmp_path):
    def command(*arguments):
        return json.loads(with_example("-m", "quantkit", *arguments, "--json"))

    assert {each["name"]: each["package"] for each in command("formats")}["lut4"] == "quantkit-example"
    assert (
        0.05 < command("convert", trained, tmp_path / "out", "--to", "lut4", "-o", "group=32")["relative_error"] < 0.1
    )
    assert json.loads((tmp_path / "out/quantkit.json").read_text())["plugins"] == {"quantkit-example": "0.1.0"}
    report = command("inspect", tmp_path / "out")
    assert (report["format"], report["parameters"]) == ("lut4", quantkit.inspect(trained).parameters)
    scores = command("perplexity", tmp_path / "out", "--baseline", trained, "--context", "64", "--windows", "4")
    assert 0 < scores["kl"] < 0.05
    assert scores["products"] == {"decoded": 14}


def test_the_examples_own_tests_pass(with_example):
    assert re.search(r"\b1\d passed", with_example("-m", "pytest", "-q", "source/tests"))


def test_the_tutorial_shows_the_example_as_it_is():
    source = (EXAMPLE / "quantkit_example.py").read_text()
    assert len(source.splitlines()) < 100
    files = source + (EXAMPLE / "pyproject.toml").read_text() + (EXAMPLE / "tests/test_lut4.py").read_text()
    tutorial = MANUAL[MANUAL.index("## Tutorial") : MANUAL.index("## Hooks")]
    blocks = re.findall(r"```(?:python|toml)\n(.*?)```", tutorial, re.DOTALL)
    assert len(blocks) >= 4
    assert [block for block in blocks if block not in files] == []


def test_the_manual_names_every_public_name():
    assert [name for name in (*api.__all__, *gguf.__all__, *testing.__all__) if f"`{name}" not in MANUAL] == []


def test_plugins_import_public_names_only():
    files = [*ROOT.glob("plugins/*/quantkit_*/*.py"), EXAMPLE / "quantkit_example.py"]
    used = set()
    for node in (node for file in files for node in ast.walk(ast.parse(file.read_text()))):
        if isinstance(node, ast.ImportFrom):
            used |= {f"{node.module}.{each.name}" for each in node.names}
        elif isinstance(node, ast.Import):
            used |= {each.name for each in node.names}
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "api":
            used.add(f"quantkit.api.{node.attr}")
    ours = {name for name in used if name.partition(".")[0] == "quantkit"}
    assert len(ours) > 25
    public = {f"{module.__name__}.{name}" for module in (api, simd) for name in module.__all__}
    assert ours - {"quantkit.api", *public} == set()


@pytest.mark.parametrize("package", ["quantkit-microscaling", "quantkit-int4"])
def test_the_core_knows_which_plugin_writes_each_format(package, monkeypatch):
    if package not in plugins.packages():
        pytest.skip(f"{package} is not installed")
    names = [each.name for each in quantkit.formats() if each.package == package and each.writable]
    assert names and not any(map(registry.install_hint_for_name, names))
    monkeypatch.setattr(plugins, "packages", dict)
    assert all(package in registry.install_hint_for_name(name) for name in names)
