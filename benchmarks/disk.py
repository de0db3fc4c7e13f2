"""The disk's limits: direct reads or writes from 8 threads, and nothing else.

python benchmarks/disk.py read FOLDER
python benchmarks/disk.py write FOLDER BYTES
"""

import mmap
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

THREADS, REQUEST_BYTES = 8, 8 << 20


def transfer(call: Callable[[int, list[mmap.mmap], int], int], file: int, size: int) -> None:
    def work(thread: int) -> None:
        buffer = mmap.mmap(-1, REQUEST_BYTES)  # aligned to a page
        buffer.write(os.urandom(4096) * (REQUEST_BYTES // 4096))
        for offset in range(thread * REQUEST_BYTES, size, THREADS * REQUEST_BYTES):
            call(file, [buffer], offset)

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(work, range(THREADS)))
    os.close(file)


def files_in(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()] if folder.is_dir() else [folder]


def evict(folder: Path) -> None:
    """Drop the folder's files from the page cache."""
    for path in files_in(folder):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


if __name__ == "__main__":
    folder = Path(sys.argv[2])
    if sys.argv[1] == "read":
        for path in files_in(folder):
            transfer(os.preadv, os.open(path, os.O_RDONLY | os.O_DIRECT), path.stat().st_size)
    else:
        folder.mkdir()
        file = os.open(folder / "data", os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
        os.posix_fallocate(file, 0, int(sys.argv[3]))
        transfer(os.pwritev, file, int(sys.argv[3]))
