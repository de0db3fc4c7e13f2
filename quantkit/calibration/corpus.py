"""Read and check the calibration text (files or folders of plain text or JSON) before any model is loaded."""

import hashlib
import json
import os
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import NamedTuple

from quantkit.calibration.records import Document, chat_warnings, holds_records, read_records
from quantkit.core.checkpoint import Json
from quantkit.core.errors import TextError, UsageError
from quantkit.io.files import as_path
from quantkit.runner.text import read_text

AUTO = "auto"
GPTQ, QEP = METHODS = "gptq", "qep"
DEFAULT_WINDOWS = 128
DEFAULT_CONTEXT = 512
_JSON_SUFFIXES = ".jsonl", ".ndjson", ".json"
_DATA_SUFFIXES = (*_JSON_SUFFIXES, ".txt", ".md", ".parquet", ".arrow", ".gz", ".zst")
"""Such a file is what a folder was given for, so it is refused, and not left out, if it is not text."""

Files = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


class Dataset(NamedTuple):
    """The documents of one file or folder."""

    name: str
    documents: list[Document]
    warnings: Sequence[str] = ()
    built_in: bool = False


class Corpus(NamedTuple):
    datasets: list[Dataset]
    windows: int
    context: int | None
    """Tokens per window. None means `DEFAULT_CONTEXT`, or the model's positions if those are fewer."""
    flag: str = "--"
    """The prefix of the flags that set `windows` and `context`, for messages: "--" or "--calibration-"."""
    method: str = GPTQ

    @property
    def name(self) -> str:
        return " + ".join(dataset.name for dataset in self.datasets)

    @property
    def public_name(self) -> str:
        """The name without the folders above each dataset, which an output must not reveal."""
        return " + ".join(Path(dataset.name).name or "." for dataset in self.datasets)

    def provenance(self) -> Json:
        """Describe the corpus for quantkit.json. The digest covers the documents, not how the file was saved."""
        digest = hashlib.sha256()
        for index, dataset in enumerate(self.datasets):
            digest.update(b"\0" if index else b"")
            for each in dataset.documents:
                text = each if isinstance(each, str) else json.dumps(each, sort_keys=True)
                digest.update(hashlib.sha256(text.encode()).digest())
        sizes = {"windows": self.windows, "context": self.context}
        return {"text": self.public_name, "sha256": digest.hexdigest(), **sizes} | (
            {} if self.method == GPTQ else {"method": self.method}
        )


def listed(files: Files) -> list[str | os.PathLike[str]]:
    return list(files) if isinstance(files, list | tuple) else [files]  # type: ignore[list-item]


def is_word(given: object, word: str) -> bool:
    """Whether a word such as auto was given in place of a file. A file of that name is ./auto, or a `Path`."""
    return isinstance(given, str) and given.lower() == word


def read_corpus(files: Files, windows: int | None, context: int | None, flag: str) -> Corpus:
    if not (paths := listed(files)):
        raise UsageError("Name a file or folder of text to calibrate on.")
    for name, value, least in (("windows", windows, len(paths)), ("context", context, 2)):
        if value is not None and value < least:
            raise UsageError(f"{flag}{name} takes {least} or more, not {value}.")
    datasets = [_built_in_sample() if is_word(path, AUTO) else _read_dataset(path) for path in paths]
    return Corpus(datasets, windows or max(DEFAULT_WINDOWS, len(datasets)), context, flag)


def _built_in_sample() -> Dataset:
    """Return model-written prose, code, mathematics, other languages, chats and tool calls."""
    documents: list[Document] = []
    for file in sorted(resources.files("quantkit.calibration").joinpath("sample").iterdir(), key=str):
        if file.name.endswith((".txt", ".jsonl")) and not file.name.startswith("."):
            content = file.read_text("utf-8")
            documents += read_records(content, file.name) if file.name.endswith(".jsonl") else content.split("\n\n")
    return Dataset(AUTO, documents, built_in=True)


def _read_dataset(given: str | os.PathLike[str]) -> Dataset:
    documents: list[Document] = []
    unreadable = []
    path = as_path(given, "The name of the text file")
    is_folder = os.path.isdir(path)
    for file in _files_under(path) if is_folder else [given]:
        try:
            name, content, _ = read_text(file)
        except TextError as error:
            if not is_folder or Path(file).suffix.lower() in _DATA_SUFFIXES:
                raise
            unreadable.append(str(error))
            continue
        is_json = Path(name).suffix.lower() in _JSON_SUFFIXES or holds_records(content)
        documents += read_records(content, name) if is_json else [content]
    left_out = [f"Left out {len(unreadable):,} of the files in {given}. The first: {each}" for each in unreadable[:1]]
    documents = [each for each in documents if each and not (isinstance(each, str) and each.isspace())]
    if not documents:
        raise TextError(" ".join([f"{given} holds no text to calibrate on.", *left_out]))
    return Dataset(str(given), documents, [*left_out, *chat_warnings(documents, str(given))])


def _files_under(folder: Path) -> list[Path]:
    """List a folder's files at any depth, in the order of their names, without hidden files and folders."""
    found = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(filter(os.path.isfile, found))
