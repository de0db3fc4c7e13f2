"""Perplexity, KL and size of a model in every format.

python benchmarks/quality.py MODEL SCRATCH --text FILE [--windows N]
"""

import argparse
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from measure import describe_machine
from torch import Tensor

import quantkit
from quantkit.commands.perplexity.args import PerplexityArgs
from quantkit.commands.perplexity.evaluate import evaluate_runners
from quantkit.formats.registry import open_checkpoint
from quantkit.io.source import resolve
from quantkit.runner.model import Runner
from quantkit.runner.store import opened_store
from quantkit.runner.text import read_text

ROWS = (
    # The formats that the source goes through, and whether the weights alone are scored, rounded plainly.
    (["fp8-block"], False),
    (["fp8-block:ue8m0"], False),
    (["fp8-block", "fp8-block:ue8m0"], False),
    (["ct-fp8:block"], False),
    (["ct-fp8:channel"], False),
    (["ct-fp8:tensor"], False),
    (["int8"], True),
    (["fp16"], False),
    (["fp32"], False),
)


class Baseline(Runner):
    """Passes each batch through its layers once for the whole table, which halves the time on a CPU."""

    def __init__(self, *arguments) -> None:
        super().__init__(*arguments)
        self._known: dict[bytes, Tensor] = {}

    def hidden_states(self, batches: Sequence[Tensor], streamed: bool) -> list[Tensor]:
        windows = {window.numpy().tobytes(): window for batch in batches for window in batch}
        for key in windows.keys() - self._known.keys():
            [self._known[key]] = super().hidden_states([windows[key][None]], streamed)
        return [torch.cat([self._known[window.numpy().tobytes()] for window in batch]) for batch in batches]


def rows(model: str, scratch: Path, scoring: PerplexityArgs) -> Iterator[str]:
    with opened_store(scoring.device) as (device, store):
        baseline = Baseline(model, open_checkpoint(resolve(model)), store)
        for index, (steps, weights_only) in enumerate(ROWS):
            folder = model
            for to in steps:
                source, folder = folder, scratch / f"{index}-{to}"
                quantkit.convert(source, folder, to, calibrate="none", device=scoring.device)
            runner = Runner(str(folder), open_checkpoint(resolve(folder)), store, weights_only)
            [report] = evaluate_runners([runner], baseline, device, scoring)
            if not index:
                yield f"{device.description}, {report.dtype}, {report.tokens:,} tokens"
                yield "| Format | MB | Perplexity | Increase, % | KL | Same top token, % |\n" + "|---" * 6 + "|"
                size = quantkit.inspect(model).bytes / 1e6
                yield f"| `{report.baseline_format}` | {size:,.0f} | {report.baseline_perplexity:.3f} | | | |"
            label = " → ".join(f"`{to}`" for to in steps) + ", weights only" * weights_only
            yield (
                f"| {label} | {quantkit.inspect(folder).bytes / 1e6:,.0f} | {report.perplexity:.3f} "
                f"| {report.increase_percent:+.2f} ± {report.increase_stderr_percent:.2f} "
                f"| {report.kl:.4f} | {100 * report.top1_agreement:.1f} |"
            )
            store.clear()
            shutil.rmtree(scratch)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("scratch", type=Path, help="a new folder, which is removed afterwards")
    parser.add_argument("--text", required=True)
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--windows", type=int)
    parser.add_argument("--device", default="auto")
    given = parser.parse_args()
    given.scratch.mkdir(parents=True)
    print(describe_machine())
    scoring = PerplexityArgs(read_text(given.text), given.device, None, context=given.context, windows=given.windows)
    for row in rows(given.model, given.scratch, scoring):
        print(row, flush=True)
