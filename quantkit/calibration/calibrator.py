"""`convert --calibrate`: a sequential pipeline that quantizes each layer as soon as the text has passed through it.

The layer's Hessians are then freed, since those of a whole model would be several times the model's size. A resumed
run starts from the last snapshot. It passes the text through any finished layers after that, but does not encode them.
Several outputs can share the pass, with its Hessians and their factorizations.
"""

import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantkit.architectures.roles import Role, role_of
from quantkit.calibration.corpus import QEP
from quantkit.calibration.gptq import GptqPlan, plan_gptq
from quantkit.calibration.layer_pass import Layer, batches_of, hidden_bytes, run_layer_by_layer
from quantkit.calibration.observer import InputStats, Observer, hessian_bytes
from quantkit.calibration.qep import Drift, QuantizedStream, is_corrected
from quantkit.calibration.rare_experts import RareExperts
from quantkit.calibration.report import CalibrationReport
from quantkit.calibration.sampling import MIN_TOKENS, Sample
from quantkit.calibration.smoothquant import Smoothing, compute_smoothing, find_mappings, may_follow, shared_weights
from quantkit.calibration.snapshots import Snapshots
from quantkit.calibration.static_scales import StaticScales, unmeasurable_error
from quantkit.calibration.writer import Writer, band_bytes
from quantkit.core.checkpoint import Checkpoint, Weight
from quantkit.core.dtypes import torch_dtype
from quantkit.core.layout import CACHED_VALUES, INPUTS, Layout
from quantkit.core.names import by_reason, some_of
from quantkit.core.reports import Omitted
from quantkit.core.sizes import format_size
from quantkit.executor.devices import Device
from quantkit.executor.outcome import ProgressTracker
from quantkit.executor.tasks import Job, largest_part
from quantkit.runner.memory import available_bytes
from quantkit.runner.model import Runner
from quantkit.runner.store import store_on

_TOO_FEW_TOKENS = f"it saw fewer than {MIN_TOKENS} tokens"
_NEVER_RUN = "no matmul with it was seen"
_FORWARD_SHARE = 0.7  # of a layer's time, for the progress bar
_GPU_THREADS = 2  # so that one output is read or written while the GPU rounds another


class Output(NamedTuple):
    """One of the outputs that a pass calibrates."""

    layout: Layout
    jobs: Sequence[Job]
    locate: Callable[[str], Path]
    tracker: ProgressTracker


