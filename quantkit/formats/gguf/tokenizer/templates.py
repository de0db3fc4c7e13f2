"""Chat templates: from Hugging Face files to the `tokenizer.chat_template*` keys, and back."""

import re

from quantkit.architectures.side_files import TOKENIZER_CONFIG, side_json, side_text
from quantkit.core.checkpoint import Checkpoint
from quantkit.core.errors import CheckpointError
from quantkit.core.names import first_few
from quantkit.formats.gguf.tokenizer.vocabulary import is_utf8
from quantkit.io.containers.gguf import Metadata, Value

TEMPLATE_KEY = "tokenizer.chat_template"
_FILE = "chat_template.jinja"
_FOLDER = "additional_chat_templates/"
_DEFAULT = "default"


def _sanitize(name: str) -> str:
    return re.sub("[^A-Za-z0-9]", "_", name)


def _from_files(checkpoint: Checkpoint) -> dict[str, str]:
    files = {_DEFAULT: _FILE} if _FILE in checkpoint.side_files else {}
    for file in sorted(checkpoint.side_files):
        if file.startswith(_FOLDER) and file.endswith(".jinja"):
            files[file.removeprefix(_FOLDER).removesuffix(".jinja")] = file
    return {name: side_text(checkpoint, file) for name, file in files.items()}


def _from_json(checkpoint: Checkpoint, file: str) -> dict[str, str]:
    found = side_json(checkpoint, file).get("chat_template") or {}
    if isinstance(found, str):
        found = {_DEFAULT: found}
    elif isinstance(found, list) and all(isinstance(each, dict) for each in found):
        found = {str(each.get("name", "")): each.get("template") for each in found}
    if not isinstance(found, dict) or not all(
        name and isinstance(text, str) and is_utf8(text) for name, text in found.items()
    ):
        raise CheckpointError(
            f"chat_template in {file} should be text or a list of names and templates, not {found!r:.80}. Fix it."
        )
    return found


def export_templates(checkpoint: Checkpoint, warnings: list[str]) -> Metadata:
    """Return the chat template keys. As in transformers, the first source that has any template supplies them all."""
    templates = (
        _from_files(checkpoint)
        or _from_json(checkpoint, TOKENIZER_CONFIG)
        or _from_json(checkpoint, "chat_template.json")
    )
    metadata = {TEMPLATE_KEY: Value("string", templates[_DEFAULT])} if _DEFAULT in templates else {}
    if templates and not metadata:
        warnings.append(
            f"None of the chat templates {first_few(templates)} is the default, so llama.cpp will use ChatML."
        )
    names: list[str] = []
    for name, text in templates.items():
        if (key_name := _sanitize(name)) in names:
            warnings.append(f"The chat template {name!r} is left out: another has the same GGUF name, {key_name}.")
        elif name != _DEFAULT:
            names.append(key_name)
            metadata[f"{TEMPLATE_KEY}.{key_name}"] = Value("string", text)
    return metadata | ({f"{TEMPLATE_KEY}s": Value("string", names)} if names else {})


def template_file(key: str) -> str | None:
    """Return the file name for a chat template key, or None for other keys. The name cannot escape the folder."""
    if key.startswith(f"{TEMPLATE_KEY}."):
        return f"{_FOLDER}{_sanitize(key.removeprefix(f'{TEMPLATE_KEY}.'))}.jinja"
    return _FILE if key == TEMPLATE_KEY else None
