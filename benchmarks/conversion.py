"""Whole conversions beside `cp -r`, the disk's limit and llm-compressor's `model_free_ptq`, each with its `sync`.

The contenders take turns, after one round of quantkit that starts with empty caches of compiled kernels. The limit
is a direct write of as many bytes as the first format has. With `--cold`, a direct read of the source replaces both.
llm-compressor pins its dependencies, so it runs in a Python of its own.
"""

import argparse
import os
import shutil
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import nullcontext
from pathlib import Path
from statistics import median
from typing import NamedTuple

from disk import evict, files_in
from measure import QUANTKIT, describe_machine, gpu_memory_samples, run

PEER_SCHEMES = {"fp8-block": "FP8_BLOCK", "ct-fp8:channel": "FP8_DYNAMIC", "int8": "W8A8"}
PEER_SCHEMES |= {"mxfp8": "MXFP8", "mxfp4": "MXFP4A16", "nvfp4": "NVFP4A16", "w4a16": "W4A16"}
PEER = """
import sys
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import model_free_ptq
source, output, scheme, device, group = sys.argv[1:]
if group:
    scheme = preset_name_to_scheme(scheme, ["Linear"])
    scheme.weights.group_size = int(group)
model_free_ptq(source, output, scheme=scheme, ignore=["lm_head", "model.embed_tokens"], device=device)
"""


def peer_command(
    python: str, source: Path, output: Path, to: str, device: str, group: object = None
) -> list[str | Path]:
    return [python, "-c", PEER, source, output, PEER_SCHEMES[to], device, str(group or "")]


class Sample(NamedTuple):
    seconds: float
    cpu_seconds: float
    host_bytes: int
    gpu_bytes: int
    output_bytes: int


def sample(command: list[str | Path], output: Path) -> Sample:
    os.sync()
    with gpu_memory_samples() if shutil.which("nvidia-smi") else nullcontext([0]) as gpu:
        started = time.perf_counter()
        process = run(command)
        os.sync()
        seconds = time.perf_counter() - started
    written = 0
    if output.exists():
        written = sum(path.stat().st_size for path in files_in(output))
        shutil.rmtree(output)
    return Sample(seconds, process.cpu_seconds, process.host_bytes, max(gpu) - gpu[0], written)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("output", type=Path, help="a folder that does not exist yet")
    parser.add_argument("--to", nargs="+", default=["fp8-block"], help="formats, each with an optional @DEVICE")
    parser.add_argument("--cold", action="store_true", help="drop the source from the page cache before each run")
    parser.add_argument("--peer-python", help="a Python with llmcompressor installed")
    parser.add_argument("--imatrix", help="an importance matrix for quantkit")
    parser.add_argument("--lora", help="an adapter: each format is then timed with it and without")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    source, output = arguments.source.resolve(), arguments.output
    if output.exists():
        parser.error(f"{output} exists")

    print(describe_machine())
    caches, sizes = tempfile.TemporaryDirectory(), []
    disk: list[str | Path] = [sys.executable, Path(__file__).with_name("disk.py")]
    baseline = ("direct read", "") if arguments.cold else ("cp -r", "")
    commands = {baseline: [*disk, "read", source] if arguments.cold else ["cp", "-rL", source, output]}
    for index, target in enumerate(arguments.to):
        to, _, device = target.partition("@")
        empty = (f"{each}_CACHE_DIR={caches.name}/{index}/{each}" for each in ("NUMBA", "TRITON"))
        rounding = ("--imatrix", arguments.imatrix) if arguments.imatrix else ("--calibrate", "none")  # as the peer
        flags = "--to", to, "--device", device or "auto", *rounding
        commands["quantkit", target] = ["env", *empty, *QUANTKIT, "convert", source, output, *flags]
        first = sample(commands["quantkit", target], output)
        sizes.append(first.output_bytes)
        print(f"first run of {target}: {first.seconds:.1f} s", flush=True)
        if arguments.lora:
            commands["quantkit --lora", target] = [*commands["quantkit", target], "--lora", arguments.lora]
            sample(commands["quantkit --lora", target], output)
        if arguments.peer_python and to in PEER_SCHEMES:
            device = device or ("cuda" if shutil.which("nvidia-smi") else "cpu")
            commands["model_free_ptq", target] = peer_command(arguments.peer_python, source, output, to, device)
    if not arguments.cold:
        commands["direct write", ""] = [*disk, "write", output, str(sizes[0])]

    samples = defaultdict(list)
    for _ in range(arguments.rounds):
        for key, command in commands.items():
            if arguments.cold:
                evict(source)
            samples[key].append(sample(command, output))
            print(*key, samples[key][-1], file=sys.stderr, flush=True)  # a run that is cut short keeps these

    seconds = {key: median(each.seconds for each in found) for key, found in samples.items()}
    print(f"| Tool | Format | Median s | Runs | Time / {baseline[0]} | Peer's time / ours | CPU s | Host GB | GPU GB |")
    print("|---" * 9 + "|")
    for (tool, to), found in samples.items():
        peer = seconds.get(("model_free_ptq", to)) if tool == "quantkit" else None
        host, gpu = max(each.host_bytes for each in found), max(each.gpu_bytes for each in found)
        print(
            f"| {tool} | {to} | {seconds[tool, to]:.1f} | {', '.join(f'{each.seconds:.1f}' for each in found)} "
            f"| {seconds[tool, to] / seconds[baseline]:.2f} | {f'{peer / seconds[tool, to]:.2f}' if peer else ''} "
            f"| {median(each.cpu_seconds for each in found):.1f} | {host / 1e9:.2f} | {gpu / 1e9:.2f} |"
        )


if __name__ == "__main__":
    main()
