"""The allow-list of side files: the files besides the weights that a conversion copies to its output.

People upload outputs, so nothing is copied by default. The list holds the files that loaders look for by name, the
model card and licence, and the images, remote code and data that those refer to.
"""

import posixpath
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from quantkit.core.checkpoint import Json
from quantkit.core.errors import CheckpointError
from quantkit.io.files import ADAPTER_CONFIG, CONFIG, QUANTIZATION_CONFIG, is_weight_file, read_whole
from quantkit.io.json_files import parse_json

# The files other than weights that transformers, vLLM, SGLang and sentence-transformers look for by name.
LOADER_FILE = re.compile(
    rf"{QUANTIZATION_CONFIG.pattern}|(generation_|(audio_)?tokenizer_|(video_)?(pre)?processor_|router_)?config\.json"
    r"|(modules|config_sentence_transformers|sentence_[\w-]+_config)\.json"
    r"|(tokenizer(\.[\d.]+)?|tekken|special_tokens_map|added_tokens|(entity_|target_)?vocab|vocab-(src|tgt))\.json"
    r"|(byte_maps|emoji|normalizer|word_pronunciation|word_shape|alphabet|speaker_embeddings_path)\.json"
    r"|(merges|vocab|dict)\.txt|bpe\.codes|prophetnet\.tokenizer|[^/]+\.(spm|tiktoken)|tokenizer\.tok\.json"
    r"|[^/]*(tokenizer|tiktoken|spiece|sentencepiece|spm)[^/]*\.model(\.v\w+)?"
    r"|chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja"
)
_CARD_OR_LICENCE = re.compile(
    r"(readme|model_?card)([-_.]\w\w([-_]\w\w)?)?(\.(md|txt|rst|json))?|licen[sc]es/[^/]+"
    r"|([\w -]+[-_ ])?(licen[sc]es?|notices?|copying|copyright|use[-_]policy|terms[-_]of[-_]use|patents)"
    r"([-_ ][\w -]+(\.\d+)*|\.(apache|mit|model|code|lesser))?(\.(md|txt|rst|pdf|html|docx))?|\.gitattributes",
    re.IGNORECASE,
)
# Alternative chat templates, custom decoding, Wav2Vec2's n-gram decoder, and Qwen2.5-Omni's and Bark's voices.
_EXTRAS = re.compile(
    r"[^/]*template[^/]*\.jinja2?|custom_generate/(generate\.py|requirements\.txt)"
    r"|language_model/(attrs\.json|unigrams\.txt|[^/]+\.(arpa|bin|binary))|spk_dict\.pt|speaker_embeddings/.+\.npy"
)
_PROCESSOR_FOLDER = re.compile(r"\w*(tokenizer|processor|feature_extractor)")
_CHECKPOINT_STATE = re.compile(r"model|consolidated|optimizer|scheduler|rng_state|train")
_IMAGES = (".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp")
_IMPORT = re.compile(r"^[ \t]*(?:from +([\w.]+) +)?import +(\([^()]*\)|[\w., ]*)", re.MULTILINE)
_QUOTED_NAME = re.compile(r"""(?<=["'/])[\w.@+-]+(?=["'/])""")

PARAMS = "params.json"  # the config of Mistral's own layout
_PARAMS_TO_CONFIG = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "vocab_size": "vocab_size",
}


class _Files(NamedTuple):
    """Reads candidate files. A missing or corrupt one counts as empty: the step that loads or copies it reports it."""

    names: set[str]
    fetch: Callable[[str], Path]

    def text(self, name: str) -> str:
        path = self.fetch(name) if name in self.names else None
        try:
            return read_whole(path).decode("utf-8-sig", "replace") if path else ""
        except CheckpointError:
            return ""

    def json(self, name: str, kind: type) -> Any:
        content = self.text(name).encode()
        try:
            return data if isinstance(data := parse_json(content, name), kind) else kind()
        except (ValueError, CheckpointError):
            return kind()


