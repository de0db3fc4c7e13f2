import itertools
import os
from pathlib import Path

import pytest
import torch

pytest.register_assert_rewrite("tiny", "oracles")

import tiny  # noqa: E402

import quantkit  # noqa: E402

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as the kernels are imported


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("source") / "llama", tiny.llama())


@pytest.fixture(scope="session")
def llama8(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source") / "llama8"
    return tiny.save(folder, tiny.block_fp8(tiny.llama()), quantization_config=tiny.BLOCK_FP8)


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    import language
    import oracles

    return language.train(tmp_path_factory.mktemp("trained"), oracles.CONFIGS["llama"](), 60, batch=6, context=96)


@pytest.fixture
def convert(tmp_path):
    """Converts into a new folder. Returns the folder and the report."""
    numbers = itertools.count()

    def run(source, to, **arguments):
        folder = tmp_path / f"out{next(numbers)}"
        return folder, quantkit.convert(source, folder, to, **arguments)

    return run


def download(repo_id):
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repo_id, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
    except Exception as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"cannot download {repo_id}: {type(error).__name__}")


@pytest.fixture(scope="session")
def smollm2():
    return download("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def real_weights(request):
    """SmolLM2, or on a machine with no network a folder that holds some of its tensors."""
    folder = os.environ.get("QUANTKIT_TEST_WEIGHTS")
    return Path(folder) if folder else request.getfixturevalue("smollm2")
