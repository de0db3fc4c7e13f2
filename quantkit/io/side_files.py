"""The allow-list of side files: the files besides the weights that a conversion copies to its output.

People upload outputs, so nothing is copied by default. The list holds the files that loaders look for by name, the
model card and licence, and the images, remote code and data that those refer to.
"""

import ast
import posixpath
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from quantkit.core.checkpoint import Json
from quantkit.core.errors import CheckpointError
from quantkit.io.files import ADAPTER_CONFIG, CONFIG, MODULES, QUANTIZATION_CONFIG, is_weight_file, read_whole
from quantkit.io.json_files import read_json, read_json_list

# The files that mean the same in every checkpoint, so that none of them can be a user's own file of the same name.
STANDARD_FILE = re.compile(
    rf"{QUANTIZATION_CONFIG.pattern}|(generation_|(audio_)?tokenizer_|(video_)?(pre)?processor_|sentence_bert_)?config\.json"
    r"|(modules|config_sentence_transformers|tokenizer|tekken|special_tokens_map|added_tokens)\.json"
    r"|(tokenizer|tiktoken|spiece|spm|sentencepiece(\.bpe)?)\.model(\.v\w+)?"
    r"|chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja"
)
# The files other than weights that transformers, vLLM, SGLang and sentence-transformers look for by name.
_LOADER_FILE = re.compile(
    rf"{STANDARD_FILE.pattern}|(router|sentence_[\w-]+)_config\.json"
    r"|(tokenizer\.([\d.]+|tok)|(entity_|target_)?vocab|vocab-(src|tgt))\.json"
    r"|(byte_maps|emoji|normalizer|word_pronunciation|word_shape|alphabet|speaker_embeddings_path)\.json"
    r"|(merges|vocab|dict)\.txt|bpe\.codes|prophetnet\.tokenizer|[^/]+\.(spm|tiktoken)"
    r"|[^/]*(tokenizer|tiktoken|spiece|sentencepiece|spm)[^/]*\.model(\.v\w+)?"
)
# A processor's subfolder, custom decoding, Wav2Vec2's n-gram decoder, and Qwen2.5-Omni's and Bark's voices.
_EXTRAS = re.compile(
    rf"\w*(tokenizer|processor|feature_extractor)/({_LOADER_FILE.pattern})?|additional_chat_templates/"
    r"|custom_generate/(generate\.py|requirements\.txt)?"
    r"|language_model/(attrs\.json|unigrams\.txt|[^/]+\.(arpa|bin|binary))?|spk_dict\.pt|speaker_embeddings/.+\.npy"
)
_LICENCE = r"licen[sc]es?|notices?|copying|copyright|use[-_ ]policy|terms[-_ ]of[-_ ]use|(?-i:PATENTS)"
# Cards, licences, and the files that a user passes to an engine by hand. A licence's name may have only known words,
# since license_key.txt and drivers_license.pdf have the same shape.
_OPTIONAL = re.compile(
    r"(?i)(readme|model_?card)([-_.]\w\w([-_]\w\w)?)?(\.(md|txt|rst|json))?|\.gitattributes|system_prompt\.txt"
    rf"|[^/]*chat_template[^/]*\.jinja2?|[^/]*tool[^/]*parser[^/]*\.py|(licen[sc]es/|(?=.*({_LICENCE})))(({_LICENCE}"
    r"|models?|code|weights|community|research|open|source|third|party|acceptable|prohibited|agreement|for|non|meta"
    r"|commercial|apache|mit|bsd|clause|[al]?gpl|lesser|cc|by|nc|sa|rail|llama|gemma|qwen|tongyi|qianwen|deepseek"
    r"|mistral|nvidia|falcon|phi|yi|(chat)?glm|baichuan|internlm|hunyuan|kimi|minimax|exaone|granite|olmo|en|zh|cn"
    r"|v?\d\d?(?!\d))[-_. ]*)+(\.(md|txt|rst|pdf|html|docx))?"
)
_PRIVATE = re.compile(  # hidden files, datasets and credentials
    r"(?i)((^|/)\.|(?<![a-z])(jsonl|ndjson|csv|tsv|parquet|arrow|xlsx?|sqlite|db|logs?|wandb|data(sets?)?|corpus|dev"
    r"|test|train(ing|er)?|val(id(ation)?)?|eval|credentials?|creds|secrets?|passwords?|(api)?keys?|token|o?auth"
    r"|account|cookies|private|rsa|pem|p12|pfx|env)(?![a-z]))(?!.*/(vocab|merges|tokenizer)\.(txt|json|model)$)"
)
_VOCABULARY_SETTING = re.compile(r"(^|_)(vocab|merges|tokenizer|tiktoken|spm|sp_model|sentencepiece|bpe|dict|lexicon)")
_CHECKPOINT_STATE = re.compile(r"model|consolidated|optimizer|scheduler|rng_state")
_IMAGES = (".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp")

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

    names: Collection[str]
    fetch: Callable[[str], Path | bytes]

    def text(self, name: str) -> str:
        path = self.fetch(name) if name in self.names else None
        try:
            return read_whole(path).decode("utf-8-sig", "replace") if path else ""
        except CheckpointError:
            return ""

    def json(self, name: str) -> Json:
        path = self.fetch(name) if name in self.names else None
        try:
            return read_json(path) if path else {}
        except CheckpointError:
            return {}


