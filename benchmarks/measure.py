"""Timing whole processes, with their peak memory."""

import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

QUANTKIT = (sys.executable, "-m", "quantkit")


class Run(NamedTuple):
    seconds: float
    host_bytes: int
    cpu_seconds: float


def run(command: Sequence[str | Path], environment: Mapping[str, str] | None = None) -> Run:
    """Wall time from start to exit, peak resident memory and CPU time.

    Linux starts a child's peak at its parent's, so the caller must stay smaller than what it measures.
    """
    with tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=log, stderr=log, env={**os.environ, **(environment or {})})
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            sys.exit(f"{command} failed:\n{log.read().decode()[-3000:]}")
    return Run(seconds, usage.ru_maxrss * 1024, usage.ru_utime + usage.ru_stime)


@contextmanager
def gpu_memory_samples() -> Iterator[list[int]]:
    """Bytes in use on GPU 0, CUDA's context included, every 100 ms. The list is filled when the block ends."""
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "-lms", "100"]
    samples: list[int] = []
    with subprocess.Popen(query, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        samples.append(int(process.stdout.readline()) << 20)
        try:
            yield samples
        finally:
            process.terminate()
            samples.extend(int(line) << 20 for line in process.stdout if line.strip().isdigit())


def describe_machine() -> str:
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "triton", "quantkit"))
    return f"{len(os.sched_getaffinity(0))} cores, Python {platform.python_version()}, {packages}"
