"""Read and check the calibration text (plain text, JSON or JSON Lines) before any model is loaded."""

import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from quantkit.core.checkpoint import Json
from quantkit.core.errors import TextError, UsageError
from quantkit.runner.text import read_text

DEFAULT_WINDOWS = 128
DEFAULT_CONTEXT = 512

Document = str | Json
"""Plain text, or a chat as the `conversation` and `tools` arguments of `apply_chat_template`."""


class Corpus(NamedTuple):
    name: str
    documents: list[Document]
    windows: int
    context: int | None
    """Tokens per window. None means `DEFAULT_CONTEXT`, or the model's positions if those are fewer."""
    flag: str = "--"
    """The prefix of the flags that set `windows` and `context`, for messages: "--" or "--calibration-"."""

    def provenance(self) -> Json:
        """Describe the corpus for quantkit.json. The digest covers the documents, not how the file was saved."""
        digest = hashlib.sha256()
        for each in self.documents:
            text = each if isinstance(each, str) else json.dumps(each, sort_keys=True)
            digest.update(hashlib.sha256(text.encode()).digest())
        file_name = Path(self.name).name
        return {"text": file_name, "sha256": digest.hexdigest(), "windows": self.windows, "context": self.context}


def read_corpus(file: str | os.PathLike[str], windows: int | None, context: int | None, flag: str) -> Corpus:
    for name, value, least in (("windows", windows, 1), ("context", context, 2)):
        if value is not None and value < least:
            raise UsageError(f"{flag}{name} takes {least} or more, not {value}.")
    name, content, _ = read_text(file)
    is_json = Path(name).suffix.lower() in (".jsonl", ".ndjson", ".json") or _starts_with_record(content)
    documents: list[Document] = [content]
    if is_json:
        documents = [_document(record, f"{place} of {name}") for place, record in _records(content, name)]
    if not (documents := [each for each in documents if (each.strip() if isinstance(each, str) else each)]):
        raise TextError(f"{name} holds no text to calibrate on.")
    return Corpus(name, documents, windows or DEFAULT_WINDOWS, context, flag)


def _starts_with_record(content: str) -> bool:
    try:
        first = json.loads(content.lstrip().partition("\n")[0])
    except (ValueError, RecursionError):
        return False
    return isinstance(first, dict) and ("text" in first or "messages" in first)


def _records(content: str, name: str) -> Iterator[tuple[str, object]]:
    """Yield each record of a JSON Lines file or of one JSON array, with its position for messages."""
    is_array = content.lstrip().startswith("[")
    for number, text in enumerate([content] if is_array else content.split("\n"), 1):
        try:
            if is_array:
                yield from ((f"Item {index}", item) for index, item in enumerate(json.loads(text), 1))
            elif text.strip():
                yield f"Line {number}", json.loads(text)
        except (ValueError, RecursionError) as error:
            where = name if is_array else f"Line {number} of {name}"
            raise TextError(f"{where} is not valid JSON: {error}. Give one object on each line.") from None


def _document(record: object, where: str) -> Document:
    match record:
        case {"messages": [*messages], **rest} if all(isinstance(each, dict) and "role" in each for each in messages):
            document: Document = {"conversation": messages, "tools": rest.get("tools")} if messages else ""
        case {"text": str() as text} | (str() as text):
            document = text
        case {"text": None, **rest} if not rest.get("messages"):
            document = ""
        case _:
            found = f"the keys {', '.join(record):.80}" if isinstance(record, dict) else f"{record!r:.40}"
            raise TextError(f'{where} has {found}, but needs "text", or "messages" that each have a "role".')
    try:
        json.dumps(document, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise TextError(f"{where} has an unpaired surrogate, which is not valid Unicode. Remove it.") from None
    return document
