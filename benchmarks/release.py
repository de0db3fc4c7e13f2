"""Seconds of one calibrated GGUF output, of five from one pass, and of one whose types `--size` searches for.

python benchmarks/release.py MODEL SCRATCH [--device cuda] [--calibrate FILE] [--windows 128]
"""

import argparse
import shutil
from pathlib import Path

from measure import QUANTKIT, describe_machine, run

MIXES = "q4_k_m", "q3_k_m", "q5_k_m", "q6_k", "q8_0"

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("scratch", type=Path, help="a new folder, which is removed afterwards")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--calibrate", default="auto")
    parser.add_argument("--windows", default="128")
    given = parser.parse_args()
    flags = "--device", given.device, "--calibrate", given.calibrate, "--calibration-windows", given.windows

    def timed(label: str, *targets: str) -> tuple[float, int]:
        """Print a row, and return the seconds and the bytes that were written."""
        given.scratch.mkdir(parents=True)
        done = run([*QUANTKIT, "convert", given.model, given.scratch, *targets, *flags])
        nbytes = sum(file.stat().st_size for file in given.scratch.iterdir())
        shutil.rmtree(given.scratch)
        print(f"| {label} | {done.seconds:.1f} | {done.host_bytes / 1e9:.2f} |", flush=True)
        return done.seconds, nbytes

    print(f"{describe_machine()}\n| Run | Seconds | Host GB |\n|---|---|---|")
    one, nbytes = timed(f"`{MIXES[0]}`", "--to", f"gguf:{MIXES[0]}")
    five, _ = timed("Five mixes", *(word for mix in MIXES for word in ("--to", f"gguf:{mix}")))
    sized, _ = timed("`--size`, of the first's bytes", "--to", "gguf", "--size", f"{nbytes}B")
    print(f"Five outputs take {five / one:.2f} times as long as one. The search adds {sized - one:.1f} s.")
