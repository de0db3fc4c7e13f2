"""Tokens per second and GPU memory of scoring, beside transformers.

python benchmarks/scoring.py MODEL SCRATCH --text FILE
"""

import argparse
import gc
import shutil
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from measure import QUANTKIT, describe_machine, gpu_memory_samples, run

import quantkit
from quantkit.commands.perplexity.args import PerplexityArgs
from quantkit.commands.perplexity.evaluate import evaluate_runners
from quantkit.formats.registry import open_checkpoint
from quantkit.io.source import resolve
from quantkit.runner.model import Runner
from quantkit.runner.store import opened_store
from quantkit.runner.text import read_text

CONTEXT = 2048
BATCH = 4  # windows; quantkit picks the same
FORMATS = ("ct-fp8:channel", "ct-fp8:tensor", "fp8-block", "fp8-block:ue8m0", "int8")


class Result(NamedTuple):
    perplexity: float
    seconds: float
    """Of the fastest pass with the weights loaded and the kernels compiled."""


def with_transformers(folder: Path, scoring: PerplexityArgs) -> Result:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, device_map="cuda")
    tokens = transformers.AutoTokenizer.from_pretrained(folder).encode(scoring.text.content, add_special_tokens=False)
    batches = torch.tensor(tokens[: scoring.windows * CONTEXT], device="cuda").view(-1, BATCH, CONTEXT)

    @torch.no_grad()
    def one_pass() -> Result:
        started = time.perf_counter()
        losses = [model(input_ids=ids, labels=ids, use_cache=False).loss for ids in batches]
        return Result(torch.stack(losses).mean().exp().item(), time.perf_counter() - started)

    return min((one_pass() for _ in range(3)), key=lambda result: result.seconds)


def with_quantkit(folder: Path, scoring: PerplexityArgs) -> Result:
    with opened_store("cuda") as (device, store):
        runner = Runner(str(folder), open_checkpoint(resolve(folder)), store)
        report = min(
            (evaluate_runners([runner], None, device, scoring)[0] for _ in range(3)), key=lambda report: report.seconds
        )
    return Result(report.perplexity, report.seconds)


def row(label: str, work: Callable[[PerplexityArgs], Result], scoring: PerplexityArgs) -> str:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    result = work(scoring)
    rate, peak = scoring.windows * CONTEXT / result.seconds, torch.cuda.max_memory_allocated() / 1e9
    return f"| {label} | {rate:,.0f} | {peak:.1f} | {result.perplexity:,.0f} |"


def whole_process(label: str, *arguments: str | Path) -> str:
    with gpu_memory_samples() as samples:
        seconds, host_bytes, _ = run([*QUANTKIT, "perplexity", *arguments])
    return f"{label}: {seconds:.1f} s, GPU {(max(samples) - samples[0]) / 1e9:.2f} GB, host {host_bytes / 1e9:.2f} GB"


def rows(model: Path, scratch: Path, scoring: PerplexityArgs) -> Iterator[str]:
    # First, since a child's peak host memory starts from its parent's.
    folder = scratch / "model"
    run([*QUANTKIT, "convert", model, folder, "--to", FORMATS[0]])
    flags = "--text", scoring.text.name, "--windows", str(scoring.windows), "--max-memory", "4GB"
    yield whole_process(f"{FORMATS[0]} against bf16 under 4GB, whole process", folder, "--baseline", model, *flags)

    yield "| Tool, format | Tokens/s | GPU GB | Perplexity |\n|---|---|---|---|"
    yield row("transformers, `bf16`", partial(with_transformers, model), scoring)
    yield row(f"transformers, `{FORMATS[0]}`", partial(with_transformers, folder), scoring)
    yield row("quantkit, `bf16`", partial(with_quantkit, model), scoring)
    yield row(f"quantkit, `{FORMATS[0]}`", partial(with_quantkit, folder), scoring)
    limited = scoring._replace(max_memory=4 * 10**9)
    yield row(f"quantkit, `{FORMATS[0]}`, `--max-memory 4GB`", partial(with_quantkit, folder), limited)
    for to in FORMATS[1:]:
        quantkit.convert(model, folder, to, calibrate="none", overwrite=True)
        yield row(f"quantkit, `{to}`", partial(with_quantkit, folder), scoring)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("scratch", type=Path, help="a new folder, which is removed afterwards")
    parser.add_argument("--text", required=True)
    parser.add_argument("--batches", type=int, default=8)
    given = parser.parse_args()
    given.scratch.mkdir(parents=True)
    transformers.logging.disable_progress_bar()
    print(f"{torch.cuda.get_device_name()}, {describe_machine()}, transformers {transformers.__version__}")
    scoring = PerplexityArgs(read_text(given.text), "cuda", None, context=CONTEXT, windows=given.batches * BATCH)
    for line in rows(given.model, given.scratch, scoring):
        print(line, flush=True)
    shutil.rmtree(given.scratch)
