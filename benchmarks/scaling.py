"""How the memory and time of whole conversions grow with the checkpoint, and the time to plan 92,000 tensors.

The checkpoints are generated one at a time: Llamas of one width with more and more layers, and then one layer so
wide that each MLP matrix is larger than --max-memory. The scratch folder needs 2.5 times the largest size.
Each source is in the page cache, and each run ends with quantkit's own sync.
"""

import argparse
import os
import resource
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import count, pairwise
from math import prod
from pathlib import Path
from statistics import median
from typing import NamedTuple

from generate import Llama
from measure import QUANTKIT, describe_machine, gpu_memory_samples, run

from quantkit.core.sizes import parse_size

# In a process of its own, because torch in this one would raise the peak that every child inherits.
GENERATE = (sys.executable, Path(__file__).with_name("generate.py"))
HIDDEN, VOCABULARY = 2048, 8192
CONVERSIONS = (("bf16", "ct-fp8:tensor"), ("bf16", "gguf:q4_k_m"), ("bf16", "fp8-block"), ("fp8-block", "bf16"))
PLANS = ("fp8-block:ue8m0", "bf16", "int8")


class Sample(NamedTuple):
    source_bytes: float
    seconds: float
    cpu_seconds: float
    host_bytes: float
    gpu_bytes: float


def size_of(model: Llama) -> int:
    return sum(2 * prod(tensor.shape) for tensor in model.tensors())


def of_size(nbytes: float) -> Llama:
    """The shallowest model of at least this size."""
    return next(model for layers in count(1) if size_of(model := Llama(HIDDEN, layers, VOCABULARY)) >= nbytes)


def wider_than(budget_bytes: int) -> Llama:
    """The narrowest model with a matrix larger than the budget."""
    models = (Llama(hidden, 1, VOCABULARY) for hidden in count(512, 512))
    return next(model for model in models if 2 * model.hidden * model.inner > budget_bytes)


def sample(source: Path, output: Path, flags: Sequence[str], on_gpu: bool) -> Sample:
    shutil.rmtree(output, ignore_errors=True)
    os.sync()
    for file in source.iterdir():  # quantkit leaves what it writes out of the page cache
        with file.open("rb") as handle:
            while handle.read(1 << 20):
                pass
    with gpu_memory_samples() if on_gpu else nullcontext([0]) as gpu:
        process = run([*QUANTKIT, "convert", source, output, *flags])
    if process.host_bytes <= resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024:
        sys.exit("The conversion's peak memory is hidden by that of this process.")
    source_bytes = sum(file.stat().st_size for file in source.iterdir())
    return Sample(source_bytes, process.seconds, process.cpu_seconds, process.host_bytes, max(gpu) - gpu[0])


def convert_all(model: Llama, arguments: argparse.Namespace, warm_up: bool) -> Iterator[Sample]:
    """The medians for each of `CONVERSIONS`. Warming up fills the caches of compiled kernels."""
    folder = arguments.scratch / "model"
    run([*GENERATE, "8b", folder / "from-bf16", *(f"--{key}={value}" for key, value in model._asdict().items())])
    for source, to in CONVERSIONS:
        if not (path := folder / f"from-{source}").exists():
            (folder / "output").rename(path)
        flags = "--to", to, "--device", arguments.device, "--max-memory", arguments.max_memory
        on_gpu = arguments.device != "cpu"
        samples = [sample(path, folder / "output", flags, on_gpu) for _ in range(warm_up + arguments.rounds)]
        yield Sample(*map(median, zip(*samples[warm_up:], strict=True)))
    shutil.rmtree(folder)


