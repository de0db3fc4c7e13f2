"""Whole conversions beside `cp -r` and llm-compressor's `model_free_ptq`, each timed with its `sync`.

The contenders take turns, after one untimed round of quantkit that fills Triton's cache of compiled kernels.
The source is in the page cache. llm-compressor pins its dependencies, so it runs in a Python of its own.
"""

import argparse
import os
import shutil
import sys
import time
from collections import defaultdict
from contextlib import nullcontext
from pathlib import Path
from statistics import median
from typing import NamedTuple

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
    host_bytes: int
    gpu_bytes: int


def sample(command: list[str | Path], output: Path, on_gpu: bool) -> Sample:
    os.sync()
    with gpu_memory_samples() if on_gpu else nullcontext([0]) as gpu:
        started = time.perf_counter()
        process = run(command)
        os.sync()
        seconds = time.perf_counter() - started
    shutil.rmtree(output)
    return Sample(seconds, process.host_bytes, max(gpu) - gpu[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("output", type=Path, help="a folder that does not exist yet")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--to", nargs="+", default=["fp8-block"])
    parser.add_argument("--peer-python", help="a Python with llmcompressor installed")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    source, output, device = arguments.source.resolve(), arguments.output, arguments.device
    if output.exists():
        parser.error(f"{output} exists")

    flags = "--device", device, "--calibrate", "none"  # the peer rounds plainly too
    ours = {to: [*QUANTKIT, "convert", source, output, "--to", to, *flags] for to in arguments.to}
    commands: dict[tuple[str, str], list[str | Path]] = {("cp -r", ""): ["cp", "-rL", source, output]}
    for to, command in ours.items():
        commands["quantkit", to] = command
        if arguments.peer_python and to in PEER_SCHEMES:
            commands["model_free_ptq", to] = peer_command(arguments.peer_python, source, output, to, device)

    print(describe_machine())
    on_gpu = device != "cpu"
    for to, command in ours.items():
        print(f"first run of {to}: {sample(command, output, on_gpu).seconds:.1f} s", flush=True)
    samples = defaultdict(list)
    for _ in range(arguments.rounds):
        for key, command in commands.items():
            samples[key].append(sample(command, output, on_gpu))
            print(*key, samples[key][-1], file=sys.stderr, flush=True)  # a run that is cut short keeps these

    seconds = {key: median(each.seconds for each in found) for key, found in samples.items()}
    print(
        "| Tool | Format | Median s | Runs | Time / cp | Peer's time / ours | Host GB | GPU GB |\n" + "|---" * 8 + "|"
    )
    for (tool, to), found in samples.items():
        peer = seconds.get(("model_free_ptq", to)) if tool == "quantkit" else None
        host, gpu = (max(sizes) / 1e9 for sizes in list(zip(*found, strict=True))[1:])
        print(
            f"| {tool} | {to} | {seconds[tool, to]:.1f} | {', '.join(f'{each.seconds:.1f}' for each in found)} "
            f"| {seconds[tool, to] / seconds['cp -r', '']:.2f} | {f'{peer / seconds[tool, to]:.2f}' if peer else ''} "
            f"| {host:.2f} | {gpu:.2f} |"
        )


if __name__ == "__main__":
    main()
