"""KL by llama-perplexity, time and memory of GGUF files, beside llama-quantize's. llama.cpp must be on the path.

python benchmarks/gguf_quality.py MODEL SCRATCH --text FILE [--mixes q2_k q4_k_m q6_k] [--chunks N]
"""

import argparse
import os
import re
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

from measure import QUANTKIT, describe_machine, run

THREADS = os.environ.get("OMP_NUM_THREADS") or str(len(os.sched_getaffinity(0)))


def llama_perplexity(file: Path, base: Path, *flags: str | Path) -> str:
    command = ["llama-perplexity", "-m", file, "-c", "512", "-b", "512", "-t", THREADS, "--kl-divergence-base", base]
    done = subprocess.run([*command, *flags], capture_output=True, text=True, errors="replace", check=True)
    return done.stdout + done.stderr


def kl(file: Path, base: Path) -> str:
    for _ in range(3):  # it can exit before its logging thread has printed the result
        if found := re.search(r"Mean +KLD: +(\S+ ± +\S+)", llama_perplexity(file, base, "--kl-divergence")):
            return " ".join(found[1].split())
    sys.exit("llama-perplexity printed no result")


def compare(model: Path, scratch: Path, mixes: list[str], text: Path | None, chunks: int) -> None:
    plain, base, out = scratch / "bf16.gguf", scratch / "logits", scratch / "out.gguf"
    run([*QUANTKIT, "convert", model, plain, "--to", "gguf:bf16"])
    if text:
        llama_perplexity(plain, base, "-f", text, "--chunks", str(chunks))
    print("| Mix | Tool | Seconds | Host GB | MB | KL |\n" + "|---" * 6 + "|")
    for mix in mixes:
        tools = {
            "quantkit": [*QUANTKIT, "convert", model, out, "--to", f"gguf:{mix}", "--device", "cpu"],
            "llama-quantize": ["llama-quantize", plain, out, mix, THREADS],
        }
        for tool, command in tools.items():
            seconds, host_bytes, _ = run(command)
            figures = f"{seconds:.1f} | {host_bytes / 1e9:.2f} | {out.stat().st_size / 1e6:,.1f}"
            print(f"| `{mix}` | {tool} | {figures} | {kl(out, base) if text else ''} |", flush=True)
            out.unlink()
    readers = {"inspect": [*QUANTKIT, "inspect"], "gguf-dump": [sys.executable, "-m", "gguf.scripts.gguf_dump"]}
    rounds = [[run([*command, plain]).seconds for command in readers.values()] for _ in range(7)]
    for name, times in zip(readers, zip(*rounds, strict=True), strict=True):
        print(f"{name}: {statistics.median(times):.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("scratch", type=Path, help="a new folder, which is removed afterwards")
    parser.add_argument("--text", type=Path, help="without it, KL is not measured")
    parser.add_argument("--mixes", nargs="*", default=["q2_k", "q4_k_m", "q6_k"])
    parser.add_argument("--chunks", type=int, default=8)
    given = parser.parse_args()
    given.scratch.mkdir(parents=True)
    print(describe_machine())
    compare(given.model, given.scratch, given.mixes, given.text, given.chunks)
    shutil.rmtree(given.scratch)
