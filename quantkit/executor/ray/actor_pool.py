"""The Ray actor that runs task batches, and a pool of such actors that tracks their pending calls.

This module imports Ray, which is an optional dependency.
"""

import logging
import secrets
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray

from quantkit.core.errors import DeviceError, OutputError
from quantkit.executor.devices import Device, check_same_device_model, open_device
from quantkit.executor.local import Workers
from quantkit.executor.outcome import ProgressTracker
from quantkit.executor.output import disk
from quantkit.executor.output.completed import Rows, merge_ranges
from quantkit.executor.output.destination import PARTIAL
from quantkit.executor.ray import nodes
from quantkit.executor.ray.batches import BatchResult, TaskBatch
from quantkit.executor.ray.nodes import Capacity, NodeRequirements
from quantkit.executor.ray.session import result_of
from quantkit.executor.ray.streaming import StreamedFiles, receipts_of
from quantkit.executor.tasks import Task

# Restarts are limited for each actor, so that a batch that kills its worker ends the run. Call retries are unlimited,
# because Ray uses up retries on a lost node until it declares the node dead.
_MAX_RESTARTS = 5
_POLL_SECONDS = 0.25
_WARN_AFTER_SECONDS = 60


class Worker:
    """The actor. It lives for the whole conversion, so torch and CUDA start only once."""

    def __init__(
        self, requirements: NodeRequirements, streamed: StreamedFiles, device: str, cores: int, budget_bytes: int
    ) -> None:
        self._requirements, self._streamed, self._device_name = requirements, streamed, device
        self._cores, self._budget_bytes = cores, budget_bytes
        self._node = nodes.name_node(ray.get_runtime_context().get_node_id())
        self._device: Device | None = None
        self._progress = (-1, 0)
        self._fill_lock = threading.Lock()

    def start(self) -> Device:
        """Check the node and open the device. Ray may restart an actor on a node that the driver never checked."""
        if self._device is None:
            if mismatch := nodes.find_mismatch(self._requirements):
                raise DeviceError(f"{self._node} {mismatch}")
            try:
                device = open_device(self._device_name)
            except DeviceError as error:
                raise DeviceError(f"On {self._node}: {error}") from None
            self._device = device._replace(workers=self._cores + 1) if device.name == "cpu" else device
        return self._device

    def progress(self) -> tuple[int, int]:
        """Return the number of the latest batch, and how many of its source bytes are done."""
        return self._progress

    def fill(self, batch: TaskBatch, required_device: str | None) -> BatchResult:
        with self._fill_lock:  # after a network failure, Ray retries a call that may still be running
            device = self.start()
            check_same_device_model([device.description, required_device or device.description])
            return self._fill(batch, device)

    def _fill(self, batch: TaskBatch, device: Device) -> BatchResult:
        rows, lock = list[Rows](), threading.Lock()
        self._progress = (batch.number, 0)

        def record(task: Task, squared_error: float, squared_values: float) -> None:
            with lock:
                rows.append(Rows(task.job.number, task.start, task.stop, squared_error, squared_values))
                self._progress = (batch.number, self._progress[1] + task.progress_bytes)

        try:
            paths = self._create(batch)
            workers = Workers(paths.__getitem__, record, lambda: [device])
            with self._streamed.opened() as on_hub:
                workers.fill(batch.jobs, batch.finished, self._budget_bytes, verify=False)
            for path in paths.values():
                disk.sync(path)
        except OSError as error:
            raise OutputError(
                f"{self._node} cannot write {self._requirements.folder}: {error.strerror}. "
                "Each worker needs free space for one extra output shard."
            ) from None
        return BatchResult(paths, merge_ranges(rows), self._node, workers.warnings, receipts_of(on_hub))

    def _create(self, batch: TaskBatch) -> dict[str, Path]:
        """Create this attempt's files, under names that no other attempt will use."""
        assert self._requirements.folder
        names = {part.path for job in batch.jobs for part in job.target.parts.values()}
        paths = {name: self._requirements.folder / f"{batch.number}-{secrets.token_hex(8)}{PARTIAL}" for name in names}
        for name, path in paths.items():
            if batch.whole and name == batch.whole.name:
                assert isinstance(batch.whole.head, bytes)
                disk.create(path, batch.whole.head, batch.whole.size)
            else:
                disk.create(path)
        return paths


class ActorPool:
    """Each actor runs one task batch at a time. Ray restarts a lost actor, which then repeats its batch."""

    def __init__(
        self, capacity: Capacity, requirements: NodeRequirements, streamed: StreamedFiles, budget_bytes: int
    ) -> None:
        # The actor's second thread answers the progress polls.
        options = {**capacity.resources, "max_concurrency": 2, "max_restarts": _MAX_RESTARTS, "max_task_retries": -1}
        launch = ray.remote(**options)(Worker).remote
        arguments = requirements, streamed, capacity.device, capacity.cores, budget_bytes
        actors = [launch(*arguments) for _ in range(capacity.workers)]
        self.descriptions: set[str] = set()
        self.contributors: set[Any] = set()
        self._calls: dict[Any, tuple[Any, TaskBatch | None]] = {actor.start.remote(): (actor, None) for actor in actors}
        self._polls: dict[Any, Any] = {}
        self._in_flight_bytes: dict[int, int] = {}
        self._last_answer_time = time.monotonic()

    def first_device(self) -> Device:
        while not (call := self._next_ready_call()):
            pass
        device: Device = result_of(call)
        self.descriptions.add(device.description)
        return device

    def fill(
        self, batches: Sequence[TaskBatch], required_device: str | None, tracker: ProgressTracker | None
    ) -> Iterator[tuple[TaskBatch, BatchResult]]:
        queue, left = deque(batches), len(batches)
        while left:
            if tracker:
                tracker.show_progress(self._poll())
            if not (call := self._next_ready_call()):
                continue
            result = result_of(call)
            actor, batch = self._calls.pop(call)
            if queue:
                following = queue.popleft()
                self._calls[actor.fill.remote(following, required_device)] = actor, following
            else:
                ray.kill(actor)  # a lost actor may be waiting for its resources
            if batch is None:
                self.descriptions.add(result.description)
                continue
            left -= 1
            self.contributors.add(actor)
            yield batch, result

    def close(self) -> None:
        for call, (actor, _) in self._calls.items():
            ray.cancel(call)  # or Ray would log that it retries the call
            ray.kill(actor)

    def _next_ready_call(self) -> Any:
        ready, _ = ray.wait(list(self._calls), timeout=_POLL_SECONDS)
        if ready:
            self._last_answer_time = time.monotonic()
        elif time.monotonic() - self._last_answer_time > _WARN_AFTER_SECONDS:
            self._last_answer_time = float("inf")
            logging.getLogger("quantkit").warning(
                "No worker has answered for a minute. `ray status` shows whether they are waiting for resources."
            )
        return ready[0] if ready else None

    def _poll(self) -> int:
        """Return the source bytes done in the running batches, as last reported. This never blocks."""
        busy = {actor: batch.number for actor, batch in self._calls.values() if batch}
        for actor in busy:
            if actor in self._polls and ray.wait([self._polls[actor]], timeout=0)[0]:
                with suppress(ray.exceptions.RayError):  # the batch's own call reports the error
                    number, nbytes = ray.get(self._polls.pop(actor))
                    self._in_flight_bytes[number] = nbytes
            if actor not in self._polls:
                self._polls[actor] = actor.progress.options(max_task_retries=0).remote()
        return sum(self._in_flight_bytes.get(number, 0) for number in busy.values())
