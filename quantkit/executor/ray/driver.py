"""The driver: hands out parcels, takes in what comes back, and keeps the journal."""

import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from heapq import nlargest
from pathlib import Path
from tempfile import NamedTemporaryFile

from quantkit.core.errors import OutputError
from quantkit.core.layout import OutputFile
from quantkit.core.sizes import format_size
from quantkit.executor.devices import check_alike
from quantkit.executor.outcome import ClusterReport, Outcome, Progress
from quantkit.executor.output.free_space import free_bytes
from quantkit.executor.output.staging import Stage
from quantkit.executor.progress import ProgressTracker
from quantkit.executor.ray import nodes
from quantkit.executor.ray.actor_pool import ActorPool
from quantkit.executor.ray.batches import BatchResult, TaskBatch, commit_result, pack, tasks_done
from quantkit.executor.ray.compatibility import requirements_for_download, requirements_for_jobs
from quantkit.executor.tasks import Job
from quantkit.io.hub import cache

_ATTEMPTS = "attempts-"


def check_before_download(address: str, device_name: str) -> None:
    """A wrong address, or a cache that the nodes do not share, must not show only after hours."""
    if address == nodes.LOCAL:
        return
    cache.root().mkdir(parents=True, exist_ok=True)
    if not os.access(cache.root(), os.W_OK):  # then nothing will be downloaded
        return
    with NamedTemporaryFile(dir=cache.root(), prefix=".quantkit-") as probe, nodes.connected(address):
        nodes.check_nodes(
            nodes.find_capacity(nodes.live_nodes(), device_name).nodes, requirements_for_download(Path(probe.name))
        )


def execute_on_cluster(
    address: str,
    jobs: Sequence[Job],
    outputs: Sequence[OutputFile],
    stage: Stage,
    device_name: str,
    budget_bytes: int,
    progress: Progress | None,
) -> Outcome:
    """As `engine.execute` does on this machine. `budget_bytes` is each worker's."""
    completed = stage.completed
    with _attempts(stage.folder) as folder, nodes.connected(address):
        capacity, requirements = (
            nodes.find_capacity(nodes.live_nodes(), device_name),
            requirements_for_jobs(jobs, folder),
        )
        if picky := any(job.depends_on_device for job in jobs):
            check_alike(capacity.gpu_models)
        nodes.check_nodes(capacity.nodes, requirements)
        with closing(ActorPool(capacity, requirements, budget_bytes)) as pool:
            device = pool.first_device()
            warnings = [*completed.continue_on(device.description), *capacity.warnings]
            completed.run_on(device.description)
            tracker = ProgressTracker(jobs, completed, progress)
            parcels = pack(jobs, outputs, tracker.finished, capacity.workers)
            _check_room(parcels, capacity.workers, stage.folder)
            required = device.description if picky else None
            hosts = set()
            with completed.recording():
                for batch, delivery in pool.fill(parcels, required, tracker if progress else None):
                    _receive(batch, delivery, stage, tracker, folder)
                    hosts.add(delivery.node)
                    warnings += delivery.warnings
    device = device._replace(name=capacity.device, description=" and ".join(sorted(pool.descriptions)))
    report = ClusterReport(nodes=len(hosts), workers=len(pool.contributors), parcels=len(parcels))
    return Outcome(device, tracker.errors, completed.resumed_bytes, list(dict.fromkeys(warnings)), report)


def _check_room(parcels: Sequence[TaskBatch], workers: int, stage: Path) -> None:
    """Beside the staged files, each worker has an attempt."""
    needed = sum(nlargest(workers, (batch.attempt_bytes for batch in parcels)))
    if needed > (free := free_bytes(stage)):
        raise OutputError(
            f"Beside the output, the workers' own files need {format_size(needed)} in {stage.parent}, and its disk "
            f"has {format_size(free)} left. Make room, set a lower --max-shard-size, or convert without --ray."
        )


def _receive(batch: TaskBatch, delivery: BatchResult, stage: Stage, tracker: ProgressTracker, folder: Path) -> None:
    commit_result(batch, delivery, stage)
    for done in tasks_done(batch, delivery):
        tracker.note(*done)
    for path in folder.glob(f"{batch.number}-*"):  # those of lost workers too
        with suppress(OSError):
            path.unlink()


@contextmanager
def _attempts(stage: Path) -> Iterator[Path]:
    """A folder for this run alone. Removing an earlier run's also stops any of its workers at their next write."""
    for earlier in stage.glob(f"{_ATTEMPTS}*"):
        shutil.rmtree(earlier, ignore_errors=True)
    (folder := stage / f"{_ATTEMPTS}{secrets.token_hex(8)}").mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