class Calibrator:
    def __init__(
        self, checkpoint: Checkpoint, outputs: Sequence[Output], sample: Sample, method: str, max_memory: int | None
    ) -> None:
        """QEP and smoothing change what the later layers see, so they take only one output."""
        self._checkpoint, self._outputs, self._sample, self._max_memory = checkpoint, outputs, sample, max_memory
        self._warnings, self._method, self._strength = list(sample.warnings), method, outputs[0].layout.smoothing
        self._jobs = [job for output in outputs for job in output.jobs if job.quantizes]
        self._owners = [number for number, output in enumerate(outputs) for job in output.jobs if job.quantizes]
        """For each of the jobs, the index of its output."""
        self._quantized = {job.source.name for job in self._jobs}
        self._dense_jobs = {job.source.name: job for job in outputs[0].jobs if not job.target.encoding.quantized}
        self._dense_dtypes = {name: str(job.target.encoding.value_dtype) for name, job in self._dense_jobs.items()}
        self._scale_targets = [each for output in outputs for each in output.layout.static_scales]
        # A weight that is copied without requantizing may need a static input scale too.
        measured = {each.module for each in self._scale_targets if each.kind == INPUTS}
        measured -= {job.source.module for job in self._jobs}
        transfers = (each for output in outputs for each in output.layout.transfers)
        copied = [each.source for each in transfers if each.source.module in measured]
        dense = (each.source for each in outputs[0].layout.transfers if not each.target.encoding.quantized)
        followers = filter(may_follow, dense) if self._strength else ()
        self._observer = Observer([*(job.source for job in self._jobs), *copied, *followers])
        self._observer.wants_squares = bool(self._strength)
        self._static = StaticScales(self._scale_targets)
        self._uncalibrated = {job.source.name: _NEVER_RUN for job in self._jobs}
        self._smoothed = 0
        self._visited: set[int] = set()

    def run(self, stage: Path, device: Device) -> None:
        """Snapshots go into the folder `stage`."""
        outputs, windows = self._outputs, self._sample.windows
        with store_on(device) as store, ThreadPoolExecutor(_GPU_THREADS) as pool:
            self._threads = min(len(outputs), _GPU_THREADS) if store.device.type == "cuda" else 1
            self._map = pool.map if self._threads > 1 else map
            self._runner = runner = Runner("the source", self._checkpoint, store, weights_only=True, cpu_bf16=True)
            self._writers = [Writer(device.name, each.locate, each.jobs) for each in outputs]
            layers = runner.weights_by_target()
            self._check_measurable([weight for layer in layers for weight in layer])
            self._check_memory(windows, layers)
            self._stream = QuantizedStream(runner, self._observer) if self._method == QEP else None
            # A snapshot holds only for these staged files, this device, and this dtype, which depends on the processor.
            files = (each.locate(each.layout.files[0].name).name for each in outputs)
            key = repr([device.description, runner.dtype, *files])
            snapshot = stage / f"hidden-states-{zlib.crc32(key.encode()):08x}"
            self._snapshots = Snapshots(snapshot, [each.tracker.finished.keys() for each in outputs], store.device)
            self._warnings += self._snapshots.warnings
            self._shared = shared_weights(runner)
            run_layer_by_layer(runner, batches_of(runner, windows), self._observer, self._visit)
            for output, writer in zip(outputs, self._writers, strict=True):
                for scale_target, scale in self._static.scales(output.layout.static_scales):
                    writer.write_tensor(scale_target.target, scale)

    def report(self, output: Output) -> tuple[CalibrationReport, list[str]]:
        """Return the report and the warnings of one of the outputs, after `run`."""
        sources, windows = [job.source for job in output.jobs if job.quantizes], self._sample.windows
        uncalibrated = {each.name: each for each in sources if each.name in self._uncalibrated}
        plain = [(name, self._uncalibrated[name]) for name, w in uncalibrated.items() if role_of(w) != Role.EMBEDDING]
        report = CalibrationReport(
            text=self._sample.name,
            windows=len(windows),
            context=windows.shape[1],
            tokens=windows.numel(),
            calibrated=len(sources) - len(uncalibrated),
            smoothed=self._smoothed,
            static_scales=len(output.layout.static_scales),
            plain=[Omitted(name=name, reason=reason) for name, reason in plain],
        )
        warnings = list(self._warnings)
        if self._method == QEP and not any(map(is_corrected, sources)):
            warnings.append("QEP changed nothing: it corrects none of the weights that were quantized.")
        if self._strength and not self._smoothed:
            warnings.append("Nothing was smoothed: no layer allows it. Use --check before serving this model.")
        for reason, names in by_reason(plain).items():
            warnings.append(f"Rounded without calibration: {some_of(names)}: {reason}.")
        return report, warnings

    def _tracker_of(self, index: int) -> ProgressTracker:
        return self._outputs[self._owners[index]].tracker

    def _check_measurable(self, weights: list[Weight]) -> None:
        """Refuse an input scale for a module that the pass never reaches, without waiting for the pass to end."""
        reached = {self._observer.matrices[index].module for index in self._observer.indices_in(weights)}
        if missed := [m for m in self._scale_targets if m.kind == INPUTS and m.module not in reached]:
            raise unmeasurable_error(missed)

    def _visit(self, layer: Layer) -> None:
        # A module that runs several times is encoded at its first call.
        encoded = [index for index in layer.matrices if index < len(self._jobs) and index not in self._visited]
        self._visited.update(encoded)
        if layer.module not in self._runner.layers:
            self._snapshots.enter_other_module()
        elif self._snapshots.skip(layer, self._restore):
            return
        else:
            self._snapshots.enter(layer, self._state())
        pending = [index for index in encoded if not self._tracker_of(index).is_finished(self._jobs[index])]
        if not self._stream:
            self._calibrate_layer(layer, encoded, pending, {})
            return
        self._stream.enter(layer)
        self._calibrate_layer(layer, encoded, pending, self._stream.drifts(layer, pending))
        jobs = {index: self._jobs[index] for index in layer.matrices if index < len(self._jobs)}
        self._stream.advance(layer, {index: self._writers[0].written(job) for index, job in jobs.items()})

    def _calibrate_layer(self, layer: Layer, encoded: list[int], pending: list[int], drifts: dict[int, Drift]) -> None:
        """Observe the layer's inputs, smooth it, and encode the `pending` matrices with GPTQ, in one or more rounds."""
        observer, runner, modules = self._observer, self._runner, set(layer.module.modules())
        unshared = self._shared.isdisjoint(weight.name for weight in runner.weights_in(layer.name, layer.module))
        strength = self._strength * unshared  # a module that layers share is not smoothed
        mappings = find_mappings(runner, layer, observer, self._quantized) if strength and encoded else []
        experts = [each for each in runner.grouped_experts if each.module in modules]
        rare = [RareExperts(each, len(layer.calls)) for each in experts]
        rounds, smoothing = list(self._hessian_groups(pending)), Smoothing()
        for number, indices in enumerate(rounds, 1):
            observer.counting, observer.wants_hessian = number == 1, set(indices) - set(drifts)
            with observer.token_weights.watching(experts), ExitStack() as hooks:
                if number == 1:
                    for hook in (self._static.observing_kv_cache(runner, layer), *(each.watching() for each in rare)):
                        hooks.enter_context(hook)
                self._run_batches(layer, indices, is_last=number == len(rounds))
            if number == 1:
                layer.check_finite(layer.observed(observer))
                smoothing = compute_smoothing(mappings, runner, observer, self._dense_dtypes, strength)
                reachable = {each: set(observer.indices_in(each.weights)) for each in rare}
                self._record(layer, encoded, smoothing, set().union(*reachable.values()))
                self._write_dense(smoothing)
            for each in (each for each in rare if not reachable[each].isdisjoint(indices)):
                with observer.adding_tokens():
                    each.top_up()
            self._encode(indices, smoothing, drifts)

    def _state(self) -> dict[str, Any]:
        """Return what the finished layers have left besides their bytes, for a snapshot."""
        scales = {"absmax": self._static.absmax, "row_factors": self._static.row_factors}
        counts = {"uncalibrated": self._uncalibrated, "smoothed": self._smoothed}
        return {**scales, **counts, "stream": self._stream.states if self._stream else []}

    def _restore(self, state: dict[str, Any]) -> None:
        self._static.absmax, self._static.row_factors = state["absmax"], state["row_factors"]
        self._uncalibrated, self._smoothed = state["uncalibrated"], state["smoothed"]
        if self._stream:
            self._stream.states = state["stream"]

    def _run_batches(self, layer: Layer, indices: list[int], is_last: bool) -> None:
        """Run each batch through the layer: on to the next layer in the last round, and else as a dry forward."""
        batches, done = len(layer.calls), count(1)
        in_flight: Counter[ProgressTracker] = Counter()
        for index in indices:
            in_flight[self._tracker_of(index)] += self._jobs[index].source.nbytes

        def run(call: "partial[Any]") -> Any:
            self._observer.token_weights.enter_batch(next(iter(call.args), None))
            output = call()
            if layer.module in self._runner.layers:
                self._snapshots.check_output(output)
            share = _FORWARD_SHARE * next(done) / batches
            for tracker, nbytes in in_flight.items():
                tracker.show_progress(int(share * nbytes))
            return output

        if is_last:
            layer.advance(run)
        else:
            for batch in range(batches):
                run(layer.dry_call(batch))

    def _write_dense(self, smoothing: Smoothing) -> None:
        """Write the unquantized weights that smoothing changes: norms, biases, and matrices such as routers."""
        changes = [(self._checkpoint.weights[name], *change) for name, change in smoothing.vectors.items()]
        for index in sorted({*smoothing.rows, *smoothing.columns}):
            if (matrix := self._observer.matrices[index]).name not in self._quantized:
                one = torch.ones(1, device=self._runner.store.device)
                changes.append((matrix, smoothing.rows.get(index, one)[:, None] * smoothing.columns.get(index, one), 0))
        tracker = self._outputs[0].tracker
        for weight, factors, offset in changes:
            if not tracker.is_finished(job := self._dense_jobs[weight.name]):
                values = (self._runner.store.values(weight, torch.float32) + offset) * factors - offset
                self._writers[0].write_dense(job, values.to(torch_dtype(self._dense_dtypes[weight.name])))
                tracker.finish(job, 0.0, 0.0)  # smoothing's change is not quantization error

    def _hessian_groups(self, indices: list[int]) -> Iterator[list[int]]:
        """Split the matrices into groups whose Hessians fit in memory together. Each group costs one forward pass.

        Matrices with the same parent module stay in one group, since they may share their inputs.
        """
        budget_bytes = available_bytes(self._runner.store.device, self._max_memory) // 3
        by_parent: dict[str, list[int]] = defaultdict(list)
        for index in indices:
            by_parent[self._jobs[index].source.module.rpartition(".")[0]].append(index)
        group: list[int] = []
        used = 0
        for members in by_parent.values():
            sources = (self._jobs[index].source for index in members)
            widths = {largest_part(each): each.shape[1] for each in sources}.values()  # outputs share the Hessians
            nbytes = sum(hessian_bytes(columns, self._runner.dtype) for columns in widths)
            if group and used + nbytes > budget_bytes:
                yield group
                group, used = [], 0
            group, used = group + members, used + nbytes
        yield group

    def _check_memory(self, windows: Tensor, layers: list[list[Weight]]) -> None:
        runner, sources = self._runner, [job.source for job in self._jobs]
        needed = hidden_bytes(runner, windows)
        if self._method == QEP:  # one more copy of the hidden states, and a layer's quantized weights, also decoded
            needed += needed // 2 + (1 + runner.dtype.itemsize) * max(
                sum(w.parameters for w in each) for each in layers
            )
        needed += max(sum(weight.nbytes for weight in layer) for layer in layers)
        widths = {job.target.encoding.strip_width for job in self._jobs}  # each has a factorization of its own
        needed += (12 + 4 * len(widths)) * max((source.shape[1] for source in sources), default=0) ** 2
        largest = max((source.parameters for source in sources), default=0)
        needed += self._threads * band_bytes(runner.store.device, largest)
        if self._max_memory and needed > self._max_memory:
            self._warnings.append(f"--max-memory is below the estimated {format_size(needed)} that calibration needs.")

    def _record(self, layer: Layer, encoded: list[int], smoothing: Smoothing, topped_up: set[int]) -> None:
        """Record the layer's statistics for the report and the static scales."""
        matrices, stats = self._observer.matrices, self._observer.inputs
        self._smoothed += sum(index < len(self._jobs) for index in smoothing.columns)
        for index, factors in smoothing.rows.items():
            self._static.row_factors[CACHED_VALUES, matrices[index].module.rpartition(".")[0]] = factors
        for index in stats.keys() & layer.matrices if self._scale_targets else ():
            self._static.record(INPUTS, matrices[index].module, stats[index].absmax.max())
        for index in encoded:
            if index in topped_up or (index in stats and stats[index].tokens >= MIN_TOKENS):
                self._uncalibrated.pop(matrices[index].name, None)
            elif index in stats or role_of(matrices[index]) == Role.EXPERT:
                self._uncalibrated[matrices[index].name] = _TOO_FEW_TOKENS

    def _encode(self, indices: list[int], smoothing: Smoothing, drifts: dict[int, Drift]) -> None:
        by_inputs: dict[InputStats | None, list[int]] = defaultdict(list)
        for index in indices:
            by_inputs[drifts[index].inputs if index in drifts else self._observer.inputs.get(index)].append(index)
        dtype = self._runner.dtype if self._runner.store.device.type == "cpu" else torch.float32
        for inputs, members in by_inputs.items():
            by_width: dict[int, list[int]] = defaultdict(list)
            for index in sorted(members, key=lambda index: self._jobs[index].source.name):  # the outputs take turns
                by_width[self._jobs[index].target.encoding.strip_width].append(index)
            hessian = inputs.take_hessian() if inputs else None
            if hessian is not None and (factors := smoothing.columns.get(members[0])) is not None:
                hessian.div_(factors).div_(factors[:, None])
            tokens = inputs.tokens + inputs.extra_tokens if inputs else 0
            cross = drifts[members[0]].cross if members[0] in drifts else None
            while by_width:
                (width, alike), plan = by_width.popitem(), None
                if hessian is not None and tokens >= MIN_TOKENS:
                    plan = plan_gptq(hessian.clone() if by_width else hessian, tokens, cross, dtype, width)
                hessian = hessian if by_width else None
                encode = partial(self._encode_matrix, plan=plan, smoothing=smoothing)
                for index, sums in zip(alike, self._map(encode, alike), strict=True):
                    self._tracker_of(index).finish(self._jobs[index], *sums)

    def _encode_matrix(self, index: int, plan: GptqPlan | None, smoothing: Smoothing) -> tuple[float, float]:
        job, transposed = self._jobs[index], self._observer.transposed.get(index, False)
        rows, columns = smoothing.rows.get(index), smoothing.columns.get(index)
        return self._writers[self._owners[index]].encode(job, plan, transposed, rows, columns)
