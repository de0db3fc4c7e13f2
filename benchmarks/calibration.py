"""KL by llama-perplexity of calibrated GGUF files, beside llama-imatrix with llama-quantize on the same tokens.

python benchmarks/calibration.py MODEL SCRATCH --calibrate FILE --texts FILE... [--mixes q4_k_m] [--windows 32]

llama.cpp must be on the path. What SCRATCH already holds is not made again, so a long run can be taken in parts.
The figures go to JSON files in SCRATCH too, for benchmarks/plot.py.
"""

import argparse
import json
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path

from gguf_quality import THREADS, kl, llama_perplexity
from measure import QUANTKIT, describe_machine, run

import quantkit

CONTEXT = 512
TOOLS = "llama-imatrix", "same-text", "same-text-qep", "auto", "auto-qep", "size", "llama-quantize", "uncalibrated"


def made(file: Path, make: Callable[[], object]) -> Path:
    if not file.exists():
        make()
    return file


def call(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True, capture_output=True)


def timed(file: Path, *command: object) -> float:
    """Run the command that makes `file`, unless that was done before, and return the seconds that it took."""
    record = file.with_suffix(".seconds")
    return float(made(record, lambda: record.write_text(str(run(list(map(str, command))).seconds))).read_text())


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
    same_text = "--calibrate", sample, "--calibration-windows", windows, "--calibration-context", CONTEXT
    flags = {
        "same-text": same_text,
        "same-text-qep": (*same_text, "--calibration-method", "qep"),
        "auto": ("--calibrate", "auto"),
        "auto-qep": ("--calibrate", "auto", "--calibration-method", "qep"),
        "uncalibrated": (),
    }

    def make(tool: str, mix: str, out: Path) -> float:
        """Return the seconds that it took to make the file, with those of the importance matrix."""
        if tool in flags:
            return timed(out, *QUANTKIT, "convert", model, out, "--to", f"gguf:{mix}", *flags[tool])
        if tool == "size":  # the best mix in the bytes of llama.cpp's file
            make("llama-imatrix", mix, peer := scratch / f"llama-imatrix-{mix}.gguf")
            sized = "--to", "gguf", "--size", peer.stat().st_size
            return timed(out, *QUANTKIT, "convert", model, out, *sized, *same_text)
        if tool == "llama-quantize":
            return timed(out, "llama-quantize", plain, out, mix, THREADS)
        sizes = "-c", CONTEXT, "-b", CONTEXT, "-t", THREADS, "--chunks", windows, "--no-ppl"
        seconds = timed(imatrix, "llama-imatrix", "-m", plain, "-f", sample, *sizes, "-o", imatrix)
        return seconds + timed(out, "llama-quantize", "--imatrix", imatrix, plain, out, mix, THREADS)

    def score(file: Path, text: Path) -> str:
        base, result = scratch / f"{text.stem}.logits", file.with_suffix(f".{text.stem}.kl")
        made(base, partial(llama_perplexity, plain, base, "-f", text, "--chunks", str(given.chunks)))
        return made(result, lambda: result.write_text(kl(file, base))).read_text()

    print("| Mix | Tool | MB | Seconds | " + " | ".join(f"KL, {text.stem}" for text in given.texts) + " |")
    for mix in given.mixes:
        for tool in given.tools:
            seconds = make(tool, mix, file := scratch / f"{tool}-{mix}.gguf")
            scores = {text.stem: score(file, text) for text in given.texts}
            cells = f"`{mix}`", tool, f"{file.stat().st_size / 1e6:,.1f}", f"{seconds:.0f}", *scores.values()
            print(f"| {' | '.join(cells)} |", flush=True)
            kls = {name: float(figure.split()[0]) for name, figure in scores.items()}
            file.with_suffix(".json").write_text(json.dumps({"mix": mix, "tool": tool, "kl": kls}))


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
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=["llama-imatrix", "same-text", "auto"])
    arguments = parser.parse_args()
    arguments.scratch.mkdir(parents=True, exist_ok=True)
    print(describe_machine())
    compare(arguments)
