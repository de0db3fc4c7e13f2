"""quantkit and its plugins install from wheels and from a git URL, and then need nothing of the checkout."""

import json
import os
import re
import shlex
import shutil
import site
import subprocess
import venv

import pytest

from tests import ROOT

PLUGINS = "microscaling", "int4", "bnb", "mlx"
OFFLINE = "--quiet", "--no-index", "--no-deps", "--no-build-isolation"


@pytest.mark.real
@pytest.mark.skipif(not (ROOT / ".git").exists() or not shutil.which("git"), reason="needs git and a clone")
@pytest.mark.parametrize("origin", ["wheels", "git"])
def test_an_install_runs_the_first_command_of_the_readme(origin, smollm2, tmp_path):
    """The new environment borrows the dependencies. Their folder's .pth files, and so the checkout, stay out of it."""
    venv.create(home := tmp_path / "venv")
    (next(home.glob("lib/*/site-packages")) / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(program, *arguments):
        command = [home / "bin" / program, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    url = f"git+{ROOT.as_uri()}"
    packages = [url, *(f"{url}#subdirectory=plugins/{name}" for name in PLUGINS)]
    if origin == "wheels":
        run("python", "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", "wheels", *packages)
        packages = list(tmp_path.glob("wheels/*.whl"))
    run("python", "-m", "pip", "install", *OFFLINE, "--no-compile", "--ignore-installed", *packages)

    assert run("python", "-c", "import quantkit; print(quantkit.__file__)").startswith(str(home))
    tracked = subprocess.check_output(["git", "ls-tree", "-r", "--name-only", "HEAD", "quantkit"], cwd=ROOT, text=True)
    assert [name for name in tracked.splitlines() if not any(home.glob(f"lib/*/site-packages/{name}"))] == []
    found = {each["package"] for each in json.loads(run("quantkit", "formats", "--json"))}
    assert found >= {"quantkit", *(f"quantkit-{name}" for name in PLUGINS)}
    command, _, *rest = shlex.split(re.search(r"quantkit (convert .*)", (ROOT / "README.md").read_text("utf-8"))[1])
    assert run("quantkit", command, smollm2, *rest).endswith(f"vllm serve ./{rest[0]}\n")
