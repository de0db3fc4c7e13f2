"""Which side files reach an output, and how often tokenizer.json is parsed."""

import gc
import hashlib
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
WORDS = config.vocab
WEIGHTS = "pytorch_model.bin"
"""
NEEDED = {
    "README.md": "![Scores](figures/scores.png)",
    "figures/scores.png": "",
    **dict.fromkeys(("LICENSE-MODEL", "NOTICE.txt", "USE_POLICY.md", "qwen.tiktoken", "tokenizer.model.v3"), "text"),
    **dict.fromkeys(("chat_template.jinja", "additional_chat_templates/tools.jinja"), "{{ x }}"),
    **dict.fromkeys(("generation_config.json", "1_Pooling/config.json", "qformer_tokenizer/vocab.json"), "{}"),
    "modules.json": '[{"path": "", "type": "custom_st.Transformer"}, {"path": "1_Pooling"}]',
    "preprocessor_config.json": '{"auto_map": {"AutoImageProcessor": "images.Own"}, "spm_file": "pieces.bpe"}',
    "modeling_own.py": MODELING,
    "layers/norm.py": "from ..constants import EPSILON",
    **dict.fromkeys(("layers/__init__.py", "constants.py", "rotary.py", "custom_st.py", "images.py"), ""),
    **dict.fromkeys(("assets/mel.npz", "pieces.bpe", "words.txt"), "data"),
}
PRIVATE = (".netrc", ".git-credentials", "train.jsonl", "train.py", "own.nemo", "training_args.bin", "assets/me.png")
PRIVATE_FOLDERS = {"wandb/": "run-1/config.json", "runs/": "events.out", "data/": "README.md"}


@pytest.fixture
def training_folder(llama, tmp_path):
    """A model with remote code, in the folder where it was trained."""
    config = tiny.config_of(llama) | {"auto_map": {"AutoModel": "modeling_own.Own"}}
    config |= {"vocab": "words.txt", "train_file": "train.jsonl"}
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
def test_private_files_and_data_that_are_linked_from_outside_stay_behind(tmp_path, convert, to):
    write_llama(source := tmp_path / "in")
    home = write(tmp_path / "home", {"diary.txt": "my diary", "README.md": "my diary", "data/vocab.txt": "my diary"})
    links = {"LICENSE": home / "diary.txt", "README.md": home / "README.md", "data/": home / "data"}
    for name, target in links.items():
        (source / name).symlink_to(target)
    folder, report = convert(source, to)
    assert not any(b"my diary" in content for content in tiny.files_of(folder).values())
    assert {each.name for each in report.dropped if "outside" in each.reason} == links.keys()


@pytest.mark.parametrize(
    ("name", "target"), [("chat_template.jinja", "diary.jinja"), ("additional_chat_templates/", "")]
)
def test_a_needed_file_that_links_to_an_unrelated_one_is_refused(llama, tmp_path, convert, name, target):
    source = shutil.copytree(llama, tmp_path / "in")
    (source / name).symlink_to(write(tmp_path / "home", {"diary.jinja": "my diary"}) / target)
    with pytest.raises(quantkit.CheckpointError, match=f"needs {name} to load"):
        convert(source, "bf16")


@pytest.mark.parametrize(
    ("place", "is_store"),
    [
        ("base/{name}", False),
        ("hub/models--a--b/blobs/{digest}", False),
        ("cache/files/md5/{digest:.2}/{digest}", True),
        ("objects/{digest:.2}/Zk/SHA256E--{digest}/SHA256E--{digest}", True),
    ],
)
def test_links_to_a_base_model_or_into_a_store_are_followed(tmp_path, convert, place, is_store):
    write_llama(source := tmp_path / "in")
    expected = tiny.files_of(convert(write(source, {"README.md": "card"}), "bf16")[0])
    for path in list(source.glob("*" if is_store else "tokenizer*")):
        target = tmp_path / place.format(name=path.name, digest=hashlib.sha256(path.read_bytes()).hexdigest())
        target.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(path.rename(target))
    assert tiny.files_of(convert(source, "bf16")[0]) == expected


def test_a_needed_folder_that_links_to_the_base_models_is_followed(llama, tmp_path, convert):
    source = write(shutil.copytree(llama, tmp_path / "in"), {"modules.json": '[{"path": "1_Pooling"}]'})
    (source / "1_Pooling").symlink_to(write(tmp_path / "base/1_Pooling", {"config.json": "{}"}))
    assert (convert(source, "bf16")[0] / "1_Pooling/config.json").exists()


CODE = {"processor_config.json": '{"auto_map": {"AutoProcessor": "own.Own"}}'}
SCRIPT = """'notes.txt'
# See "todo.txt".
KEYS, ROWS, FONT = "credentials.json", "data/rows.json", "SimSun.ttf"
URL, WORDS = "https://example.org/todo.txt", "data/vocab.txt"
if __name__ == "__main__":
    import local
    from .demo import run
    open("prompts.txt")
