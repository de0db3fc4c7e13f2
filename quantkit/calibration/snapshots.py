"""Save the hidden states between layers now and then, so that a resumed run need not pass through finished layers.

A snapshot only saves time. Without one, a resumed run computes the same states again, and writes the same bytes.
The file is a SHA-256 and then what `torch.save` writes, since `torch.load` does not notice changed values.
"""

import hashlib
import time
import zlib
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from quantkit.calibration.layer_pass import Layer
from quantkit.core.errors import OutputError
from quantkit.executor.output.disk import sync

_INTERVAL_SECONDS = 60.0
_DIGEST_BYTES = 32


class Snapshots:
    """Layers can be skipped only while each hands the next nothing but one tensor. Gemma 3n's also share keys."""

    def __init__(self, path: Path, finished: Sequence[Collection[int]], device: torch.device) -> None:
        """`finished` has, for each output, the numbers of the jobs that are written, and grows during the run."""
        self._path, self._finished, self._last_time = path, finished, time.monotonic()
        self._layers_seen, self._can_skip = 0, True
        self.warnings: list[str] = []
        self._saved = read_snapshot(path, device) if path.exists() else None
        if self._saved is None and path.exists():
            self.warnings.append(f"{path} was damaged, so the text passed through the finished layers again.")
            path.unlink()
        if self._saved and not all(
            set(then) <= set(now) for then, now in zip(self._saved["finished"], finished, strict=True)
        ):
            self._saved = None  # the journal lags behind it, or the conversion has started over
            path.unlink()

    def skip(self, layer: Layer, restore: Callable[[dict[str, Any]], None]) -> bool:
        """Advance past a layer that the snapshot covers, or return False. After the last one, `restore` the state."""
        if not (saved := self._saved):
            return False
        if self._layers_seen == saved["layers"]:
            self._saved = None
            if _other_arguments(layer) != saved["arguments"]:
                self._path.unlink()
                raise OutputError(
                    f"The saved hidden states do not suffice to continue at {layer.name}, and were deleted."
                )
            return False
        self._layers_seen += 1
        if self._layers_seen < saved["layers"]:
            layer.advance(lambda call: call.args[0])
        else:
            layer.advance(lambda call: saved["hidden"].pop(0))
            restore(saved["state"])
        return True

    def enter(self, layer: Layer, state: dict[str, Any]) -> None:
        """Save the inputs of a layer that is about to run, and the caller's `state`, if a snapshot is due."""
        self._can_skip &= layer.takes_last_output or not self._layers_seen
        if self._can_skip and self._layers_seen and time.monotonic() - self._last_time >= _INTERVAL_SECONDS:
            inputs = {"hidden": [call.args[0] for call in layer.calls], "arguments": _other_arguments(layer)}
            finished = list(map(list, self._finished))
            write_snapshot(self._path, {"layers": self._layers_seen, "finished": finished, "state": state, **inputs})
            self._last_time = time.monotonic()
        first = layer.calls[0]
        self._can_skip &= bool(first.args) and all(map(_holds_no_state, (*first.args, *first.keywords.values())))
        self._layers_seen += 1

    def enter_other_module(self) -> None:
        """Note a module that is not a layer. It runs in a resumed pass too, so it must not lie between skipped ones."""
        self._can_skip &= not self._layers_seen

    def check_output(self, output: object) -> None:
        self._can_skip &= isinstance(output, Tensor)


def write_snapshot(path: Path, snapshot: dict[str, Any]) -> None:
    unfinished = path.with_suffix(".new")
    with suppress(OSError, RuntimeError):  # a disk with room for the output alone must still be enough
        with unfinished.open("w+b") as file:
            file.seek(_DIGEST_BYTES)
            torch.save(snapshot, file)
            file.seek(_DIGEST_BYTES)
            digest = hashlib.file_digest(file, "sha256").digest()
            file.seek(0)
            file.write(digest)
        sync(unfinished)
        unfinished.replace(path)
    unfinished.unlink(missing_ok=True)


def read_snapshot(path: Path, device: torch.device) -> dict[str, Any] | None:
    """Return None if the file is not as it was written."""
    with path.open("rb") as file:
        if file.read(_DIGEST_BYTES) != hashlib.file_digest(file, "sha256").digest():
            return None
        file.seek(_DIGEST_BYTES)
        snapshot: dict[str, Any] = torch.load(file, device, weights_only=True)
        return snapshot


def _other_arguments(layer: Layer) -> list[int]:
    """Checksum the first batch's other tensors, which would differ if the model made them from skipped layers."""
    call = layer.calls[0]
    tensors = (each for each in tree_leaves((call.args[1:], call.keywords)) if isinstance(each, Tensor))
    return [zlib.crc32(each.cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data) for each in tensors]


def _holds_no_state(argument: object) -> bool:
    """Whether a layer could not leave anything for a later one in this argument, as it could in a dict or a cache."""
    if isinstance(argument, tuple):
        return all(map(_holds_no_state, argument))
    return argument is None or isinstance(argument, Tensor | int | float | str)
