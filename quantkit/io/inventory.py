"""Which files of a folder or hub repository make up its checkpoint.

An output is what people upload, so the side files are chosen by an allow-list: the names that loaders read, the model
card and licence, and the files that those refer to.
"""

import posixpath
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from quantkit.core import limits
from quantkit.core.checkpoint import Json, Omission
from quantkit.core.errors import CheckpointError, refuse
from quantkit.io.containers.shards import INDEX, SINGLE, read_index
from quantkit.io.files import read_whole
from quantkit.io.json_files import parse_json

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
PROVENANCE = "quantkit.json"
ADAPTER_CONFIG = "adapter_config.json"
QUANTIZATION_CONFIG = re.compile(r"(hf_quant|quant|quantize|quantization)_config\.json")
# What transformers, vLLM, SGLang and sentence-transformers look for by name, weights apart.
LOADER_FILE = re.compile(
    rf"{QUANTIZATION_CONFIG.pattern}|(generation_|(audio_)?tokenizer_|(video_)?(pre)?processor_|router_)?config\.json"
    r"|(modules|config_sentence_transformers|sentence_[\w-]+_config)\.json"
    r"|(tokenizer(\.[\d.]+)?|tekken|special_tokens_map|added_tokens|(entity_|target_)?vocab|vocab-(src|tgt))\.json"
    r"|(byte_maps|emoji|normalizer|word_pronunciation|word_shape|alphabet|speaker_embeddings_path)\.json"
    r"|(merges|vocab|dict)\.txt|bpe\.codes|prophetnet\.tokenizer|[^/]+\.(spm|tiktoken)|tokenizer\.tok\.json"
    r"|[^/]*(tokenizer|tiktoken|spiece|sentencepiece|spm)[^/]*\.model(\.v\w+)?"
    r"|chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja"
)

_WEIGHT_FILE = re.compile(
    r"(\.(safetensors|gguf|pt|pth|ckpt|distcp|h5|msgpack|ot|tflite|onnx|onnx_data)|(model|optimizer|scheduler)[^/]*\.bin)"
    r"(\.index\.json)?(\.(bak|old|orig))?$"
)
_NUMBERED = re.compile(r"(.*)-(\d+)-of-(\d+)(\.safetensors|\.bin)")
_BIN, _BIN_INDEX = "pytorch_model.bin", "pytorch_model.bin.index.json"
_BIN_SHARD = re.compile(r"pytorch_model[-_]\d+-of-\d+\.bin")
_PARAMS = "params.json"
_PARAMS_IN_CONFIG = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "vocab_size": "vocab_size",
}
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
_STATE = re.compile(r"model|consolidated|optimizer|scheduler|rng_state|train")
_IMAGES = (".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp")
_IMPORT = re.compile(r"^[ \t]*(?:from +([\w.]+) +)?import +(\([^()]*\)|[\w., ]*)", re.MULTILINE)
_QUOTED = re.compile(r"""(?<=["'/])[\w.@+-]+(?=["'/])""")


class Inventory(NamedTuple):
    shards: list[str]
    weight_map: dict[str, str] | None
    """The index, if there is one."""
    side_files: list[str]
    ignored: list[Omission]
    """Other sets of weights, which would be stale beside a converted model."""
    index_file: str | None = None
    """The file that `weight_map` is from."""
    has_config: bool = False
    left_behind: Sequence[Omission] = ()
    """The files and folders that are neither weights nor side files."""


def is_weight_file(name: str) -> bool:
    return _WEIGHT_FILE.search(name) is not None


def is_clutter(name: str, is_folder: bool) -> bool:
    """Hidden folders (.git, .cache), Python's caches, the `._name` that macOS leaves beside a file, and secrets."""
    return (name.startswith(".") or name == "__pycache__") if is_folder else name.startswith(("._", ".env"))


