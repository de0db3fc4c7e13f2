"""The Triton kernels on one large matrix, beside a device copy and their torch references.

Bandwidth counts each byte of the source and of the result once. The times include measuring the error.
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch
import triton.testing
from measure import describe_machine

from quantkit.core.dtypes import torch_dtype
from quantkit.core.encoding import Band
from quantkit.encodings.dense import Dense, FusedEncoding
from quantkit.encodings.scaled import FP8, INT8, Scaled
from quantkit.kernels.operand import CHANNEL, TENSOR, Block, Operand
from quantkit.kernels.scaled import reference, triton_launch

BF16 = Dense("BF16")
BLOCK = Scaled(FP8, Block(128, 128))
UE8M0 = Scaled(FP8, Block(128, 128), power_of_two=True)
FP8_CHANNEL, INT8_CHANNEL = Scaled(FP8, CHANNEL, "BF16"), Scaled(INT8, CHANNEL, "BF16")
FP8_TENSOR = Scaled(FP8, TENSOR, "BF16")
SMALL_BLOCKS = Scaled(FP8, Block(64, 64)), Scaled(FP8, Block(32, 32))
CASES = [
    *((BF16, target) for target in (BLOCK, UE8M0, *SMALL_BLOCKS, FP8_CHANNEL, FP8_TENSOR, INT8_CHANNEL)),
    *((BLOCK, target) for target in (UE8M0, FP8_CHANNEL, FP8_TENSOR, INT8_CHANNEL)),
    (FP8_CHANNEL, BLOCK),
    (INT8_CHANNEL, FP8_CHANNEL),
    (SMALL_BLOCKS[0], BLOCK),
    (BLOCK, BF16),
    (INT8_CHANNEL, BF16),
]


def empty(encoding: FusedEncoding, shape: tuple[int, int]) -> Operand:
    parts = encoding.parts(shape).items()
    tensors = {key: torch.empty(part.shape, dtype=torch_dtype(part.dtype), device="cuda") for key, part in parts}
    return encoding.operand(Band(encoding, shape, tensors))


def nbytes(*operands: Operand) -> int:
    return sum(each.values.nbytes + (0 if each.scales is None else each.scales.nbytes) for each in operands)


def milliseconds(work: Callable[[], object]) -> float:
    """Replayed from a CUDA graph, so that Python's launch time stays out. The data is far larger than L2."""
    return float(triton.testing.do_bench_cudagraph(work, rep=30, return_mode="median"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=2, default=(18432, 7168))
    shape = tuple(parser.parse_args().shape)
    weight = Operand(torch.randn(shape, dtype=torch.bfloat16, device="cuda") * 0.02)
    amax = weight.values.abs().max().item()
    copy_rate = 2 * nbytes(weight) / milliseconds(partial(torch.empty_like(weight.values).copy_, weight.values))
    print(f"{torch.cuda.get_device_name()}, {describe_machine()}; {shape}; device copy {copy_rate / 1e6:,.0f} GB/s")

    print("| From | To | ms | GB/s | Share of copy | Torch reference, ms |\n" + "|---" * 6 + "|")
    for source_encoding, target_encoding in CASES:
        source, out = empty(source_encoding, shape), empty(target_encoding, shape)
        triton_launch.transcode(weight, source, amax)
        ours = milliseconds(partial(triton_launch.transcode, source, out, amax))
        reference_ms = triton.testing.do_bench(partial(reference.transcode, source, out, amax), return_mode="median")
        rate = nbytes(source, out) / ours
        print(
            f"| {source_encoding.label} | {target_encoding.label} | {ours:.3f} | {rate / 1e6:,.0f} "
            f"| {rate / copy_rate:.0%} | {reference_ms:.2f} |"
        )
    absmax = milliseconds(partial(triton_launch.amax, weight))
    rate = nbytes(weight) / absmax
    print(f"| bf16 | largest magnitude | {absmax:.3f} | {rate / 1e6:,.0f} | {rate / copy_rate:.0%} | |")


if __name__ == "__main__":
    main()