"""
SELECTIONS = {
    "licences": (
        {},
        "LICENSE.DeepSeek,LICENSE.llama,Llama-3.1-LICENSE.txt,LLAMA 3.1 COMMUNITY LICENSE AGREEMENT,licenses/MIT.txt",
        "license_key.txt,LICENSE_KEY,LICENSE.key,gurobi_license.txt,licenses/server.pem,licenses/customer_keys.csv,"
        "patents_train.txt,copyright_filtered_docs.txt,drivers_license.pdf,Termination_Notice_Jane_Doe.docx",
    ),
    "serving": ({}, "qwen_tool_parser.py,SYSTEM_PROMPT.txt,chat_template_think.jinja", "prompt_template_own.jinja"),
    "code": (
        CODE | {"own.py": SCRIPT},
        "SimSun.ttf,demo.py,data/vocab.txt",
        "notes.txt,todo.txt,credentials.json,data/rows.json,local.py,prompts.txt",
    ),
    "broken code": (CODE | {"own.py": "open('notes.txt'"}, "own.py", "notes.txt"),
    "settings": (
        {"tokenizer_config.json": '{"vocab_file": "/a/w.txt", "train_file": "a.txt", "dict_file": "patients.csv"}'},
        "w.txt",
        "a.txt,patients.csv",
    ),
    "package": (
        CODE | {"own.py": "from .vision.encoder import E\nSTATS = 'vision/stats.pt'"},
        "vision/encoder.py,vision/stats.pt",
        "vision/old.pt",
    ),
    "modules": (
        {"modules.json": '[{"path": ""}, {"path": "2_Dense"}]'},
        "2_Dense/config.json,2_Dense/model.safetensors,speech_tokenizer/model.safetensors",
        "2_Dense/.netrc,model.onnx",
    ),
    "images": (
        {"README.md": "<img src=figs/a.png> ![](my%20fig.png) [![](https://x.org/y/photo.jpg)](./b.png)\n[c]: c.png"},
        "figs/a.png,my fig.png,b.png,c.png",
        "photo.jpg,a.png",
    ),
}


@pytest.mark.parametrize("case", SELECTIONS)
def test_which_files_are_copied_and_which_are_listed(llama, tmp_path, convert, case):
    files, copied, left = SELECTIONS[case]
    source = write(shutil.copytree(llama, tmp_path / "in"), dict.fromkeys(f"{copied},{left}".split(","), "{}") | files)
    folder, report = convert(source, "bf16")
    assert tiny.files_of(folder).keys() == {*WRITTEN, *files, *copied.split(",")}
    assert {each.name for each in report.dropped} == {*left.split(",")}


def test_a_gguf_output_reports_the_other_model_that_it_cannot_hold(tmp_path, convert):
    write_llama(source := tmp_path / "in")
    write(source, {"speech_tokenizer/model.safetensors": "codec"})
    assert "Left out speech_tokenizer/model.safetensors" in " ".join(convert(source, "gguf:f16")[1].warnings)
