"""`--stream` on Ray. The hub token stays in the driver, which resolves each file to a signed address for the workers.

This module imports Ray, which is an optional dependency.
"""

import asyncio
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from quantkit.executor.prefetch import Prefetcher, prefetch_budget
from quantkit.executor.ray.nodes import Capacity
from quantkit.executor.ray.session import result_of
from quantkit.io.remote import RemoteFile, register_files
from quantkit.io.remote.errors import HubError
from quantkit.io.remote.receipts import Receipt

Received = dict[str, list[Receipt]]
"""Receipts by the path of their file."""


class AddressDesk:
    """An actor that passes the workers' requests for addresses to the driver, which Ray gives them no way to call."""

    def __init__(self) -> None:
        self._requests: asyncio.Queue[tuple[int, str, str | None]] = asyncio.Queue()
        self._answers: list[asyncio.Future[str | Exception]] = []

    async def ask(self, path: str, refused: str | None) -> str | Exception:
        self._answers.append(answer := asyncio.Future[str | Exception]())
        self._requests.put_nowait((len(self._answers) - 1, path, refused))
        return await answer

    async def next_request(self) -> tuple[int, str, str | None]:
        return await self._requests.get()

    async def answer(self, number: int, address: str | Exception) -> None:
        self._answers[number].set_result(address)


class StreamedFiles(NamedTuple):
    """What a worker needs to read the source. Pickling a `RemoteFile` leaves out its token."""

    files: dict[str, RemoteFile]
    desk: Any

    @contextmanager
    def opened(self) -> Iterator[dict[str, RemoteFile]]:
        """Register new copies of the files, whose receipts are therefore those of this `with` block alone."""
        unsigned = threading.Event()

        def resolve(path: str, refused: str | None) -> str:
            address: str | Exception = ray.get(self.desk.ask.remote(path, refused))
            if isinstance(address, Exception):
                raise address
            if self.files[path].repository.is_on_hub(address):
                unsigned.set()
            return address

        copies = {
            path: RemoteFile(file.repository, file.name, file.size, file.hash, partial(resolve, path))
            for path, file in self.files.items()
        }
        try:
            with register_files(copies):
                yield copies
        except HubError as error:
            if not unsigned.is_set():
                raise
            raise HubError(
                f"On a Ray worker: {error} This server gives no signed addresses, and your token is never sent to "
                "workers. If the model needs one, set HF_TOKEN or run `hf auth login` on each node."
            ) from None


@contextmanager
def serving_addresses(files: dict[str, RemoteFile]) -> Iterator[StreamedFiles]:
    """Answer the workers' requests for the addresses of `files` in a background thread."""
    if not files:
        yield StreamedFiles({}, None)
        return
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)  # others may be lost
    # Waiting `ask` calls must never take up all the actor's slots, or the driver could not answer them.
    desk = ray.remote(num_cpus=0, scheduling_strategy=here, max_concurrency=1 << 20)(AddressDesk).remote()
    stopped, using_ray = threading.Event(), threading.Lock()

    def serve() -> None:
        with suppress(ray.exceptions.RayError):  # the desk was killed
            reply: tuple[int, str | Exception] | None = None
            while True:
                with using_ray:
                    if stopped.is_set():
                        return
                    if reply:
                        desk.answer.remote(*reply)
                    number, path, refused = ray.get(desk.next_request.remote())
                try:
                    reply = number, files[path].client.address(refused)
                except HubError as error:
                    reply = number, error

    threading.Thread(target=serve, name="quantkit-addresses", daemon=True).start()
    try:
        yield StreamedFiles(files, desk)
    finally:
        stopped.set()
        ray.kill(desk)
        with using_ray:  # a call after Ray's shutdown would start a new cluster
            pass


def receipts_of(files: Mapping[str, RemoteFile]) -> Received:
    return {path: file.receipts.log for path, file in files.items() if file.receipts and file.receipts.log}


def add_receipts(files: Mapping[str, RemoteFile], received: Received) -> None:
    for path, new in received.items():
        receipts = files[path].receipts
        assert receipts
        receipts.add(new)


def verify(source: StreamedFiles, capacity: Capacity, budget_bytes: int) -> None:
    """Run a hash pass on the cluster for each file that has unverified receipts.

    A file's ranges went to several workers, and its hash needs them all in order, so this fetches the file again.
    """
    launch = ray.remote(**capacity.resources)(_verify_file).remote
    queue = [{path: file} for path, file in source.files.items() if file.receipts and not file.receipts.all_verified]
    calls: list[Any] = []
    while queue or calls:
        # Only one call for each worker is pending, since cancelling a task after an error can crash Ray's driver.
        while queue and len(calls) < capacity.workers:
            files = queue.pop()
            calls.append(launch(source._replace(files=files), receipts_of(files), budget_bytes))
        [finished], calls = ray.wait(calls)
        add_receipts(source.files, result_of(finished))


def _verify_file(source: StreamedFiles, received: Received, budget_bytes: int) -> Received:
    with source.opened() as files, Prefetcher([], prefetch_budget(budget_bytes), files) as prefetcher:
        add_receipts(files, received)
        prefetcher.verify()
    return receipts_of(files)
