"""The error and speed of the block encoders, beside ggml's. Needs llama-quantize on PATH, for its libggml-base.

Error is squared error as a share of ggml's, on the first rows of each matrix of a model and on Gaussian weights.
With importance, which is log-normal here, both encoders are given it and the error is weighted by it.

Speed is that of `transcode` from bf16, error measurement included, on bands of the size that the executor uses.
On a GPU it is wall time with Python's launches, against ggml on every core. On a CPU both sides get one thread and
are timed by CPU time. ggml is given float32 and measures nothing.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle
from pathlib import Path
from statistics import median

import torch
from measure import describe_machine
from safetensors import safe_open

from quantkit.core.encoding import Statistics
from quantkit.encodings.ggml_writable import WRITABLE
from quantkit.executor.devices import open_device

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.ggml_oracle import bands, encode, error, ggml_encode, library, uneven_importance

COLUMNS = 2048
SAMPLE_ROWS = 512
NEED_IMPORTANCE = "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS"
"""ggml gets equal importances for these in place of none."""


def sample(folder: Path) -> torch.Tensor:
    """An equal share of each layer's matrices, recut into rows of 2048."""
    with safe_open(min(folder.glob("*.safetensors")), "pt") as file:
        names = [name for name in file.keys() if name.endswith("proj.weight")]  # noqa: SIM118
        share = -(-SAMPLE_ROWS // len(names)) * COLUMNS
        slices = map(file.get_slice, names)
        parts = [each[: -(-share // each.get_shape()[1])].flatten()[:share] for each in slices]
    return torch.cat(parts).view(-1, COLUMNS).bfloat16()


def peer_encode(name: str, values: torch.Tensor, importance: torch.Tensor | None) -> torch.Tensor:
    return ggml_encode(
        name, values, torch.ones(COLUMNS) if importance is None and name in NEED_IMPORTANCE else importance
    )


def error_share(name: str, values: torch.Tensor, importance: torch.Tensor | None, device: str) -> str:
    ours, theirs = encode(name, values, importance, device)[0], peer_encode(name, values, importance)
    if torch.equal(ours, theirs):
        return "same bytes"
    return f"{error(name, ours, values, importance) / error(name, theirs, values, importance):.3f}"


def seconds(work: Callable[[], object], on_gpu: bool, calls: int = 1) -> float:
    """The median of five, after one to warm up."""
    clock, times = time.perf_counter if on_gpu else time.process_time, []
    for _ in range(6):
        started = clock()
        for _ in range(calls):
            work()
        if on_gpu:
            torch.cuda.synchronize()
        times.append((clock() - started) / calls)
    return median(times[1:])


def our_rates(name: str, values: torch.Tensor) -> list[float]:
    """Weights a second: encoding without and with importance, and decoding. A GPU gets more than its cache holds."""
    pairs = cycle([bands(name, values.roll(i, 0)) for i in range(8 if values.is_cuda else 1)])

    def transcode(statistics: Statistics) -> None:
        source, out = next(pairs)
        out.encoding.transcode(source, out, statistics)

    weighted = Statistics(importance=uneven_importance(COLUMNS).to(values.device))
    works = partial(transcode, Statistics()), partial(transcode, weighted), lambda: next(pairs)[1].decode()
    return [values.numel() / seconds(work, values.is_cuda, 32 if values.is_cuda else 1) for work in works]


def ggml_rates(name: str, values: torch.Tensor, on_gpu: bool) -> list[float]:
    threads = len(os.sched_getaffinity(0)) if on_gpu else 1
    shares = [values[:128].float() for _ in range(threads)]
    with ThreadPoolExecutor(threads) as pool:

        def encode_shares(importance: torch.Tensor | None) -> None:
            list(pool.map(partial(peer_encode, name, importance=importance), shares))

        works = partial(encode_shares, None), partial(encode_shares, uneven_importance(COLUMNS))
        return [threads * shares[0].numel() / seconds(work, on_gpu) for work in works]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder of safetensors")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--types", nargs="+", default=list(WRITABLE), choices=WRITABLE)
    arguments = parser.parse_args()
    if library() is None:
        sys.exit("llama-quantize is not on PATH, or has no libggml-base in ../lib.")
    torch.set_num_threads(1)
    device, real = open_device(arguments.device), sample(arguments.model)
    gaussian = (0.02 * torch.randn(128, COLUMNS, generator=torch.Generator().manual_seed(0))).bfloat16()
    band = real[torch.arange(device.band_elements // COLUMNS) % len(real)].to(device.name)

    print(f"{device.description}, {describe_machine()}; speeds in million weights a second")
    errors = "Error: model | with importance | Gaussian | with importance"
    print(f"| Type | {errors} | Encode | with importance | Decode | ggml | with importance |\n" + "|---" * 10 + "|")
    for name in arguments.types:
        shares = [
            error_share(name, values, importance, device.name)
            for values in (real, gaussian)
            for importance in (None, uneven_importance(COLUMNS))
        ]
        rates = our_rates(name, band) + ggml_rates(name, real, band.is_cuda)
        print(f"| {name} | {' | '.join(shares)} | {' | '.join(f'{rate / 1e6:,.0f}' for rate in rates)} |", flush=True)


if __name__ == "__main__":
    main()
