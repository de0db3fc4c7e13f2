"""Verifying byte ranges, which arrive in any order, against the hash of their whole file.

Each range that arrives leaves a receipt: its position and its own SHA-256. A `HashPass` reads the file once from start
to end, and hashes both the whole and each range that has a receipt. If all those hashes match, then the bytes that
were used are those of the file on the hub, whichever process or earlier run fetched them.
"""

import hashlib
import threading
from bisect import bisect_left, insort
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from quantkit.io.remote.errors import CorruptDownload, corrupt_download

if TYPE_CHECKING:
    from hashlib import _Hash

Span = tuple[int, int]


class Receipt(NamedTuple):
    start: int
    stop: int
    sha256: str
    verified: bool = False


class Receipts:
    """The receipts for one file."""

    def __init__(self, repo_id: str, name: str, size: int, hash: str) -> None:
        self.repo_id, self.name, self.size, self.hash = repo_id, name, size, hash
        self.log: list[Receipt] = []
        """Each receipt as it was added, and again as it was verified. `add` replays it in another process or run."""
        self._by_span: dict[Span, Receipt] = {}
        self._unverified: list[Span] = []  # sorted
        self._lock = threading.Lock()

    @property
    def all_verified(self) -> bool:
        return not self._unverified

    def record(self, start: int, data: bytearray) -> None:
        """Call this before the data is used."""
        self.add([Receipt(start, start + len(data), hashlib.sha256(data).hexdigest())])

    def add(self, receipts: Iterable[Receipt]) -> None:
        with self._lock:
            for receipt in receipts:
                known = self._by_span.get(span := (receipt.start, receipt.stop))
                if known and known.sha256 != receipt.sha256:
                    raise self.mismatch()
                if known and known.verified >= receipt.verified:
                    continue
                if known:
                    del self._unverified[bisect_left(self._unverified, span)]
                elif not receipt.verified:
                    insort(self._unverified, span)
                self._by_span[span] = receipt
                self.log.append(receipt)

    def unverified(self, start: int, stop: int) -> list[Receipt]:
        """Return the unverified receipts that start in [start, stop)."""
        with self._lock:
            first, last = (bisect_left(self._unverified, (offset, 0)) for offset in (start, stop))
            return [self._by_span[span] for span in self._unverified[first:last]]

    def mismatch(self) -> CorruptDownload:
        return corrupt_download(self.repo_id, self.name)


class HashPass:
    """One pass over a file. A receipt that is added after the pass has reached its range is left for the next pass."""

    def __init__(self, receipts: Receipts) -> None:
        self._receipts, self._position = receipts, 0
        is_git_blob = len(receipts.hash) == 40
        self._whole = hashlib.sha1(b"blob %d\0" % receipts.size) if is_git_blob else hashlib.sha256()
        self._open: dict[Receipt, _Hash] = {}
        self._matched: list[Receipt] = []

    def update(self, data: bytearray) -> None:
        """Take the file's next bytes, which must have been recorded. The last bytes verify the receipts, or raise."""
        start, stop = self._position, self._position + len(data)
        self._position = stop
        self._whole.update(data)
        for receipt in self._receipts.unverified(start, stop):
            if (receipt.start, receipt.stop) == (start, stop):  # `record` has compared it with this very data
                self._matched.append(receipt)
            else:
                self._open[receipt] = hashlib.sha256()
        for receipt, digest in list(self._open.items()):
            digest.update(memoryview(data)[max(receipt.start - start, 0) : receipt.stop - start])
            if receipt.stop <= stop:
                if self._open.pop(receipt).hexdigest() != receipt.sha256:
                    raise self._receipts.mismatch()
                self._matched.append(receipt)
        if stop == self._receipts.size:
            if self._whole.hexdigest() != self._receipts.hash:
                raise self._receipts.mismatch()
            self._receipts.add(receipt._replace(verified=True) for receipt in self._matched)


class ReceiptJournal:
    """Carries a source's receipts through a run's journal, so that a resumed run also verifies the earlier work."""

    def __init__(self, files: Iterable[Receipts], earlier: Iterable[dict[str, list[Receipt]]]) -> None:
        """`earlier` has what `take_new` returned in earlier runs."""
        self._files = {each.name: each for each in files}
        self._taken = dict.fromkeys(self._files, 0)
        for name, receipts in (pair for each in earlier for pair in each.items() if pair[0] in self._files):
            self._files[name].add(Receipt(*each) for each in receipts)

    def take_new(self) -> dict[str, list[Receipt]]:
        new = {name: added for name, each in self._files.items() if (added := each.log[self._taken[name] :])}
        self._taken |= {name: self._taken[name] + len(added) for name, added in new.items()}
        return new