def take_inventory(names: Collection[str], fetch: Callable[[str], Path], only: str | None = None) -> Inventory:
    """Sort relative file names into shards, side files and the rest. `only` names the one file to read."""
    if only is None:
        shards, weight_map, index = choose_weights(names, fetch)
    else:
        index = _BIN_INDEX if only.endswith(".bin") else INDEX
        shards, weight_map = [only], read_index(fetch(index)) if index in names else None
        indexed = set(weight_map.values()) if weight_map else set()
        if (only in indexed and len(indexed) > 1) or _missing_siblings(shards):
            raise refuse("missing-file", only, "is one shard of a larger checkpoint", "Name its folder instead.")
        if only not in indexed:
            weight_map, index = None, None

    read = {*shards, CONFIG, PROVENANCE, index}
    rest = sorted(name for name in names if name not in read)
    other_models = {name.rpartition("/")[0] + "/" for name in rest if "/" in name and is_weight_file(name)}
    inside_other = tuple(other_models)
    visible = {name for name in rest if not name.startswith(inside_other) and not name.endswith("/")}
    needed = _side_files(visible | ({CONFIG} & {*names}), fetch) if shards else set()
    side_files = [name for name in rest if name in needed]
    rest = [name for name in rest if name not in needed and not name.startswith(inside_other)]
    shown = shards[0] + (f" and {len(shards) - 1} more" if len(shards) > 1 else "") if shards else "none"
    # With an adapter's config in the output, transformers would look for the adapter there.
    others = [name for name in rest if is_weight_file(name) or name == ADAPTER_CONFIG] + sorted(other_models)
    adapter, other = "an adapter, which is not merged in", f"another set of weights; the set read is {shown}"
    ignored = [Omission(name, adapter if name.startswith("adapter_") else other) for name in others]
    in_use = {name.partition("/")[0] for name in (*needed, *shards, *other_models)}
    left = {name if name.partition("/")[0] in in_use else "".join(name.partition("/")[:2]) for name in rest}
    unneeded, disagrees = "not needed to load the model", f"it does not describe the same model as {CONFIG}"
    left_behind = [Omission(name, disagrees if name == _PARAMS else unneeded) for name in sorted(left - {*others})]
    return Inventory(shards, weight_map, side_files, ignored, index, CONFIG in names, left_behind)


def _side_files(names: set[str], fetch: Callable[[str], Path]) -> set[str]:
    """The files that the model needs to load, with its card and licence. Those that refer to others are fetched."""

    def text(name: str) -> str:
        path = fetch(name) if name in names else None
        try:
            return read_whole(path).decode("utf-8-sig", "replace") if path else ""
        except CheckpointError:  # The step that reads or copies a damaged file reports it.
            return ""

    def parsed(name: str, kind: type) -> Any:
        content = text(name).encode()
        try:
            return data if isinstance(data := parse_json(content, name), kind) else kind()
        except (ValueError, CheckpointError):
            return kind()

    modules = [module for module in parsed("modules.json", list) if isinstance(module, dict)]
    module_folders = tuple(f"{module.get('path')}/" for module in modules)
    kept = set()
    for name in names:
        folder, _, inner = name.partition("/")
        is_part = name.startswith(module_folders) or _PROCESSOR_FOLDER.fullmatch(folder)
        is_listed = any(pattern.fullmatch(name) for pattern in (LOADER_FILE, _CARD_OR_LICENCE, _EXTRAS))
        if is_listed or (is_part and LOADER_FILE.fullmatch(inner)):
            kept.add(name)
    configs = {name: parsed(name, dict) for name in sorted(kept) if name.endswith("config.json")}
    if _params_agree(parsed(_PARAMS, dict), configs.get(CONFIG, {})):
        kept.add(_PARAMS)
    if images := [name for name in names if name.lower().endswith(_IMAGES)]:
        card = text("README.md")
        kept.update(name for name in images if re.search(rf"[(\"'/ ]{re.escape(name)}", card))

    settings = [(name, *setting) for name, config in configs.items() for setting in _strings(config)]
    classes = [value for _, keys, value in settings if "auto_map" in keys or "custom_pipelines" in keys]
    classes += [str(module.get("type")) for module in modules]
    entries = [each.rpartition("--")[2].rpartition(".")[0].replace(".", "/") for each in classes]
    code = _remote_code([*entries, "custom_generate/generate"], names, text)
    source = "\n".join(code.values())
    # A data file is named in the code, in a setting that the code reads, or in a tokenizer's or processor's config.
    quoted, words = set(_QUOTED.findall(source)), set(re.findall(r"\w+", source))
    for name, keys, value in settings:
        if keys[-1] in words or (name != CONFIG and keys[-1].endswith(("_file", "_files"))):
            quoted.update(value.split("/"))
    for name in names - {_PARAMS, ADAPTER_CONFIG}:
        is_data = not is_weight_file(name) or (name.endswith((".pt", ".pth")) and not _STATE.search(name))
        if is_data and not name.startswith(".") and "." in name and quoted.issuperset(name.split("/")):
            kept.add(name)
    return kept | code.keys()