def print_growth(results: dict[str, list[Sample]], deep: Sequence[str]) -> None:
    """Ratios are to the first size. Time is linear if each added GB costs the same, whatever the start-up took."""
    print(
        "\n| Conversion | Checkpoint | Source GB | Size ratio | Seconds | Time ratio | s per added GB | CPU s "
        "| CPU s per added GB | Host GB | Host ratio | GPU GB | GPU ratio |\n" + "|---" * 13 + "|"
    )
    smaller = {second: first for first, second in pairwise(deep)}
    for index, (source, to) in enumerate(CONVERSIONS):
        base = results[deep[0]][index]
        for name, samples in results.items():
            this, wall, cpu = samples[index], "", ""
            if name in smaller:
                last = results[smaller[name]][index]
                added = (this.source_bytes - last.source_bytes) / 1e9
                wall = f"{(this.seconds - last.seconds) / added:.2f}"
                cpu = f"{(this.cpu_seconds - last.cpu_seconds) / added:.2f}"
            gpu = f"{this.gpu_bytes / 1e9:.2f} | {this.gpu_bytes / base.gpu_bytes:.2f}" if base.gpu_bytes else " | "
            print(
                f"| {source} to {to} | {name} | {this.source_bytes / 1e9:.2f} "
                f"| {this.source_bytes / base.source_bytes:.1f} | {this.seconds:.1f} "
                f"| {this.seconds / base.seconds:.2f} | {wall} | {this.cpu_seconds:.1f} | {cpu} "
                f"| {this.host_bytes / 1e9:.3f} | {this.host_bytes / base.host_bytes:.2f} | {gpu} |"
            )


def measure_growth(arguments: argparse.Namespace) -> None:
    base_bytes = size_of(of_size(parse_size(arguments.base, "--base")))
    deep = {f"{factor}x": of_size(factor * base_bytes) for factor in sorted({1, *arguments.factors})}
    wide = wider_than(parse_size(arguments.max_memory, "--max-memory"))
    results = {}
    for name, model in (deep | {f"{2 * wide.hidden * wide.inner / 1e9:.2f} GB tensors": wide}).items():
        # Triton compiles a kernel for each row length, numba one for all.
        warm_up = not results or (model is wide and arguments.device != "cpu")
        results[name] = list(convert_all(model, arguments, warm_up))
        figures = (f"{each.seconds:.1f} s and {each.host_bytes / 1e9:.3f} GB" for each in results[name])
        print(f"{name}: {', '.join(figures)}", file=sys.stderr, flush=True)
    print_growth(results, list(deep))


def measure_planning(arguments: argparse.Namespace) -> None:
    source, output = arguments.scratch / "deepseek", arguments.scratch / "output"
    run([*GENERATE, "deepseek", source])
    print("\n| DeepSeek-V3, --dry-run to | Seconds | CPU s | Host GB |\n" + "|---" * 4 + "|")
    for to in PLANS:
        runs = [run([*QUANTKIT, "convert", source, output, "--to", to, "--dry-run"]) for _ in range(arguments.rounds)]
        seconds, host_bytes, cpu_seconds = map(median, zip(*runs, strict=True))
        print(f"| {to} | {seconds:.2f} | {cpu_seconds:.2f} | {host_bytes / 1e9:.2f} |", flush=True)


def main() -> None:
    parts = {"planning": measure_planning, "growth": measure_growth}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scratch", type=Path, help="a folder that does not exist yet")
    parser.add_argument("--base", default="1.6GB", help="the smallest checkpoint, rounded up to whole layers")
    parser.add_argument("--factors", type=int, nargs="+", default=[3, 6, 10])
    parser.add_argument("--max-memory", default="1GB")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--only", choices=parts)
    arguments = parser.parse_args()
    if arguments.scratch.exists():
        parser.error(f"{arguments.scratch} exists")

    print(f"{describe_machine()}; --device {arguments.device}, --max-memory {arguments.max_memory}")
    try:
        for name in [arguments.only] if arguments.only else parts:
            parts[name](arguments)
    finally:
        shutil.rmtree(arguments.scratch, ignore_errors=True)


if __name__ == "__main__":
    main()
