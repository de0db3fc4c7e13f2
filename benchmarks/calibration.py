"""KL by llama-perplexity of calibrated GGUF files, beside llama-imatrix with llama-quantize on the same tokens.

python benchmarks/calibration.py MODEL SCRATCH --calibrate FILE --texts FILE... [--mixes q4_k_m] [--windows 32]

llama.cpp must be on the path. What SCRATCH already holds is not made again, so a long run can be taken in parts.
The figures go to SCRATCH/results.json too, for benchmarks/plot.py.
"""

import argparse
import json
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path

from gguf_quality import THREADS, kl, llama_perplexity
from measure import QUANTKIT, describe_machine

import quantkit

CONTEXT = 512


def made(file: Path, make: Callable[[], object]) -> Path:
    if not file.exists():
        make()
    return file


def call(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True, capture_output=True)


def first_windows(model: Path, text: Path, windows: int) -> str:
    """llama-imatrix takes the first windows of a text, and quantkit spreads its own. Both get no more than they use."""
    from tokenizers import Tokenizer

    content = text.read_text()
    offsets = Tokenizer.from_file(str(model / "tokenizer.json")).encode(content).offsets
    return content[: offsets[windows * CONTEXT + CONTEXT // 2][0]]


def compare(given: argparse.Namespace) -> None:
    model, scratch, windows = given.model, given.scratch, given.windows
    plain, sample, imatrix = scratch / "bf16.gguf", scratch / "sample.txt", scratch / "imatrix.gguf"
    made(plain, partial(quantkit.convert, model, plain, "gguf:bf16"))
    made(sample, lambda: sample.write_text(first_windows(model, given.calibrate, windows)))
    sizes = "-c", CONTEXT, "-b", CONTEXT, "-t", THREADS, "--chunks", windows, "--no-ppl"
    parameters = quantkit.inspect(plain).parameters

    def ours(mix: str, out: Path) -> None:
        flags = "--calibrate", sample, "--calibration-windows", windows, "--calibration-context", CONTEXT
        call(*QUANTKIT, "convert", model, out, "--to", f"gguf:{mix}", *flags)

    def auto(mix: str, out: Path) -> None:
        call(*QUANTKIT, "convert", model, out, "--to", f"gguf:{mix}", "--calibrate", "auto")

    def theirs(mix: str, out: Path) -> None:
        made(imatrix, partial(call, "llama-imatrix", "-m", plain, "-f", sample, *sizes, "-o", imatrix))
        call("llama-quantize", "--imatrix", imatrix, plain, out, mix, THREADS)

    def score(file: Path, text: Path) -> str:
        base, result = scratch / f"{text.stem}.logits", file.with_suffix(f".{text.stem}.kl")
        made(base, partial(llama_perplexity, plain, base, "-f", text, "--chunks", str(given.chunks)))
        return made(result, lambda: result.write_text(kl(file, base))).read_text()

    print("| Mix | Tool | MB | " + " | ".join(f"KL, {text.stem}" for text in given.texts) + " |")
    results = []
    for mix in given.mixes:
        for tool, make in (("quantkit", ours), ("auto", auto), ("llama.cpp", theirs)):
            if tool in given.tools:
                file = made(out := scratch / f"{tool.replace('.', '-')}-{mix}.gguf", partial(make, mix, out))
                scores = {text.stem: score(file, text) for text in given.texts}
                print(
                    f"| `{mix}` | {tool} | {file.stat().st_size / 1e6:,.1f} | {' | '.join(scores.values())} |",
                    flush=True,
                )
                kls = {name: float(figure.split()[0]) for name, figure in scores.items()}
                results.append(
                    {"mix": mix, "tool": tool, "bits": 8 * quantkit.inspect(file).bytes / parameters, "kl": kls}
                )
    (scratch / "results.json").write_text(json.dumps(results))


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--calibrate", type=Path, required=True)
    parser.add_argument("--texts", type=Path, nargs="*", required=True)
    parser.add_argument("--windows", type=int, default=32, help="of 512 tokens, to calibrate on")
    parser.add_argument("--chunks", type=int, default=8, help="of 512 tokens, to score")
    return parser


if __name__ == "__main__":
    parser = make_parser(__doc__)
    parser.add_argument("--mixes", nargs="+", default=["q4_k_m", "q3_k_m"])
    parser.add_argument("--tools", nargs="+", default=["quantkit", "llama.cpp"], help="auto is quantkit's own sample")
    arguments = parser.parse_args()
    arguments.scratch.mkdir(parents=True, exist_ok=True)
    print(describe_machine())
    compare(arguments)
