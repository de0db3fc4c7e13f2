"""`convert --calibrate`: each layer is encoded as soon as the text has passed through it.

Its covariances are then dropped: those of a whole model would be several times its size. A resumed run passes the
text through the finished layers again, but neither sums products for them nor encodes them.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path

from torch import Tensor

from quantkit.architectures.roles import Role, role_of
from quantkit.calibration.folds import find_folds
from quantkit.calibration.gptq import plan_gptq
from quantkit.calibration.layer_pass import Layer, hidden_bytes, run_layer_by_layer
from quantkit.calibration.observer import Inputs, Observer
from quantkit.calibration.report import CalibrationReport
from quantkit.calibration.sampling import MIN_TOKENS, Sample
from quantkit.calibration.smoothquant import Folded, apply_folds
from quantkit.calibration.static_scales import StaticScales, never_measured
from quantkit.calibration.writer import Writer, band_bytes
from quantkit.core.checkpoint import Checkpoint, Weight
from quantkit.core.layout import CACHED_VALUES, INPUTS, Layout
from quantkit.core.names import by_reason, some_of
from quantkit.core.reports import Omitted
from quantkit.core.sizes import format_size
from quantkit.executor.devices import Device
from quantkit.executor.local import JobTracker
from quantkit.executor.tasks import Job
from quantkit.runner.memory import available_bytes
from quantkit.runner.model import Runner
from quantkit.runner.store import store_on

_STARVED = f"it saw fewer than {MIN_TOKENS} tokens"
_NEVER_RUN = "no product with it was seen"


class Calibrator:
    def __init__(
        self, checkpoint: Checkpoint, layout: Layout, jobs: Sequence[Job], sample: Sample, max_memory: int | None
    ) -> None:
        self.warnings = list(sample.warnings)
        self._checkpoint, self._layout, self._sample, self._max_memory = checkpoint, layout, sample, max_memory
        self._jobs = [job for job in jobs if job.quantizes]
        self._vector_jobs = {job.source.name: job for job in jobs if not job.target.encoding.quantized}
        # A static scale is measured for a weight that is only copied too.
        measured = {each.module for each in layout.static_scales if each.kind == INPUTS}
        measured -= {job.source.module for job in self._jobs}
        copied = [each.source for each in layout.transfers if each.source.module in measured]
        self._observer = Observer([*(job.source for job in self._jobs), *copied])
        self._static = StaticScales(layout.static_scales)
        self._plain = {job.source.name: _NEVER_RUN for job in self._jobs}
        self._smoothed = 0
        self._visited: set[int] = set()

    def run(self, device: Device, locate: Callable[[str], Path], claim: JobTracker) -> None:
        with store_on(device) as store:
            self._runner = runner = Runner("the source", self._checkpoint, store, weights_only=True)
            windows = self._sample.windows
            self._writer, self._claim = Writer(device.name, locate, self._jobs), claim
            steps = [runner.weights_in(name, step) for name, step in runner.steps.items()]
            self._check_reach([weight for step in steps for weight in step])
            self._check_memory(windows, steps)
            holders = Counter(name for step in steps for name in {weight.name for weight in step})
            self._shared = {name for name, count in holders.items() if count > 1}
            run_layer_by_layer(runner, windows, self._observer, self._visit)
            for measurement, scale in self._static.scales():
                self._writer.write_tensor(measurement.target, scale)
        self._conclude(windows)

    def _conclude(self, windows: Tensor) -> None:
        looked_up = {job.source.name for job in self._jobs if role_of(job.source) == Role.EMBEDDING}
        self.report = CalibrationReport(
            text=self._sample.name,
            windows=len(windows),
            context=windows.shape[1],
            tokens=windows.numel(),
            calibrated=len(self._jobs) - len(self._plain),
            smoothed=self._smoothed,
            static_scales=len(self._layout.static_scales),
            plain=[Omitted(name=name, reason=why) for name, why in self._plain.items() if name not in looked_up],
        )
        if self._layout.smoothing and not self._smoothed:
            self.warnings.append("Nothing was smoothed: no fold is exact in this model. Use --check before serving it.")
        for reason, names in by_reason((each.name, each.reason) for each in self.report.plain).items():
            self.warnings.append(f"Rounded without calibration: {some_of(names)}: {reason}.")

    def _check_reach(self, held: list[Weight]) -> None:
        """Refuse now what would otherwise show only after the whole pass."""
        reached = {self._observer.matrices[index].module for index in self._observer.within(held)}
        if missed := [m for m in self._layout.static_scales if m.kind == INPUTS and m.module not in reached]:
            raise never_measured(missed)

    def _visit(self, layer: Layer) -> None:
        observer, runner = self._observer, self._runner
        # Some models run a module several times. It is encoded against the first, and folded only if no other holds it.
        encoded = [index for index in layer.matrices if index < len(self._jobs) and index not in self._visited]
        self._visited.update(encoded)
        alone = self._shared.isdisjoint(weight.name for weight in runner.weights_in(layer.name, layer.module))
        strength = self._layout.smoothing * alone
        folds = find_folds(runner, layer._replace(matrices=encoded), observer) if strength else []
        rounds = list(self._rounds([index for index in encoded if not self._claim.is_finished(self._jobs[index])]))
        folded = Folded()
        for number, indices in enumerate(rounds, 1):
            observer.counting, observer.wants_hessian = number == 1, set(indices)
            with self._static.watching_caches(runner, layer) if number == 1 else nullcontext():
                for call in [layer.advance] if number == len(rounds) else layer.dry_forwards:
                    call()
            if number == 1:
                layer.check_finite(observer)
                folded = apply_folds(folds, runner, observer, self._vector_jobs, strength)
                self._note(layer, encoded, folded)
                for name, values in folded.vectors.items():
                    if not self._claim.is_finished(job := self._vector_jobs[name]):
                        self._writer.write_vector(job, values)
                        self._claim.finish(job, 0.0, 0.0)  # what it differs by is no error
            self._encode(indices, folded)

    def _rounds(self, indices: list[int]) -> Iterator[list[int]]:
        """The matrices in groups whose covariances fit at once. Each group takes a pass through the layer.

        Those of one parent stay together, since they may share their inputs.
        """
        room = available_bytes(self._runner.store.device, self._max_memory) // 3
        families: dict[str, list[int]] = defaultdict(list)
        for index in indices:
            families[self._jobs[index].source.module.rpartition(".")[0]].append(index)
        group: list[int] = []
        used = 0
        for members in families.values():
            sizes = [4 * self._jobs[index].source.shape[1] ** 2 for index in members]
            if group and used + sum(sizes) > room:
                yield group
                group, used = [], 0
            group, used = group + members, used + sum(sizes)
        yield group

    def _check_memory(self, windows: Tensor, steps: list[list[Weight]]) -> None:
        runner, sources = self._runner, [job.source for job in self._jobs]
        needed = hidden_bytes(runner, windows)
        needed += max(sum(weight.nbytes for weight in step) for step in steps)
        needed += 16 * max((source.shape[1] for source in sources), default=0) ** 2  # a covariance, and its factoring
        needed += band_bytes(runner.store.device, max((source.parameters for source in sources), default=0))
        if self._max_memory and needed > self._max_memory:
            self.warnings.append(f"--max-memory is below the {format_size(needed)} or so that calibration takes.")

    def _note(self, layer: Layer, encoded: list[int], folded: Folded) -> None:
        """Keep what the report and the static scales need of this layer."""
        matrices, seen = self._observer.matrices, self._observer.inputs
        self._smoothed += len(folded.columns)
        for index, gains in folded.rows.items():
            self._static.gains[CACHED_VALUES, matrices[index].module.rpartition(".")[0]] = gains
        for index in seen.keys() & layer.matrices if self._layout.static_scales else ():
            self._static.note(INPUTS, matrices[index].module, seen[index].largest.max())
        for index in encoded:
            if index in seen and seen[index].tokens >= MIN_TOKENS:
                self._plain.pop(matrices[index].name, None)
            elif index in seen or role_of(matrices[index]) == Role.EXPERT:
                self._plain[matrices[index].name] = _STARVED

    def _encode(self, indices: list[int], folded: Folded) -> None:
        sharing: dict[Inputs | None, list[int]] = defaultdict(list)
        for index in indices:
            sharing[self._observer.inputs.get(index)].append(index)
        for inputs, members in sharing.items():
            feedback = None
            if inputs:
                products = inputs.take_hessian()
                if (gains := folded.columns.get(members[0])) is not None:
                    products.div_(gains).div_(gains[:, None])
                feedback = plan_gptq(products, inputs.tokens) if inputs.tokens >= MIN_TOKENS else None
                del products
            for index in members:
                job, flipped = self._jobs[index], self._observer.flipped.get(index, False)
                sums = self._writer.encode(job, feedback, flipped, folded.rows.get(index), folded.columns.get(index))
                self._claim.finish(job, *sums)
