"""What `convert` was asked for, checked before any checkpoint is opened."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from quantkit import registry
from quantkit.calibration.corpus import Corpus, read_corpus
from quantkit.errors import UsageError
from quantkit.format import Format, Request
from quantkit.sizes import parse_size
from quantkit.trial import FULL, Trial, read_text

BUFFERS = "2GB"
MAX_INCREASE = 25.0
"""The default gate of a check, in percent: above what a usable conversion loses, and far below a broken one."""

File = str | os.PathLike[str]


class Order(NamedTuple):
    format: Format
    request: Request
    device: str
    max_memory: int | None
    overwrite: bool
    allow: tuple[str, ...]
    corpus: Corpus | None
    trial: Trial | None = None

    @property
    def to(self) -> str:
        return self.format.spell(self.request.variant)

    @property
    def budget_bytes(self) -> int:
        return self.max_memory or parse_size(BUFFERS, "--max-memory")

    def with_check(
        self, check: bool, text: File | None, context: int | None, windows: int | None, max_increase: float | None
    ) -> "Order":
        if check:
            limit = MAX_INCREASE if max_increase is None else max_increase
            trial = Trial(read_text(text), self.device, self.budget_bytes, FULL, context, windows, max_increase=limit)
            return self._replace(trial=trial.checked())
        if any(each is not None for each in (text, context, windows, max_increase)):
            other = ", or use --calibration-windows and --calibration-context" if self.corpus else ""
            raise UsageError(f"--text, --context, --windows and --max-increase belong to --check. Add it{other}.")
        return self


def as_tuple(texts: Iterable[str]) -> tuple[str, ...]:
    return (texts,) if isinstance(texts, str) else tuple(texts)


def as_size(size: int | str | None, flag: str) -> int | None:
    return None if size is None else parse_size(size, flag)


def as_corpus(file: File | None, windows: int | None, context: int | None) -> Corpus | None:
    if file is not None:
        return read_corpus(file, windows, context, "--calibration-")
    if windows is not None or context is not None:
        raise UsageError("--calibration-windows and --calibration-context belong to --calibrate. Add it.")
    return None


def as_request(
    to: str,
    options: Mapping[str, object] | None,
    skip: Iterable[str],
    max_shard_size: int | str | None,
    imatrix: File | None,
    corpus: Corpus | None,
) -> tuple[Format, Request]:
    format, variant = registry.find_target(to)
    if imatrix is not None and not format.takes_imatrix:
        raise UsageError(f"{format.name} has no use for --imatrix.")
    if imatrix is not None and corpus:
        raise UsageError("--calibrate measures all that --imatrix holds, and more. Give one of the two.")
    return format, Request(
        variant,
        registry.parse_options(format, options or {}),
        as_tuple(skip),
        as_size(max_shard_size, "--max-shard-size"),
        None if imatrix is None else Path(imatrix).expanduser().absolute(),
        calibrated=corpus is not None,
        provenance={"calibration": corpus.provenance()} if corpus else {},
    )