def select_side_files(names: set[str], fetch: Callable[[str], Path]) -> set[str]:
    """Return the allowed files among `names`. `fetch` is called for the files that may refer to others."""
    files = _Files(names, fetch)
    listed = read_json_list(fetch(MODULES)) if MODULES in names else []  # a corrupt one would lose the modules
    modules = [module for module in listed if isinstance(module, dict)]
    paths = (posixpath.normpath(str(module.get("path"))) for module in modules)
    whole_folders = ("speech_tokenizer/", *(f"{path}/" for path in paths))  # with their weights
    kept = {name for name in names if any(pattern.fullmatch(name) for pattern in (_LOADER_FILE, _OPTIONAL, _EXTRAS))}
    kept.update(name for name in names if name.startswith(whole_folders) and not _PRIVATE.search(name))
    configs = {name: files.json(name) for name in sorted(kept) if name.endswith("config.json")}
    if _params_match_config(files.json(PARAMS), configs.get(CONFIG, {})):
        kept.add(PARAMS)
    if images := [name for name in names if name.lower().endswith(_IMAGES)]:
        card = unquote(re.sub(r"""//[^\s"')>]+""", "", files.text("README.md")))  # without its URLs
        kept.update(name for name in images if re.search(rf"""([(<"'=]|\]:)\s*(\.?/)?{re.escape(name)}""", card))

    classes = [value for keys, value in _strings([*configs.values()]) if {"auto_map", "custom_pipelines"} & {*keys}]
    code = _remote_code(files, [*classes, *(str(module.get("type")) for module in modules)])
    return kept | code.keys() | _data_files(names, configs, [node for nodes in code.values() for node in nodes])


def vocabulary_names(names: Collection[str], fetch: Callable[[str], Path | bytes]) -> set[str]:
    """Return the plain vocabulary files of a checkpoint's kind of tokenizer, whether or not they exist."""
    text = _Files(names, fetch).text("tokenizer.json" if "tokenizer.json" in names else "tokenizer_config.json")
    return {"vocab.txt"} if re.search(r'"type": *"WordPiece"|BertTokenizer', text) else {"vocab.json", "merges.txt"}


def is_licence(name: str) -> bool:
    return is_optional(name) and bool(re.search(f"(?i){_LICENCE}", name))


def is_optional(name: str) -> bool:
    """Whether a model loads without this side file, as it does without its card, licence and images."""
    return bool(_OPTIONAL.fullmatch(name) or name.lower().endswith(_IMAGES)) and not STANDARD_FILE.fullmatch(name)


def _params_match_config(params: Json, config: Json) -> bool:
    """Whether params.json gives the same sizes as config.json, and no quantization settings that would be stale."""
    sizes = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    same = [params[key] == sizes[hf] for key, hf in _PARAMS_TO_CONFIG.items() if key in params and hf in sizes]
    return "dim" in params and bool(same) and all(same) and not any(key.startswith("quantization") for key in params)


def _remote_code(files: _Files, classes: list[str]) -> dict[str, list[ast.AST]]:
    """Return the syntax of the modules that define `classes`, and of all that they import, by file. Nothing is run."""
    # A class is named as "module.Class" or "owner/repo--module.Class". Modules are handled as paths without ".py".
    pending = [each.rpartition("--")[2].rpartition(".")[0].replace(".", "/") for each in classes]
    pending.append("custom_generate/generate")
    code: dict[str, list[ast.AST]] = {}
    while pending:
        module = posixpath.normpath(pending.pop())
        if (linked_folder := module.partition("/")[0] + "/") in files.names and not _PRIVATE.search(linked_folder):
            code[linked_folder] = []
        for name in (f"{module}.py", f"{module}/__init__.py", posixpath.join(posixpath.dirname(module), "__init__.py")):
            if name in files.names and name not in code:
                code[name] = _parse_code(files.text(name))
                pending += _imported_modules(code[name], posixpath.dirname(name))
    return code


def _parse_code(source: str) -> list[ast.AST]:
    """Return a module's syntax nodes, without docstrings and the block that runs only when the module is a script."""
    try:
        with warnings.catch_warnings(action="ignore"):  # of invalid escape sequences
            nodes: list[ast.AST] = [ast.parse(source)]
        for node in nodes:
            if isinstance(node, ast.If) and {*ast.unparse(node.test).split()} == {"__name__", "==", "'__main__'"}:
                # transformers requires the file of every relative import, even of one that never runs.
                nodes += [*node.orelse, *(each for each in ast.walk(node) if getattr(each, "level", 0))]
            elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
                nodes += ast.iter_child_nodes(node)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []
    return nodes


def _imported_modules(nodes: Iterable[ast.AST], folder: str) -> Iterator[str]:
    """Yield the path of everything that a module in `folder` imports. Any imported name may be a submodule."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name.replace(".", "/") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = [folder, *[".."] * (node.level - 1)] if node.level else []
            yield (base := posixpath.join(*start, *(node.module or "").split(".")))
            yield from (posixpath.join(base, alias.name) for alias in node.names)


def _data_files(names: set[str], configs: dict[str, Json], code: list[ast.AST]) -> set[str]:
    """Find the files that a string in remote code or a vocabulary setting names, except datasets and credentials."""
    paths = [node.value for node in code if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    settings = _strings([*configs.values()])
    paths += [value for (*_, key), value in settings if _VOCABULARY_SETTING.search(key) and not _PRIVATE.search(key)]
    mentioned = {part for path in paths if not re.search(r"\s|://", path) for part in path.split("/")}

    def may_be_data(name: str) -> bool:
        if is_weight_file(name) and (not name.endswith((".pt", ".pth")) or _CHECKPOINT_STATE.search(name)):
            return False
        return "." in name and not _PRIVATE.search(name) and name not in (PARAMS, ADAPTER_CONFIG)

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
