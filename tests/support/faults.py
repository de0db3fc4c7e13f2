"""Run a conversion in a forked child, on a simulated disk that fails at a chosen call.

The disk wraps the functions of `os`. It remembers each file's content at its last fsync, and which new names and
renames no folder fsync has covered, so it can lose exactly what a power cut may lose.
"""

import errno
import os
import pickle
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from quantkit.executor.output import completed

POINTS = ("create", "write", "sync", "journal", "rename", "remove")
STAGE = ".quantkit-partial"

_CALLS = {
    "open": "create",
    "mkdir": "create",
    "ftruncate": "create",
    "posix_fallocate": "create",
    "pwrite": "write",
    "fsync": "sync",
    "rename": "rename",
    "replace": "rename",
    "unlink": "remove",
    "rmdir": "remove",
}
_JOURNALS = ("journal", "moves", ".quantkit-release")


class Fault(NamedTuple):
    kind: str
    """"kill", "power", or the name of an errno."""
    point: str
    index: int
    """Which call fails, counted among the calls at `point`."""
    seed: int = 0
    lasting: bool = False
    """Whether every later call fails too."""


class Disk:
    def __init__(self, root, fault):
        self.calls, self.injected = Counter(), False
        self._root, self._fault, self._random = root, fault, random.Random(fault.seed)
        self._lock = threading.RLock()
        self._real = {name: getattr(os, name) for name in _CALLS if hasattr(os, name)}
        self._paths = {}
        self._synced = {path.stat().st_ino: path.read_bytes() for path in self._files()}
        self._new_names, self._renames = set(), []

    def install(self):
        for name in self._real:
            setattr(os, name, lambda *arguments, name=name, **keywords: self._call(name, *arguments, **keywords))

    def _files(self):
        return sorted(path for path in self._root.rglob("*") if path.is_file())

    def _call(self, name, subject, *arguments, **keywords):
        path = self._paths.get(subject) if isinstance(subject, int) else Path(os.fsdecode(subject))
        with self._lock:
            ours = path is not None and path.is_relative_to(self._root)
            if ours and (name != "open" or arguments[0] & os.O_CREAT):
                self._maybe_inject(name, path, subject, arguments)
                result = self._do(name, path, subject, arguments, keywords)
            else:
                result = self._real[name](subject, *arguments, **keywords)
            if name == "open":
                self._paths[result] = path
        if name in ("fsync", "pwrite"):
            time.sleep(0.0003)  # lets writes fall between a sync and its record
        return result

    def _do(self, name, path, subject, arguments, keywords):
        if name == "fsync":
            return self._sync(path)
        if name == "pwrite" and self._random.random() < 0.2:  # a short write
            arguments = arguments[0][: self._random.randint(1, len(arguments[0]))], arguments[1]
        if name == "unlink" and path.exists():
            self._synced.pop(path.stat().st_ino, None)
        if name == "replace" and os.path.exists(arguments[0]):
            self._synced.pop(os.stat(arguments[0]).st_ino, None)
        if name == "open" and not path.exists():
            self._new_names.add(path)
        result = self._real[name](subject, *arguments, **keywords)
        if _CALLS[name] == "rename":
            self._renames.append((path, Path(arguments[0]), {path.parent, Path(arguments[0]).parent}))
        return result

    def _sync(self, path):
        if path.is_dir():
            self._new_names = {name for name in self._new_names if name.parent != path}
            for *_, unsynced in self._renames:
                unsynced.discard(path)
        else:
            self._synced[path.stat().st_ino] = path.read_bytes()

    def _maybe_inject(self, name, path, subject, arguments):
        point = "journal" if name == "pwrite" and path.name in _JOURNALS else _CALLS[name]
        self.calls[point] += 1
        kind, lasts = self._fault.kind, self.injected and self._fault.lasting
        if (point, self.calls[point] - 1) != (self._fault.point, self._fault.index) and not lasts:
            return
        self.injected = True
        if name == "pwrite":  # torn
            self._real[name](subject, arguments[0][: self._random.randint(0, len(arguments[0]))], arguments[1])
        if kind == "power":
            self._lose_power()
        if kind in ("kill", "power"):
            os.kill(os.getpid(), signal.SIGKILL)
        if name == "fsync" and path.is_file():  # Linux drops the pages, and reports it only once
            self._forget_writes(path)
        raise OSError(getattr(errno, kind), os.strerror(getattr(errno, kind)))

    def _forget_writes(self, path):
        size = 0 if path.name in _JOURNALS else path.stat().st_size
        if (synced := self._synced.get(path.stat().st_ino, b"").ljust(size, b"\0")) != path.read_bytes():
            path.write_bytes(synced)

    def _lose_power(self):
        """The worst case: the journal has reached the disk early, and nothing else has."""
        for path in self._files():
            if path.name != "journal":
                self._forget_writes(path)
        for origin, target, unsynced in reversed(self._renames):
            if unsynced and self._random.random() < 0.5 and target.exists() and not origin.exists():
                self._real["rename"](target, origin)
        for path in sorted(self._new_names):
            if path.name != "journal" and path.exists() and self._random.random() < 0.5:
                self._real["unlink"](path)


class RunOutcome(NamedTuple):
    killed: bool
    injected: bool
    result: object = None
    """What the function returned or raised."""
    calls: Counter | None = None


def run_with(fault, root, function):
    """Call `function` in a child. Only calls on paths under `root` count, and only those fail."""
    with tempfile.TemporaryFile() as answer:
        if not (child := os.fork()):
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(300)  # a hang fails the test
                if torch := sys.modules.get("torch"):  # else the workers race to rebuild its thread pool after the fork
                    torch.set_num_threads(torch.get_num_threads())
                completed._SHORTEST_PAUSE = completed._LONGEST_PAUSE = 0.002  # many records, though the models are tiny
                disk = Disk(root, fault)
                disk.install()
                try:
                    result = function()
                except Exception as error:
                    result = error
                pickle.dump(RunOutcome(False, disk.injected, result, disk.calls), answer)
                answer.flush()
            finally:
                os._exit(0)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert code in (0, -signal.SIGKILL)
        answer.seek(0)
        return RunOutcome(True, True) if code else pickle.load(answer)


def visible(folder):
    """Return the content of each file outside the staging folders."""
    paths = (path for path in folder.rglob("*") if path.is_file() and STAGE not in str(path))
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}