def _strings(data: object, keys: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], str]]:
    """Every string in a JSON value, with the keys that lead to it."""
    if isinstance(data, str):
        yield keys, data
    elif isinstance(data, list):
        for item in data:
            yield from _strings(item, keys)
    elif isinstance(data, dict):
        for key, item in data.items():
            yield from _strings(item, (*keys, key))


def _remote_code(modules: list[str], names: Collection[str], text: Callable[[str], str]) -> dict[str, str]:
    """The source of these modules, given as paths without ".py", and of all that they import. Nothing is run."""
    code: dict[str, str] = {}
    pending = list(modules)
    while pending:
        module = posixpath.normpath(pending.pop())
        for name in (f"{module}.py", f"{module}/__init__.py", posixpath.join(posixpath.dirname(module), "__init__.py")):
            if name in names and name not in code:
                code[name] = text(name)
                for package, imported in _IMPORT.findall(code[name].replace("\\\n", " ")):
                    dots = len(package) - len(package.lstrip("."))
                    start = [posixpath.dirname(name), *[".."] * (dots - 1)] if dots else []
                    base = posixpath.join(*start, *package[dots:].split("."))
                    members = re.findall(r"[\w.]+", imported)
                    pending += [base, *(posixpath.join(base, *member.split(".")) for member in members)]
    return code


def _params_agree(params: Json, config: Json) -> bool:
    """Whether a params.json in Mistral's layout gives the config's sizes, and no quantization that would be stale."""
    sizes = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    same = [params[key] == sizes[own] for key, own in _PARAMS_IN_CONFIG.items() if key in params and own in sizes]
    return "dim" in params and bool(same) and all(same) and not any(key.startswith("quantization") for key in params)


def choose_weights(
    names: Collection[str], fetch: Callable[[str], Path]
) -> tuple[list[str], dict[str, str] | None, str | None]:
    """The shards, with their index and its name. A download of one kind of weights often brings both indexes."""
    top = sorted(name for name in names if "/" not in name and not name.startswith("adapter_"))
    safetensors = [name for name in top if name.endswith(".safetensors")]
    kinds = (
        (INDEX, SINGLE, [name for name in safetensors if name.startswith(("model", "pytorch_model"))]),
        (_BIN_INDEX, _BIN, list(filter(_BIN_SHARD.fullmatch, top))),
    )
    unfulfilled = None
    for index, single, files in kinds:
        if index in names:
            weight_map = read_index(fetch(index))
            indexed = sorted(set(weight_map.values())), weight_map, index
            if any(file in names for file in indexed[0]) or (files and single not in names):
                return indexed
            unfulfilled = unfulfilled or indexed
        if single in names or files:
            return _whole_set([single] if single in names else files), None, None
    return unfulfilled or (_whole_set(safetensors), None, None)


def _whole_set(shards: list[str]) -> list[str]:
    if missing := _missing_siblings(shards):
        raise refuse("missing-file", missing, "is missing", "Fetch it.")
    return shards


def _missing_siblings(shards: list[str]) -> str | None:
    """The first file that names such as model-00001-of-00004.safetensors promise but the list lacks."""
    present = set(shards)
    matches = filter(None, map(_NUMBERED.fullmatch, shards))
    for (stem, width, total, suffix), example in {(m[1], len(m[2]), m[3], m[4]): m[0] for m in matches}.items():
        limits.SHARDS.check(int(total), example)
        first, *middle, last = (f"{stem}-{n:0{width}}-of-{total}{suffix}" for n in range(max(int(total), 1) + 1))
        # Some publishers count from zero, so either end completes the set.
        needed = middle if first in present else [*middle, last]
        if missing := next((name for name in needed if name not in present), None):
            return missing
    return None
