"""A checkpoint's files: their standard names, and opening them whether they are on disk or on the hub."""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path

from quantkit.core import limits
from quantkit.core.errors import UsageError, refuse
from quantkit.io import remote

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
PROVENANCE = "quantkit.json"
CARD = "README.md"
MODULES = "modules.json"  # of sentence-transformers
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors", "adapter_model.bin"
QUANTIZATION_CONFIG = re.compile(r"(hf_quant|quant|quantize|quantization)_config\.json")

File = str | os.PathLike[str]

_WEIGHT_FILE = re.compile(
    r"(\.(safetensors|gguf|pt|pth|ckpt|distcp|h5|msgpack|ot|tflite|onnx|onnx_data)|(model|optimizer|scheduler)[^/]*\.bin)"
    r"(\.index\.json)?(\.(bak|old|orig))?$"
)
_LFS_POINTER = b"version https://git-lfs"


def is_weight_file(name: str) -> bool:
    return _WEIGHT_FILE.search(name) is not None


@contextmanager
def opened(path: Path) -> Iterator[tuple[BufferedReader, int]]:
    """Open a local or hub file, and yield it with its size. Refuse pipes and devices, since opening one can block."""
    try:
        if not stat.S_ISREG((status := os.stat(path)).st_mode):
            raise refuse("missing-file", path, "is not a regular file", "Put the real file in its place.")
        on_hub = remote.find(path)
        with on_hub.open() if on_hub else path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise refuse("lfs-pointer", path, "is a Git LFS pointer, not the file itself", "Run `git lfs pull`.")
            file.seek(0)
            yield file, on_hub.size if on_hub else status.st_size
    except OSError as error:
        raise refuse("missing-file", path, f"cannot be read: {error.strerror}", "Restore it or fetch it.") from None


def nearest_existing(folder: Path) -> Path:
    """Return the folder, or the nearest of its parents that exists. A broken link counts, since it is in the way."""
    return next(place for place in (folder, *folder.parents) if os.path.lexists(place))


def size_of(path: Path) -> int:
    return on_hub.size if (on_hub := remote.find(path)) else path.stat().st_size


def read_whole(file: Path | bytes) -> bytes:
    """Return the content of a config or side file, which is given as a path or as the content itself."""
    if isinstance(file, bytes):
        return file
    with opened(file) as (stream, size):
        limits.TEXT_BYTES.check(size, file)
        return stream.read(size)


def as_path(typed: str | os.PathLike[str], what: str) -> Path:
    """Make a path absolute and expand a leading ~. Refuse an empty path, which an unset shell variable gives."""
    if typed == "":
        raise UsageError(f"{what} is empty. Give a path; the current folder is `.`.")
    return Path(os.path.expanduser(typed)).absolute()
