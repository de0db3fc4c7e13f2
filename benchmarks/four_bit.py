"""The plugins' formats beside llm-compressor's: weight error, perplexity and KL.

python benchmarks/four_bit.py MODEL SCRATCH --text FILE [--windows N] [--peer-python PYTHON] [--calibrate FILE]
"""

import argparse
import shutil
from collections.abc import Iterator
from pathlib import Path

from conversion import peer_command
from measure import describe_machine, run
from quality import Baseline

import quantkit
from quantkit.commands.perplexity.args import PerplexityArgs
from quantkit.commands.perplexity.evaluate import evaluate_runners
from quantkit.formats.registry import open_checkpoint
from quantkit.io.source import resolve
from quantkit.runner.model import Runner
from quantkit.runner.store import opened_store
from quantkit.runner.text import read_text

SAME_AS_THE_PEER = ("mxfp8", "mxfp4")  # but for ties, so only their weight error is compared


def outputs(given: argparse.Namespace) -> Iterator[tuple[str, bool | None]]:
    """Leaves one checkpoint after another in `scratch`. Yields its label, and `weights_only` if it is to be scored."""
    model, folder = given.model, given.scratch
    for to in ("mxfp8", "mxfp4", "nvfp4", "w4a16"):
        group = quantkit.convert(model, folder, to, device=given.device).options.get("group")
        yield f"`{to}`", False
        if given.peer_python:
            shutil.rmtree(folder)
            run(peer_command(given.peer_python, resolve(model).path, folder, to, "cpu", group))
            yield f"`{to}` by llm-compressor", None if to in SAME_AS_THE_PEER else False
        shutil.rmtree(folder)
    quantkit.convert(model, folder, "w4a16", options={"zero_points": True}, device=given.device)
    yield "`w4a16`, zero points", False
    sample = {"calibration_windows": 32, "calibration_context": 512, "device": given.device, "overwrite": True}
    for to in ("mxfp4", "nvfp4", "nvfp4:w4a4", "w4a16") if given.calibrate else ():
        quantkit.convert(model, folder, to, calibrate=given.calibrate, **sample)
        yield f"`{to}`, calibrated", False
    shutil.rmtree(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("scratch", type=Path, help="a new folder, which is removed afterwards")
    parser.add_argument("--text", required=True)
    parser.add_argument("--windows", type=int)
    parser.add_argument("--peer-python", help="a Python with llmcompressor installed")
    parser.add_argument("--calibrate", help="a text, of which 32 windows of 512 tokens are taken")
    parser.add_argument("--device", default="auto")
    given = parser.parse_args()
    scoring = PerplexityArgs(read_text(given.text), given.device, None, context=512, windows=given.windows)
    print(describe_machine())
    print("| Format | MB | Weight error, % | Perplexity | Increase, % | KL | Same top token, % |\n" + "|---" * 7 + "|")
    with opened_store(given.device) as (device, store):
        baseline = Baseline(given.model, open_checkpoint(resolve(given.model)), store)
        for label, weights_only in outputs(given):
            error = quantkit.diff(given.model, given.scratch, device=given.device).changed_relative_error
            cells = [label, f"{quantkit.inspect(given.scratch).bytes / 1e6:,.0f}", f"{100 * error:.4f}", "", "", "", ""]
            if weights_only is not None:
                runner = Runner(label, open_checkpoint(resolve(given.scratch)), store, weights_only)
                [report] = evaluate_runners([runner], baseline, device, scoring)
                cells[3:] = (
                    f"{report.perplexity:.3f}",
                    f"{report.increase_percent:+.2f} ± {report.increase_stderr_percent:.2f}",
                    f"{report.kl:.4f}",
                    f"{100 * report.top1_agreement:.1f}",
                )
                store.clear()
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
