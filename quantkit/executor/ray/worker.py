"""The Ray actor that fills parcels. It lives through a conversion, so torch and CUDA start once."""

import secrets
import threading
from pathlib import Path

from quantkit.core.errors import DeviceError, OutputError
from quantkit.executor.devices import Device, check_alike, open_device
from quantkit.executor.output import disk
from quantkit.executor.output.completed import Rows, merged
from quantkit.executor.output.destination import PARTIAL
from quantkit.executor.ray.batches import BatchResult, TaskBatch
from quantkit.executor.ray.compatibility import NodeRequirements, find_mismatches, name_node
from quantkit.executor.tasks import Task
from quantkit.executor.workers import Workers
from quantkit.io.remote import standing_in


class Worker:
    def __init__(self, requirements: NodeRequirements, device: str, cores: int, budget_bytes: int) -> None:
        import ray

        self._requirements, self._device_name, self._cores, self._budget_bytes = (
            requirements,
            device,
            cores,
            budget_bytes,
        )
        self._node = name_node(ray.get_runtime_context().get_node_id())
        self._device: Device | None = None
        self._progress = (-1, 0)
        self._filling = threading.Lock()

    def start(self) -> Device:
        """Ray may start a worker again on a node that joined after the driver's check."""
        if self._device is None:
            if found := find_mismatches(self._requirements):
                raise DeviceError(f"{self._node} {found[0]}")
            try:
                device = open_device(self._device_name)
            except DeviceError as error:
                raise DeviceError(f"On {self._node}: {error}") from None
            self._device = device._replace(workers=self._cores + 1) if device.name == "cpu" else device
        return self._device

    def progress(self) -> tuple[int, int]:
        """The number of the latest parcel, and how many bytes of its source are done."""
        return self._progress

    def fill(self, batch: TaskBatch, required_device: str | None) -> BatchResult:
        with self._filling:  # after a break in the network, Ray repeats a call that may still be running
            device = self.start()
            check_alike([device.description, required_device or device.description])
            return self._fill(batch, device)

    def _fill(self, batch: TaskBatch, device: Device) -> BatchResult:
        rows, lock = list[Rows](), threading.Lock()
        self._progress = (batch.number, 0)

        def note(task: Task, squared_error: float, squared_values: float) -> None:
            with lock:
                rows.append(Rows(task.job.number, task.start, task.stop, squared_error, squared_values))
                self._progress = (batch.number, self._progress[1] + task.progress_bytes)

        try:
            paths = self._create(batch)
            workers = Workers(paths.__getitem__, note, lambda: [device])
            with standing_in(self._requirements.on_hub):
                workers.fill(batch.jobs, batch.finished, self._budget_bytes)
            for path in paths.values():
                disk.sync(path)
        except OSError as error:
            raise OutputError(
                f"{self._node} cannot write {self._requirements.folder}: {error.strerror}. "
                "Beside the output, the storage must hold one more of its files for each worker."
            ) from None
        return BatchResult(paths, merged(rows), self._node, workers.warnings)

    def _create(self, batch: TaskBatch) -> dict[str, Path]:
        """Under names that no other attempt has, or will have."""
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
