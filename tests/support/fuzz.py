"""Feeds damaged files and arguments to quantkit, which may only succeed or raise a QuantkitError.

python -m tests.support.fuzz TARGET... FOLDER --seconds 600 [--seed N]   the first run makes sound inputs in FOLDER
python -m tests.support.fuzz TARGET FOLDER --first CASE --cases 1        makes a finding again, and leaves it in FOLDER
"""

import argparse
import itertools
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
import traceback
from collections import Counter
from pathlib import Path

import quantkit
from quantkit.core.dtypes import DTYPES
from quantkit.core.names import printable
from quantkit.formats.registry import open_checkpoint
from quantkit.io.source import resolve
from tests.support import fuzz_arguments, fuzz_targets

TARGETS = fuzz_targets.TARGETS | fuzz_arguments.TARGETS
MEMORY_BYTES = 2 * 10**9  # a header at its limit needs most of this: Python may take 4 bytes for each one of text
CASE_CPU_SECONDS, CASE_SECONDS = 10, 120
FORMATS = ["bf16", "fp8-block", "ct-fp8:tensor", "int8:w8a16", "gguf:q4_k_m", "mlx:q4"]


def check_extents(case, rng):
    """What is accepted lies inside its file."""
    for weight in open_checkpoint(resolve(case.source)).weights.values():
        for part in (part for part in weight.parts.values() if part.nbytes):
            last = sum((size - 1) * step for size, step in zip(part.shape, part.steps, strict=True))
            assert 0 <= part.offset <= os.path.getsize(part.path) - (last + 1) * DTYPES[part.dtype].itemsize


def plan(case, rng):
    quantkit.convert(case.source, case.folder.with_suffix(".out"), rng.choice(FORMATS), dry_run=True)


OPERATIONS = [
    lambda case, rng: quantkit.inspect(case.source, tensors=True),
    check_extents,
    lambda case, rng: quantkit.validate(case.source, tp=rng.choice([None, 2])),
    plan,
]
"""Each gets every case that has no operation of its own."""


class TooSlow(BaseException):
    pass


def _give_up(number, frame):
    raise TooSlow


def attempt(operation, case, rng):
    """The word "accepted", or the refusal's code. Anything else is raised."""
    signal.setitimer(signal.ITIMER_PROF, CASE_CPU_SECONDS)
    signal.alarm(CASE_SECONDS)
    try:
        operation(case, rng)
    except quantkit.QuantkitError as error:
        return next((finding.code for finding in getattr(error, "findings", ())), "refused")
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.alarm(0)
    return "accepted"


def fuzz(target, folder, seed, numbers, seconds):
    """The outcome of each case's first operation, and the distinct places that crashed."""
    make, work = TARGETS[target](folder / "sound"), folder / f"{target}-{seed}"
    outcomes, crashes, end = Counter(), Counter(), time.monotonic() + seconds
    for number in itertools.takewhile(lambda _: time.monotonic() < end, numbers):
        shutil.rmtree(work, ignore_errors=True)
        work.mkdir()
        case = make(work, rng := random.Random(f"{seed} {number}"))
        results = []
        for operation in [lambda case, rng: case.operation()] if case.operation else OPERATIONS:
            try:
                results.append(attempt(operation, case, rng))
            except (Exception, TooSlow) as error:
                results.append("crashed")
                frames = [each for each in traceback.extract_tb(error.__traceback__) if "quantkit" in each.filename]
                crashes[place := (type(error), *(each[:2] for each in frames[-1:]))] += 1
                if crashes[place] == 1:
                    lines = "".join(traceback.format_exception(error, limit=-4)).split("\n")
                    print(f"case {number}:", *(printable(line)[:300] for line in lines), sep="\n", flush=True)
        outcomes[results[0]] += 1
    return outcomes, crashes


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("targets", nargs="+", choices=TARGETS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--cases", type=int, default=sys.maxsize // 2)
    given = parser.parse_args()
    if not (given.folder / "sound").exists():  # in a process of its own, since torch does not fit under the cap
        subprocess.run([sys.executable, "-m", "tests.support.fuzz_inputs", given.folder / "sound"], check=True)
    import torch  # noqa: F401  A CUDA build maps more than the limit, so it must load before that is set.

    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    for number in (signal.SIGPROF, signal.SIGALRM):
        signal.signal(number, _give_up)
    numbers = range(given.first, given.first + given.cases)
    findings = 0
    for target in given.targets:
        outcomes, crashes = fuzz(target, given.folder.absolute(), given.seed, numbers, given.seconds)
        counts = ", ".join(f"{outcome} {count}" for outcome, count in outcomes.most_common())
        print(f"{target}: {outcomes.total()} cases, {len(crashes)} findings; {counts}", flush=True)
        findings += len(crashes)
    sys.exit(bool(findings))


if __name__ == "__main__":
    main()
