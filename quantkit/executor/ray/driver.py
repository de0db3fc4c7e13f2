"""The Ray driver: hands out task batches, commits their results to the stage, and keeps the journal.

This module imports Ray, which is an optional dependency.
"""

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
from quantkit.executor.devices import check_same_device_model
from quantkit.executor.outcome import ClusterReport, Outcome, Progress, ProgressTracker
from quantkit.executor.output.destination import free_bytes
from quantkit.executor.output.staging import Stage
from quantkit.executor.prefetch import files_to_verify, remote_files
from quantkit.executor.ray import nodes, streaming
from quantkit.executor.ray.actor_pool import ActorPool
from quantkit.executor.ray.batches import TaskBatch, commit_result, finished_tasks, pack
from quantkit.executor.ray.session import LOCAL, connected, security_warnings
from quantkit.executor.tasks import Job
from quantkit.io.hub import cache

_ATTEMPTS_PREFIX = "attempts-"


def check_before_download(address: str, device_name: str) -> None:
    """Refuse a wrong address, or a hub cache that the nodes do not share, before a download that may take hours."""
    if address == LOCAL:
        return
    cache.root().mkdir(parents=True, exist_ok=True)
    if not os.access(cache.root(), os.W_OK):  # then nothing will be downloaded
        return
    with NamedTemporaryFile(dir=cache.root(), prefix=".quantkit-") as probe, connected(address):
        capacity = nodes.find_capacity(nodes.live_nodes(), device_name)
        nodes.check_nodes(capacity.nodes, nodes.requirements_for_download(Path(probe.name)))


def execute_on_cluster(
    address: str,
    jobs: Sequence[Job],
    outputs: Sequence[OutputFile],
    stage: Stage,
    device_name: str,
    budget_bytes: int,
    progress: Progress | None,
) -> Outcome:
    """The cluster's counterpart of `LocalRun`. `budget_bytes` applies to each worker."""
    completed, on_hub = stage.completed, remote_files(jobs) | files_to_verify(jobs)
    with _attempts_folder(stage.folder) as folder, connected(address), streaming.serving_addresses(on_hub) as streamed:
        capacity = nodes.find_capacity(nodes.live_nodes(), device_name)
        requirements = nodes.requirements_for_jobs(jobs, folder)
        if depends_on_device := any(job.depends_on_device for job in jobs):
            check_same_device_model(capacity.gpu_models)
        nodes.check_nodes(capacity.nodes, requirements)
        with closing(ActorPool(capacity, requirements, streamed, budget_bytes)) as pool:
            device = pool.first_device()
            warnings = [*completed.resume_on(device.description), *capacity.warnings, *security_warnings(address)]
            completed.set_device(device.description)
            tracker = ProgressTracker(jobs, completed, progress)
            batches = pack(jobs, outputs, tracker.finished, capacity.workers)
            _check_free_space(batches, capacity.workers, stage.folder)
            required = device.description if depends_on_device else None
            hosts = set()
            with completed.recording():
                for batch, result in pool.fill(batches, required, tracker if progress else None):
                    streaming.add_receipts(on_hub, result.received)  # before the journal can get the rows
                    commit_result(batch, result, stage)
                    for done in finished_tasks(batch, result):
                        tracker.record(*done)
                    for path in folder.glob(f"{batch.number}-*"):  # including the attempts of lost workers
                        with suppress(OSError):
                            path.unlink()
                    hosts.add(result.node)
                    warnings += result.warnings
        streaming.verify(streamed, capacity, budget_bytes)
    device = device._replace(name=capacity.device, description=" and ".join(sorted(pool.descriptions)))
    report = ClusterReport(nodes=len(hosts), workers=len(pool.contributors), parcels=len(batches))
    return Outcome(device, tracker.errors, completed.resumed_bytes, list(dict.fromkeys(warnings)), report)


def _check_free_space(batches: Sequence[TaskBatch], workers: int, stage: Path) -> None:
    """Refuse a disk that cannot hold one attempt for each worker in addition to the staged files."""
    needed = sum(nlargest(workers, (batch.attempt_bytes for batch in batches)))
    if needed > (free := free_bytes(stage)):
        raise OutputError(
            f"Beside the output, the workers' own files need {format_size(needed)} in {stage.parent}, and its disk "
            f"has {format_size(free)} left. Free some space, set a lower --max-shard-size, or convert without --ray."
        )


@contextmanager
def _attempts_folder(stage: Path) -> Iterator[Path]:
    """Yield a new folder for attempts. Deleting an earlier run's folder makes its workers fail at their next write."""
    for earlier in stage.glob(f"{_ATTEMPTS_PREFIX}*"):
        shutil.rmtree(earlier, ignore_errors=True)
    (folder := stage / f"{_ATTEMPTS_PREFIX}{secrets.token_hex(8)}").mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
