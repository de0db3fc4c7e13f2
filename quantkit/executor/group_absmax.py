"""The absmax of each scale group, which some workers measure while others wait for it."""

from __future__ import annotations

import threading
from collections import Counter, defaultdict
from collections.abc import Iterator

from quantkit.executor.tasks import Step, Task


class GroupAbsmax:
    """A group's absmax tasks must start before any task that waits for the result."""

    def __init__(self, lock: threading.RLock) -> None:
        """A worker may hold `lock` while it calls `wait`, which releases it for the time of the wait."""
        self._changed = threading.Condition(lock)
        self._pending: Counter[str | None] = Counter()
        self._largest: dict[str | None, float] = defaultdict(float)
        self._failure: BaseException | None = None

    def register(self, tasks: Iterator[Task]) -> Iterator[Task]:
        for task in tasks:
            if task.step == Step.ABSMAX:
                with self._changed:
                    self._pending[task.job.scale_group] += 1
            yield task

    def update(self, task: Task, amax: float) -> None:
        group = task.job.scale_group
        with self._changed:
            self._largest[group] = max(self._largest[group], amax)
            self._pending[group] -= 1
            self._changed.notify_all()

    def fail(self, error: BaseException) -> None:
        """Wake the waiting workers with this error, since the worker that failed will never measure its bands."""
        with self._changed:
            self._failure = self._failure or error
            self._changed.notify_all()

    def wait(self, group: str | None) -> float | None:
        if not group:
            return None
        with self._changed:
            self._changed.wait_for(lambda: self._failure or not self._pending[group])
            if self._failure and self._pending[group]:
                raise self._failure
            return self._largest[group]
