"""Measure llama.cpp's importance matrix: sums of squared inputs, under GGUF's tensor names and column order."""

import sys
from itertools import count

import torch
from torch import Tensor

from quantkit.architectures.gguf import lookup
from quantkit.architectures.gguf.rows import importance_names
from quantkit.architectures.gguf.transforms import UNCHANGED
from quantkit.architectures.slots import Slot
from quantkit.calibration.corpus import Corpus
from quantkit.calibration.layer_pass import Layer, batches_of, hidden_bytes, run_layer_by_layer
from quantkit.calibration.observer import Observer
from quantkit.calibration.report import ImatrixReport
from quantkit.calibration.sampling import sample_windows
from quantkit.core.checkpoint import Checkpoint, Weight
from quantkit.core.names import some_of
from quantkit.core.sizes import format_size
from quantkit.encodings.dense import Dense
from quantkit.encodings.rearranged import Rearranged
from quantkit.executor.outcome import Progress
from quantkit.formats.gguf import mixes
from quantkit.formats.gguf.imatrix import ImatrixEntry, dump_imatrix
from quantkit.formats.gguf.language_model import assign_language_model, split_language_model
from quantkit.formats.gguf.slots import tensor_shapes
from quantkit.io.files import CONFIG
from quantkit.runner.model import Runner
from quantkit.runner.store import opened_store


def measure_importances(
    checkpoint: Checkpoint, corpus: Corpus, device_name: str, max_memory: int | None, progress: Progress | None
) -> tuple[bytes, ImatrixReport]:
    architecture = lookup.for_config(checkpoint.config, CONFIG)
    gathered = assign_language_model(checkpoint, split_language_model(checkpoint)[0], architecture)
    slots = {slot: weights for slot, weights in gathered.slots.items() if _takes_importance(slot)}
    matrices = [(slot, weight) for slot, weights in slots.items() for weight in weights]
    with opened_store(device_name) as (device, store):
        runner = Runner("the source", checkpoint, store, weights_only=True)
        _, windows, warnings = sample_windows(corpus, runner)
        hidden = hidden_bytes(runner, windows)
        if (spare := (max_memory or sys.maxsize) - hidden) < 0:
            warnings.append(f"--max-memory is below the {format_size(hidden)} of hidden states. Take fewer --windows.")
        seen = _sum_squares(runner, windows, matrices, max(spare, 0), progress)

    entries: dict[str, ImatrixEntry] = {}
    unseen, first = [], 0
    for slot, weights in slots.items():
        indices = range(first, first := first + len(weights))
        if any(index in seen for index in indices):
            names = importance_names(slot)
            empty = torch.zeros(tensor_shapes(slot)[names[0]][-1]), 0
            sums, counts = zip(*(seen.get(index, empty) for index in indices), strict=True)
            entries |= dict.fromkeys(names, ImatrixEntry(torch.cat(sums).numpy().tobytes(), counts))
            unseen += [matrices[index][1].module for index in indices if index not in seen]
    warnings = [*checkpoint.warnings, *warnings, *filter(None, [device.warning])]
    if unseen:
        warnings.append(f"No token reached {some_of(unseen)}, whose columns get equal importance. Use more text.")
    report = ImatrixReport(
        file="",
        entries=len(entries),
        windows=len(windows),
        context=windows.shape[1],
        tokens=windows.numel(),
        device=device.name,
        seconds=0.0,
        warnings=warnings,
    )
    return dump_imatrix(entries, corpus.public_name, *windows.shape), report


def _sum_squares(
    runner: Runner, windows: Tensor, matrices: list[tuple[Slot, Weight]], weight_bytes: int, progress: Progress | None
) -> dict[int, tuple[Tensor, int]]:
    """Return each column's sum of squared inputs, and the token count, by index of each matrix that was used."""
    observer, visits = Observer([weight for _, weight in matrices]), count(1)
    seen: dict[int, tuple[Tensor, int]] = {}

    def visit(layer: Layer) -> None:
        layer.advance()
        layer.check_finite(layer.observed(observer))
        for index in (index for index in layer.matrices if index in observer.inputs):
            inputs = observer.inputs[index]
            sums = _in_stored_order(matrices[index][0], inputs.squares, observer.transposed[index])
            seen[index] = sums.cpu(), inputs.tokens
        if progress:
            total = len(runner.sequential_targets) + 1
            progress(total if layer.module is runner.head else min(next(visits), total - 1), total)

    run_layer_by_layer(runner, batches_of(runner, windows), observer, visit, weight_bytes)
    return seen


def _takes_importance(slot: Slot) -> bool:
    return len(slot.shape) == 2 and bool(importance_names(slot)) and not mixes.is_always_f32(slot.tensor, 2)


def _in_stored_order(slot: Slot, sums: Tensor, transposed: bool) -> Tensor:
    transform = slot.transform if slot.transform and not slot.transform.keeps_columns else UNCHANGED
    encoding = Rearranged(transform, (Dense("F32"),))
    rows = encoding.row_alignment((slot.shape[0], slot.shape[1]))
    importance = encoding.stored_importance((sums[:, None] if transposed else sums).expand(rows, slot.shape[1]))
    assert importance is not None
    return importance
