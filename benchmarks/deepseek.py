"""DeepSeek-V3 from its headers, on disk and on a loopback hub; and the rates behind an estimate of converting it.

python benchmarks/generate.py deepseek deepseek
python benchmarks/generate.py deepseek-slice slice
python benchmarks/deepseek.py headers deepseek
python benchmarks/deepseek.py rates slice out --device cpu
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from measure import QUANTKIT, Run, describe_machine, run

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.clusters import quiet_ray
from tests.support.hub_server import REPO, serving

TARGETS = ("fp8-block:ue8m0", "bf16", "gguf:q4_k_m")
WAYS = {"local": [], "stream": ["--stream"], "ray": ["--ray", "local"]}


@contextmanager
def hub_with(folder: Path) -> Iterator[tuple[Any, dict[str, str]]]:
    with serving() as hub, TemporaryDirectory() as home:
        hub.publish(folder)
        yield hub, {"HF_ENDPOINT": hub.url, "HF_HOME": home, "HF_HUB_DOWNLOAD_TIMEOUT": "2"}


def headers(source: Path, rounds: int) -> None:
    weight_bytes = sum(file.stat().st_size for file in source.glob("*.safetensors"))
    commands = {"inspect": ["inspect"], "validate": ["validate"]}
    commands |= {f"dry run to {to}": ["convert", "nowhere", "--dry-run", "--to", to] for to in TARGETS}
    print("| Command | Disk, s | GB | Hub, s | GB | MB fetched | Requests |\n" + "|---" * 7 + "|")
    with hub_with(source) as (hub, environment):
        for label, (verb, *rest) in commands.items():
            hub.sent.clear()
            hub.requests.clear()
            cells = []
            for name in (source, REPO):
                runs = [run([*QUANTKIT, verb, name, *rest], environment) for _ in range(rounds)]
                cells += median(each.seconds for each in runs), max(each.host_bytes for each in runs) / 1e9
            figures = " | ".join(f"{cell:.2f}" for cell in (*cells, hub.sent.total() / rounds / 1e6))
            print(f"| {label} | {figures} | {hub.requests.total() // rounds} |", flush=True)
        hub.sent.clear()
        hub.requests.clear()
        hub.be_flaky()
        seconds = run([*QUANTKIT, "inspect", REPO], environment).seconds
        print(
            f"inspect with {hub.faults.total() - hub.faults[None]} of {hub.requests.total()} requests broken: "
            f"{seconds:.1f} s, {hub.sent.total() / 1e6:.1f} MB, {hub.sent.total() / weight_bytes:.4%} of the weights"
        )


def rates(source: Path, output: Path, device: str, ways: list[str], rounds: int) -> None:
    """Whole processes and a `sync`, in turns. Under Ray, the CPU time and peak would be the driver's alone."""
    weights = json.loads(subprocess.check_output([*QUANTKIT, "inspect", source, "--json"]))["parameters"]
    print(
        f"{weights:,} weights\n| To | Way | Seconds | Million weights/s | CPU seconds | Host GB |\n" + "|---" * 6 + "|"
    )
    with hub_with(source) as (_, environment), quiet_ray():
        for to in TARGETS:
            samples: dict[str, list[Run]] = {way: [] for way in ways}
            for way in ways * rounds:
                command = [*QUANTKIT, "convert", REPO if way == "stream" else source, output, "--to", to]
                os.sync()
                started = time.perf_counter()
                done = run([*command, "--device", device, *WAYS[way]], environment)
                os.sync()
                samples[way].append(done._replace(seconds=time.perf_counter() - started))
                shutil.rmtree(output)
            for way, found in samples.items():
                seconds, host_bytes, cpu_seconds = map(median, zip(*found, strict=True))
                costs = "|" if way == "ray" else f"{cpu_seconds:.1f} | {host_bytes / 1e9:.2f}"
                print(f"| {to} | {way} | {seconds:.1f} | {weights / seconds / 1e6:.0f} | {costs} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("headers", "rates"))
    parser.add_argument("source", type=Path)
    parser.add_argument("output", type=Path, nargs="?", help="for rates: a folder that does not exist yet")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(describe_machine())
    if arguments.what == "headers":
        headers(arguments.source.resolve(), arguments.rounds)
    elif not arguments.output or arguments.output.exists():
        parser.error("rates needs an output folder that does not exist yet")
    else:
        rates(arguments.source.resolve(), arguments.output, arguments.device, arguments.ways, arguments.rounds)


if __name__ == "__main__":
    main()
