"""SmoothQuant without GPTQ: one short pass chooses the factors, and the executor applies them as it encodes."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import torch
from torch import Tensor

from quantkit.calibration.corpus import Corpus
from quantkit.calibration.layer_pass import Layer, run_layer_by_layer
from quantkit.calibration.observer import Observer
from quantkit.calibration.report import CalibrationReport
from quantkit.calibration.smoothquant import Smoothing, compute_smoothing, find_mappings, may_follow, shared_weights
from quantkit.core.checkpoint import Checkpoint, Weight
from quantkit.core.encoding import Band
from quantkit.core.layout import Rescaling, Transfer
from quantkit.executor.devices import catch_out_of_memory, open_device
from quantkit.runner.model import Runner
from quantkit.runner.observing import ObservingRunner
from quantkit.runner.store import WeightStore, cut_rows
from quantkit.runner.tokenizer import leading_bos, load_tokenizer, tokenize

_PROBE_TOKENS = 16  # mappings are traced and verified on these alone, so that the text itself passes only once


class Smoothed(NamedTuple):
    rescalings: dict[str, Rescaling]
    """The change to each matrix, norm and bias, by the name of its source weight."""
    report: CalibrationReport
    unsmoothed: list[str]
    """The quantized modules whose inputs stay as they are."""


class _BandedStore(WeightStore):
    """Cuts a matrix into the same bands whether it is cached or not, so that the memory limit changes no result."""

    def bands(self, matrix: Weight) -> Iterator[tuple[int, Band]]:
        for start, band in super().bands(matrix):
            yield from ((start + top, band.rows(top, bottom)) for top, bottom in cut_rows(band, self.band_elements))


def measure_smoothing(
    checkpoint: Checkpoint,
    transfers: Sequence[Transfer],
    corpus: Corpus,
    strength: float,
    device_name: str,
    budget_bytes: int,
) -> Smoothed:
    """Run the corpus through the model, one layer at a time, and choose the factors for the planned `transfers`."""
    quantized = {each.source.name for each in transfers if each.target.encoding.quantized}
    dtypes = {each.source.name: dtype for each in transfers if (dtype := each.target.encoding.value_dtype)}
    observer = Observer([each.source for each in transfers if may_follow(each.source)])
    rescalings: dict[str, Rescaling] = {}

    def smooth_layer(layer: Layer) -> None:
        weights = runner.weights_in(layer.name, layer.module)
        is_unshared = shared.isdisjoint(each.name for each in weights)
        mappings = find_mappings(runner, layer, observer, quantized) if is_unshared else []
        layer.advance()
        layer.check_finite(layer.observed(observer))
        rescalings.update(_rescalings(compute_smoothing(mappings, runner, observer, dtypes, strength), observer))

    device = open_device(device_name)
    with catch_out_of_memory(device), closing(_BandedStore(torch.device(device.name))) as store:
        runner = ObservingRunner("the source", checkpoint, store, weights_only=True)
        shared, windows = shared_weights(runner), _windows(corpus, runner)
        run_layer_by_layer(runner, [windows[:1, :_PROBE_TOKENS], windows], observer, smooth_layer, budget_bytes // 2)

    smoothed = {name for name in quantized if name in rescalings and rescalings[name].columns}
    sizes = {"windows": len(windows), "context": windows.shape[1], "tokens": windows.numel()}
    report = CalibrationReport(
        text=corpus.name, **sizes, calibrated=0, smoothed=len(smoothed), static_scales=0, plain=[]
    )
    unsmoothed = [each.module for each in observer.matrices if each.name in quantized and each.name not in smoothed]
    return Smoothed(rescalings, report, unsmoothed)


def _windows(corpus: Corpus, runner: Runner) -> Tensor:
    """Give each passage an equal share of the tokens, whatever the tokenizer. Short contexts get several windows."""
    assert corpus.context
    tokenizer = load_tokenizer(runner.checkpoint, runner.name)
    documents = [each for dataset in corpus.datasets for each in dataset.documents]
    bos, share = leading_bos(tokenizer), corpus.context // len(documents)
    gap = tokenize(tokenizer, "\n\n")
    tokens = [token for each in documents for token in (*tokenize(tokenizer, str(each))[: share - len(gap)], *gap)]
    step = max(1, min(len(tokens), (runner.max_positions or len(tokens) + 1) - len(bos)))
    ids = torch.tensor([bos + tokens[start : start + step] for start in range(0, len(tokens) - step + 1, step)])
    runner.check_tokens(ids)
    return ids


def _rescalings(smoothing: Smoothing, observer: Observer) -> Iterator[tuple[str, Rescaling]]:
    def as_bytes(factors: Tensor | None) -> bytes:
        return b"" if factors is None else factors.float().cpu().numpy().tobytes()

    for index in {*smoothing.rows, *smoothing.columns}:
        rows, columns = smoothing.rows.get(index), smoothing.columns.get(index)
        yield observer.matrices[index].name, Rescaling(as_bytes(rows), as_bytes(columns))
    for name, (factors, offset) in smoothing.vectors.items():
        yield name, Rescaling(columns=as_bytes(factors), offset=offset)
