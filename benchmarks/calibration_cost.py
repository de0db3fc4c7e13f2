"""Time and memory of calibrated conversions on a GPU, beside the plain ones.

python benchmarks/calibration_cost.py MODEL SCRATCH --text FILE [--to gguf:q4_k_m int8] [--windows 128] [--context 2048]
"""

import argparse
import shutil
from pathlib import Path

from measure import QUANTKIT, describe_machine, gpu_memory_samples, run

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("scratch", type=Path, help="a new folder, which is removed afterwards")
    parser.add_argument("--text", required=True)
    parser.add_argument("--to", nargs="+", default=["gguf:q4_k_m", "int8", "fp8-block:ue8m0"])
    parser.add_argument("--windows", default="128")
    parser.add_argument("--context", default="2048")
    given = parser.parse_args()
    given.scratch.mkdir(parents=True)
    sample = "--calibrate", given.text, "--calibration-windows", given.windows, "--calibration-context", given.context
    print(f"{describe_machine()}\n| Format | Calibrated | Seconds | Host GB | GPU GB |\n" + "|---" * 5 + "|")
    for to in given.to:
        for flags in (("--calibrate", "none"), sample):
            with gpu_memory_samples() as samples:
                done = run([*QUANTKIT, "convert", given.model, given.scratch, "--to", to, "--device", "cuda", *flags])
            figures = f"{done.seconds:.1f} | {done.host_bytes / 1e9:.2f} | {(max(samples) - samples[0]) / 1e9:.2f}"
            print(f"| `{to}` | {'yes' if flags == sample else 'no'} | {figures} |", flush=True)
            shutil.rmtree(given.scratch)
