"""`imatrix`: write llama.cpp's importance matrix, which holds the mean square of each projection's input channels."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from quantkit.calibration.corpus import read_corpus
from quantkit.calibration.report import ImatrixReport
from quantkit.commands.transform import open_repaired
from quantkit.core.errors import OutputError
from quantkit.core.sizes import parse_optional_size
from quantkit.executor.devices import check_device_name
from quantkit.executor.outcome import Progress
from quantkit.io import system
from quantkit.io.files import as_path, nearest_existing

DEFAULT_FILE = "imatrix.gguf"


def imatrix(
    src: str | os.PathLike[str],
    dst: str | os.PathLike[str] = DEFAULT_FILE,
    *,
    text: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    context: int | None = None,
    windows: int | None = None,
    device: str = "auto",
    max_memory: int | str | None = None,
    lora: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    token: str | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> ImatrixReport:
    """Pass `text` through the model one layer at a time, and write an importance matrix in GGUF form to `dst`.

    The weights of a layer that do not fit in `max_memory` are read again for each batch of windows.
    """
    started = time.perf_counter()
    device, corpus = check_device_name(device), read_corpus(text, windows, context, "--")
    budget_bytes = parse_optional_size(max_memory, "--max-memory")
    file = as_path(dst, "DST")
    file = file / DEFAULT_FILE if file.is_dir() else file
    _check_destination(file, overwrite)
    checkpoint = open_repaired(src, revision, token, lora)

    from quantkit.calibration.importance import measure_importances  # imports torch and transformers

    content, report = measure_importances(checkpoint, corpus, device, budget_bytes, progress)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".quantkit-", dir=file.parent) as folder:
            with (staged := Path(folder, "partial")).open("wb") as handle:
                handle.write(content)
                handle.flush()
                system.sync_file(handle.fileno())
            _check_destination(file, overwrite)
            staged.replace(file)
    except OSError as error:
        raise OutputError(f"Cannot write {file}: {error.strerror}.") from None
    return report.model_copy(update={"file": str(file), "seconds": time.perf_counter() - started})


def _check_destination(file: Path, overwrite: bool) -> None:
    folder = nearest_existing(file.absolute().parent)
    if not os.access(folder, os.W_OK) or not folder.is_dir():
        raise OutputError(f"{folder} is not a writable folder. Name another file.")
    if os.path.lexists(file):
        from quantkit.formats.gguf.imatrix import is_imatrix

        if not is_imatrix(file):
            raise OutputError(f"{file} exists and is not an importance matrix. Name another file.")
        if not overwrite:
            raise OutputError(f"{file} already exists. Pass --overwrite to replace it.")
