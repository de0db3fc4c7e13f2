"""An embedding model's sentence-transformers modules, to and from GGUF's `pooling_type`.

For the architectures that quantkit writes, llama.cpp can pool and normalize, and has no place for any other module.
"""

import posixpath
from typing import NamedTuple

from quantkit.architectures.side_files import side_bytes, side_json
from quantkit.core.checkpoint import Checkpoint, Json
from quantkit.core.errors import Finding, refuse
from quantkit.core.losses import MODULE_LOST, TOKENIZER_DIFFERS
from quantkit.io.containers.gguf import Metadata, Value
from quantkit.io.files import CONFIG, MODULES
from quantkit.io.json_files import Config, dump_json, parse_config, read_json_list

_KEY, _NORMALIZED = "pooling_type", "quantkit.normalized"
_TYPES = {"mean": 1, "cls": 2, "lasttoken": 3}
_FLAGS = {  # before `pooling_mode`, each mode had a flag
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_PACKAGE = "sentence_transformers."
_USE_A_FOLDER = "A safetensors format keeps every module."


class _Module(Config):
    type: str = "module of no type"
    path: str = ""

    @property
    def kind(self) -> str:
        """The name of one of sentence-transformers' own classes, which have moved between its packages, or `type`."""
        return self.type.rpartition(".")[2] if self.type.startswith(_PACKAGE) else self.type


class _PoolingConfig(Config):
    pooling_mode: str | list[str] | None = None
    include_prompt: bool = True
    flags: dict[str, bool | None]

    @property
    def modes(self) -> list[str]:
        stated = [self.pooling_mode] if isinstance(self.pooling_mode, str) else self.pooling_mode
        flagged = [mode for mode, flag in _FLAGS.items() if self.flags.get(flag)]
        return [mode.lower() for mode in stated or flagged or ["mean"]]


class Pooling(NamedTuple):
    keys: Metadata
    losses: list[Finding]
    notes: list[str]


def export_pooling(checkpoint: Checkpoint, architecture: str) -> Pooling:
    """Return an embedding model's pooling keys, and the modules that GGUF would lose. Other models get none."""
    out = Pooling({}, [], [])
    if MODULES not in checkpoint.side_files:
        return out
    for entry in read_json_list(side_bytes(checkpoint, MODULES), MODULES):
        module = parse_config(_Module, entry, MODULES)
        if module.kind == "Pooling" and not out.keys:
            _add_pooling(checkpoint, module, architecture, out)
        elif module.kind == "Normalize" and out.keys:
            out.keys[_NORMALIZED] = Value("bool", True)
        elif module.kind not in ("Transformer", "Dropout", "Normalize"):
            name = f"{module.path}/" if module.path else MODULES
            message = (
                f"llama.cpp's {architecture} has no place for the {module.kind} module in {name}, so the GGUF gives "
                "other embeddings or scores than the model."
            )
            out.losses.append(Finding(MODULE_LOST, name, message, _USE_A_FOLDER))
    if side_json(checkpoint, file := "sentence_bert_config.json").get("do_lower_case"):
        message = f"{file} sets do_lower_case, and llama.cpp keeps the text's case."
        out.losses.append(Finding(TOKENIZER_DIFFERS, file, message, "Choose another format."))
    if prompt := side_json(checkpoint, file := "config_sentence_transformers.json").get("default_prompt_name"):
        out.notes.append(f"llama.cpp adds no prompt. Start each text with the prompt {prompt!r} of {file}.")
    if out.keys:
        out.notes.append("To serve embeddings, start llama-server with --embeddings.")
    if out.keys.get(_NORMALIZED) == Value("bool", False):
        out.notes.append("This model does not normalize its embeddings. For the same, set embd_normalize to -1.")
    return out


def _add_pooling(checkpoint: Checkpoint, module: _Module, architecture: str, out: Pooling) -> None:
    if (file := posixpath.normpath(posixpath.join(module.path, CONFIG))) not in checkpoint.side_files:
        raise refuse("missing-file", file, f"is missing, though {MODULES} takes the pooling from it", "Fetch it.")
    settings = side_json(checkpoint, file)
    config = parse_config(
        _PoolingConfig, settings | {"flags": {key: settings.get(key) for key in _FLAGS.values()}}, file
    )
    mode = " and ".join(config.modes)
    if mode in _TYPES:
        out.keys.update({f"{architecture}.{_KEY}": Value("u32", _TYPES[mode]), _NORMALIZED: Value("bool", False)})
    else:
        message = f"{file} pools by {mode}, and llama.cpp pools only by one of {', '.join(_TYPES)}."
        out.losses.append(Finding(MODULE_LOST, file, message, _USE_A_FOLDER))
    if not config.include_prompt and mode != "lasttoken":
        message = f"{file} has include_prompt off, and llama.cpp pools over the prompt too."
        out.losses.append(Finding(MODULE_LOST, file, message, _USE_A_FOLDER))


def import_pooling(values: Json, architecture: str, width: int) -> dict[str, bytes]:
    """Return the files with which sentence-transformers embeds as llama.cpp does, if the GGUF names a pooling."""
    stated = values.get(f"{architecture}.{_KEY}")
    if not (mode := next((mode for mode, number in _TYPES.items() if number == stated), None)):
        return {}
    kinds = ["Transformer", "Pooling", "Normalize"][: 3 if values.get(_NORMALIZED, True) else 2]
    modules = [
        {"idx": at, "name": str(at), "path": f"{at}_{kind}" if at else "", "type": f"{_PACKAGE}models.{kind}"}
        for at, kind in enumerate(kinds)
    ]
    pooling = {"word_embedding_dimension": width} | {flag: each == mode for each, flag in _FLAGS.items()}
    return {MODULES: dump_json(modules), f"1_Pooling/{CONFIG}": dump_json(pooling)}
