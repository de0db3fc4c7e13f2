"""Fixtures for the tests of quantkit and of its plugins."""

import itertools
import os
import subprocess
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.support import hub_server

pytest.register_assert_rewrite("tests.support.tiny", "tests.support.oracles", "tests.support.packed")

import quantkit  # noqa: E402
from quantkit.core import plugins  # noqa: E402
from tests.support import macos, tiny  # noqa: E402

MODEL_FILES = {"config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}
MODEL_FILES |= {"merges.txt", "special_tokens_map.json", "vocab.json", "preprocessor_config.json", "chat_template.json"}
SLOW_FIXTURES = {"trained", "exports", "smollm2", "smolvlm", "real_weights"}
HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as the kernels are imported


def pytest_configure(config):
    if config.getoption("numprocesses"):
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # each worker has one core


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def as_macos():
    with pytest.MonkeyPatch.context() as patch:
        if os.environ.get("QUANTKIT_TEST_AS_MACOS"):
            macos.pretend(patch)
        yield


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("source") / "llama", tiny.llama())


@pytest.fixture(scope="session")
def llama8(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source") / "llama8"
    return tiny.save(folder, tiny.block_fp8(tiny.llama()), quantization_config=tiny.BLOCK_FP8)


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    from tests.support import language, oracles

    return language.train(tmp_path_factory.mktemp("trained"), oracles.CONFIGS["llama"](), 60, batch=6, context=96)


@pytest.fixture
def convert(tmp_path):
    """Converts into a new folder. Returns the folder and the report.

    Most tiny models cannot be run, so `int8` is rounded plainly here. Give `calibrate=None` for its default smoothing.
    """
    numbers = itertools.count()

    def run(source, to, **arguments):
        folder = tmp_path / f"out{next(numbers)}"
        arguments = {"calibrate": "none"} | arguments if to == "int8" else arguments
        return folder, quantkit.convert(source, folder, to, **arguments)

    return run


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A loopback server in the hub's place, with an empty cache, temporary folder and login, and no pauses."""
    from huggingface_hub import constants, file_download
    from huggingface_hub.utils import _http

    with hub_server.serving() as server:
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_TOKEN_PATH": str(tmp_path / "no-token"),
            "HF_HUB_DOWNLOAD_TIMEOUT": 1,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_OFFLINE": False,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        for module in (_http, file_download):
            monkeypatch.setattr(module, "time", SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None}))
        monkeypatch.delenv("HF_TOKEN", raising=False)
        (tmp_path / "tmp").mkdir()
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
        yield server


@pytest.fixture
def without_plugins(monkeypatch):
    """As if only quantkit itself were installed."""
    own = [entry for entry in plugins.entry_points(group="quantkit") if entry.dist.name == "quantkit"]
    monkeypatch.setattr(plugins, "entry_points", lambda group: own)
    plugins.clear_cache()
    yield
    plugins.clear_cache()


@pytest.fixture(scope="session")
def exports(tmp_path_factory):
    """A folder with a model, `source`, and what tests/support/peer_exports.py makes of it with other tools."""
    from quantkit.testing.model import write_llama

    if not (python := os.environ.get("QUANTKIT_TEST_PEER")):
        pytest.skip("needs QUANTKIT_TEST_PEER, a Python with the outside tools that .ci/run installs")
    root = tmp_path_factory.mktemp("exports")
    write_llama(root / "source")
    command = [python, Path(__file__).parent / "tests/support/peer_exports.py", root / "source", root]
    run = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert run.returncode == 0, run.stderr[-3000:]
    return root


def download(repo_id):
    """The model's own files alone: some mirrors serve no others, nor the tree that `snapshot_download` asks for."""
    from huggingface_hub import hf_hub_download, model_info

    try:
        for file in model_info(repo_id).siblings:
            if file.rfilename in MODEL_FILES:
                hf_hub_download(repo_id, file.rfilename)
        return Path(hf_hub_download(repo_id, "config.json")).parent
    except Exception as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"cannot download {repo_id}: {type(error).__name__}")


@pytest.fixture(scope="session")
def smollm2():
    return download("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def smolvlm():
    return download("HuggingFaceTB/SmolVLM-256M-Instruct")


@pytest.fixture(scope="session")
def real_weights(request):
    """SmolLM2, or on a machine with no network a folder that holds some of its tensors."""
    folder = os.environ.get("QUANTKIT_TEST_WEIGHTS")
    return Path(folder) if folder else request.getfixturevalue("smollm2")
