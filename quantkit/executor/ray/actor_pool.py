"""Ray's actors, and the calls that are out to them."""

import logging
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from quantkit.core.errors import DeviceError, QuantkitError
from quantkit.executor.devices import Device
from quantkit.executor.progress import ProgressTracker
from quantkit.executor.ray import nodes
from quantkit.executor.ray.batches import BatchResult, TaskBatch
from quantkit.executor.ray.compatibility import NodeRequirements
from quantkit.executor.ray.nodes import Capacity
from quantkit.executor.ray.worker import Worker

# Of one actor, so that a parcel that kills its worker ends the run. Calls are retried without limit, since Ray
# spends retries on a lost node until it declares it dead.
_RESTARTS = 5
_POLL_SECONDS = 0.25
_PATIENCE_SECONDS = 60


class ActorPool:
    """Each actor has one parcel at a time. Ray starts a lost actor again, and has it repeat that parcel."""

    def __init__(self, capacity: Capacity, requirements: NodeRequirements, budget_bytes: int) -> None:
        import ray

        # The second thread answers for progress.
        kind = ray.remote(**capacity.resources, max_restarts=_RESTARTS, max_task_retries=-1, max_concurrency=2)(Worker)
        actors = [
            kind.remote(requirements, capacity.device, capacity.cores, budget_bytes) for _ in range(capacity.workers)
        ]
        self.descriptions: set[str] = set()
        self.contributors: set[Any] = set()
        self._calls: dict[Any, tuple[Any, TaskBatch | None]] = {actor.start.remote(): (actor, None) for actor in actors}
        self._polls: dict[Any, Any] = {}
        self._under_way: dict[int, int] = {}
        self._looked = time.monotonic()

    def first_device(self) -> Device:
        while not (call := self._next_answer()):
            pass
        device: Device = _result(call)
        self.descriptions.add(device.description)
        return device

    def fill(
        self, parcels: Sequence[TaskBatch], required_device: str | None, tracker: ProgressTracker | None
    ) -> Iterator[tuple[TaskBatch, BatchResult]]:
        import ray

        queue, left = deque(parcels), len(parcels)
        while left:
            if tracker:
                tracker.show_progress(self._poll())
            if not (call := self._next_answer()):
                continue
            result = _result(call)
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
        import ray

        for call, (actor, _) in self._calls.items():
            ray.cancel(call)  # or Ray would announce that it tries the call again
            ray.kill(actor)

    def _next_answer(self) -> Any:
        import ray

        ready, _ = ray.wait(list(self._calls), timeout=_POLL_SECONDS)
        if ready:
            self._looked = time.monotonic()
        elif time.monotonic() - self._looked > _PATIENCE_SECONDS:
            self._looked = float("inf")
            logging.getLogger("quantkit").warning(
                "No worker has answered for a minute. `ray status` shows whether they are waiting for resources."
            )
        return ready[0] if ready else None

    def _poll(self) -> int:
        """Bytes of source that are done in the parcels not yet returned, as far as is known without waiting."""
        import ray

        busy = {actor: batch.number for actor, batch in self._calls.values() if batch}
        for actor in busy:
            if actor in self._polls and ray.wait([self._polls[actor]], timeout=0)[0]:
                with suppress(ray.exceptions.RayError):  # the parcel's own call will tell
                    number, nbytes = ray.get(self._polls.pop(actor))
                    self._under_way[number] = nbytes
            if actor not in self._polls:
                self._polls[actor] = actor.progress.options(max_task_retries=0).remote()
        return sum(self._under_way.get(number, 0) for number in busy.values())


def _result(call: Any) -> Any:
    import ray

    try:
        return ray.get(call)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, QuantkitError):
            raise error.cause from None
        raise
    except ray.exceptions.RayError as error:
        cause = nodes.last_line(error).partition(". ")[0]
        raise DeviceError(
            f"Ray gave up on a worker: {cause}. If nodes run out of memory, set a lower --max-memory."
        ) from None
