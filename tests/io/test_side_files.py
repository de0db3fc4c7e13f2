"""Which side files reach an output, and how often tokenizer.json is parsed."""

import gc
import json
import os
import shutil

import pytest

import quantkit
from quantkit.architectures import side_files
from quantkit.architectures.side_files import TOKENIZER, side_json
from quantkit.core.checkpoint import Checkpoint
from quantkit.testing.model import write_llama
from tests.executor.output.test_destination import write
from tests.support import tiny
from tests.support.hub_server import REPO


def test_a_checkpoint_parses_its_own_tokenizer_once():
    gc.collect()
    first, second = (Checkpoint("bf16", {}, {}, {TOKENIZER: content}) for content in (b'{"a": 1}', b'{"b": 2}'))
    assert side_json(first, TOKENIZER) is side_json(first, TOKENIZER)
    assert (side_json(second, TOKENIZER), side_json(first, TOKENIZER)) == ({"b": 2}, {"a": 1})


@pytest.mark.parametrize("to", ["fp8-block", "gguf:f16"])
def test_no_parsed_tokenizer_outlives_a_conversion(tmp_path, to):
    write_llama(tmp_path / "in")
    quantkit.convert(tmp_path / "in", tmp_path / "out", to, device="cpu")
    gc.collect()
    assert side_files._parse_tokenizer.cache_info().currsize == 0


WRITTEN = {"config.json", "model.safetensors", "quantkit.json"}
MODELING = """import os
from .layers.norm import Norm
from . import (
    rotary,
)
FILTERS = os.path.join(os.path.dirname(__file__), "assets", "mel.npz")
LABELS = config.labels
WEIGHTS = "pytorch_model.bin"
"""
NEEDED = {
    "README.md": "![Scores](figures/scores.png)",
    "figures/scores.png": "",
    **dict.fromkeys(("LICENSE-MODEL", "NOTICE.txt", "USE_POLICY.md", "qwen.tiktoken", "tokenizer.model.v3"), "text"),
    **dict.fromkeys(("chat_template.jinja", "additional_chat_templates/tools.jinja"), "{{ x }}"),
    **dict.fromkeys(("generation_config.json", "1_Pooling/config.json", "qformer_tokenizer/vocab.json"), "{}"),
    "modules.json": '[{"path": "", "type": "custom_st.Transformer"}, {"path": "1_Pooling"}]',
    "preprocessor_config.json": '{"auto_map": {"AutoImageProcessor": "images.Own"}, "means_file": "means.csv"}',
    "modeling_own.py": MODELING,
    "layers/norm.py": "from ..constants import EPSILON",
    **dict.fromkeys(("layers/__init__.py", "constants.py", "rotary.py", "custom_st.py", "images.py"), ""),
    **dict.fromkeys(("assets/mel.npz", "means.csv", "labels.txt"), "data"),
}
PRIVATE = (".netrc", ".git-credentials", "train.jsonl", "train.py", "own.nemo", "training_args.bin", "assets/me.png")
PRIVATE_FOLDERS = {"wandb/": "run-1/config.json", "runs/": "events.out", "data/": "README.md"}


@pytest.fixture
def training_folder(llama, tmp_path):
    """A model with remote code, in the folder where it was trained."""
    config = tiny.config_of(llama) | {"auto_map": {"AutoModel": "modeling_own.Own"}}
    config |= {"labels": "labels.txt", "train_file": "train.jsonl"}
    private = dict.fromkeys((*PRIVATE, *map("".join, PRIVATE_FOLDERS.items())), "private")
    return write(shutil.copytree(llama, tmp_path / "in"), NEEDED | private | {"config.json": json.dumps(config)})


@pytest.mark.parametrize("way", ["folder", "download", "stream", "snapshot"])
def test_only_what_the_model_needs_is_copied_and_the_rest_is_listed(training_folder, hub, tmp_path, convert, way):
    source = training_folder
    if way == "snapshot":
        source, blobs = tmp_path / "repo/snapshots/abc", tmp_path / "repo/blobs"
        blobs.mkdir(parents=True)
        for number, (name, content) in enumerate(tiny.files_of(training_folder).items()):
            (blobs / str(number)).write_bytes(content)
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            (source / name).symlink_to(os.path.relpath(blobs / str(number), (source / name).parent))
    elif way != "folder":
        hub.publish(training_folder)
        source = REPO
    folder, report = convert(source, "bf16", stream=way == "stream")
    assert tiny.files_of(folder).keys() == WRITTEN | NEEDED.keys()
    assert {each.name for each in report.dropped} == {*PRIVATE, *PRIVATE_FOLDERS}
    assert all(name in " ".join(report.warnings) for name in (*PRIVATE, *PRIVATE_FOLDERS))
    assert not any(name in hub.sent for name in PRIVATE)


@pytest.mark.parametrize(
    ("params", "copied"),
    [({"dim": 256}, True), ({"dim": 4096}, False), ({"dim": 256, "quantization": {}}, False), ({"lr": 0.1}, False)],
)
def test_params_json_is_copied_only_if_it_agrees_with_the_config(llama, tmp_path, convert, params, copied):
    folder, report = convert(
        write(shutil.copytree(llama, tmp_path / "in"), {"params.json": json.dumps(params)}), "bf16"
    )
    assert (folder / "params.json").exists() == copied
    assert [each.name for each in report.dropped] == ([] if copied else ["params.json"])


@pytest.mark.parametrize("to", ["bf16", "gguf:f16"])
def test_what_is_linked_from_outside_is_neither_copied_nor_embedded(tmp_path, convert, to):
    write_llama(source := tmp_path / "in")
    home = write(tmp_path / "home", {"diary.jinja": "{# my diary #}"})
    links = {"chat_template.jinja": home / "diary.jinja", "additional_chat_templates/": home}
    for name, target in links.items():
        (source / name).symlink_to(target)
    folder, report = convert(source, to)
    assert not any(b"my diary" in content for content in tiny.files_of(folder).values())
    assert {each.name for each in report.dropped if "outside" in each.reason} == links.keys()