def select_side_files(names: set[str], fetch: Callable[[str], Path]) -> set[str]:
    """Return the allowed files among `names`. `fetch` is called for the files that may refer to others."""
    files = _Files(names, fetch)
    modules = [module for module in files.json("modules.json", list) if isinstance(module, dict)]
    module_folders = tuple(f"{module.get('path')}/" for module in modules)  # of sentence-transformers
    kept = {name for name in names if _is_allowed_by_name(name, module_folders)}
    configs = {name: files.json(name, dict) for name in sorted(kept) if name.endswith("config.json")}
    if _params_match_config(files.json(PARAMS, dict), configs.get(CONFIG, {})):
        kept.add(PARAMS)
    if images := [name for name in names if name.lower().endswith(_IMAGES)]:
        card = files.text("README.md")
        kept.update(name for name in images if re.search(rf"[(\"'/ ]{re.escape(name)}", card))

    classes = [value for keys, value in _strings([*configs.values()]) if {"auto_map", "custom_pipelines"} & {*keys}]
    code = _remote_code(files, [*classes, *(str(module.get("type")) for module in modules)])
    return kept | code.keys() | _data_files(names, configs, "\n".join(code.values()))


def _is_allowed_by_name(name: str, module_folders: tuple[str, ...]) -> bool:
    folder, _, inner = name.partition("/")
    if (name.startswith(module_folders) or _PROCESSOR_FOLDER.fullmatch(folder)) and LOADER_FILE.fullmatch(inner):
        return True
    return any(pattern.fullmatch(name) for pattern in (LOADER_FILE, _CARD_OR_LICENCE, _EXTRAS))


def _params_match_config(params: Json, config: Json) -> bool:
    """Whether params.json gives the same sizes as config.json, and no quantization settings that would be stale."""
    sizes = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    same = [params[key] == sizes[hf] for key, hf in _PARAMS_TO_CONFIG.items() if key in params and hf in sizes]
    return "dim" in params and bool(same) and all(same) and not any(key.startswith("quantization") for key in params)


def _remote_code(files: _Files, classes: list[str]) -> dict[str, str]:
    """Return the source of the modules that define `classes`, and of all that they import, by file. Nothing is run."""
    # A class is named as "module.Class" or "owner/repo--module.Class". Modules are handled as paths without ".py".
    pending = [each.rpartition("--")[2].rpartition(".")[0].replace(".", "/") for each in classes]
    pending.append("custom_generate/generate")
    code: dict[str, str] = {}
    while pending:
        module = posixpath.normpath(pending.pop())
        for name in (f"{module}.py", f"{module}/__init__.py", posixpath.join(posixpath.dirname(module), "__init__.py")):
            if name in files.names and name not in code:
                code[name] = files.text(name)
                pending += _imported_modules(code[name], posixpath.dirname(name))
    return code


def _imported_modules(source: str, folder: str) -> Iterator[str]:
    """Yield the path of everything that a module in `folder` imports. Any imported name may be a submodule."""
    for package, imported in _IMPORT.findall(source.replace("\\\n", " ")):
        dots = len(package) - len(package.lstrip("."))
        start = [folder, *[".."] * (dots - 1)] if dots else []
        yield (base := posixpath.join(*start, *package[dots:].split(".")))
        yield from (posixpath.join(base, *member.split(".")) for member in re.findall(r"[\w.]+", imported))


def _data_files(names: set[str], configs: dict[str, Json], code: str) -> set[str]:
    """Find the files named in remote code, in a setting that it reads, or in a tokenizer's or processor's config."""
    mentioned, identifiers = set(_QUOTED_NAME.findall(code)), set(re.findall(r"\w+", code))
    for file, config in configs.items():
        for (*_, key), value in _strings(config):
            if key in identifiers or (file != CONFIG and key.endswith(("_file", "_files"))):
                mentioned.update(value.split("/"))

    def may_be_data(name: str) -> bool:
        if is_weight_file(name) and (not name.endswith((".pt", ".pth")) or _CHECKPOINT_STATE.search(name)):
            return False
        return "." in name and not name.startswith(".") and name not in (PARAMS, ADAPTER_CONFIG)

    return {name for name in names if may_be_data(name) and mentioned.issuperset(name.split("/"))}


def _strings(data: object, keys: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yield every string in a JSON value, as (the keys that lead to it, the string)."""
    if isinstance(data, str):
        yield keys, data
    elif isinstance(data, list):
        for item in data:
            yield from _strings(item, keys)
    elif isinstance(data, dict):
        for key, item in data.items():
            yield from _strings(item, (*keys, key))
