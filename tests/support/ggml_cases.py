"""Inputs for the tests of ggml's block types."""

import torch

from quantkit.encodings.ggml import ENCODABLE
from quantkit.io.containers.ggml_types import GGML_TYPES
from quantkit.kernels.fp4 import FP4_TYPES
from quantkit.kernels.iq import IQ_TYPES

LEGACY = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1")
SEARCHED = [(name, False) for name in ENCODABLE if name not in LEGACY]
SEARCHED += [(name, True) for name in ENCODABLE if name != "Q8_0"]
SEARCHED += [(name, True) for name in (*IQ_TYPES, *FP4_TYPES)]
SEARCHED += [(name, False) for name in ("IQ2_S", "IQ3_XXS", "IQ3_S", *FP4_TYPES)]  # ggml needs importance for the rest


def gaussian(rows, columns, dtype=torch.bfloat16):
    return (0.02 * torch.randn(rows, columns, generator=torch.Generator().manual_seed(rows))).to(dtype)


def random_blocks(name, rows, columns):
    shape = rows, GGML_TYPES[name].nbytes(columns)
    return torch.randint(256, shape, generator=torch.Generator().manual_seed(0), dtype=torch.uint8)


def ties():
    """Return blocks of 32 with a step of 1: values halfway between codes, extremes of both signs, and zeros."""
    halves = (torch.arange(30) - 15) / 2
    ends = [(127, -127), (-8, 8), (8, -8), (16, -16), (-7.5, 7.5), (15.5, -15.5), (-16, 0)]
    blocks = [torch.cat([torch.tensor(pair), halves]) for pair in ends]
    return torch.cat([*blocks, torch.zeros(32)])[None].bfloat16()


def awkward():
    """Return one block of 256 weights for each edge case."""
    weights, column = gaussian(1, 256), torch.arange(256)
    return {
        "zeros": torch.zeros_like(weights),
        "zeros beside weights": weights * (column >= 64),
        "constant": torch.full_like(weights, 0.37),
        "negative constant": torch.full_like(weights, -3.0),
        "outlier": torch.where(column == 100, 500.0, weights),
        "lone value": torch.where(column == 3, -2.0, weights * 0),
        "positive": weights.abs() + 0.5,
        "negative": -weights.abs() - 0.5,
        "subnormal d": weights * 1e-3,
        "near the smallest float": weights * 1e-36,
        "large": weights * 1e5,
    }


def same_values(found, expected):
    """Whether the values are equal bit for bit, counting all NaNs as equal."""
    return bool(((found.view(torch.int32) == expected.view(torch.int32)) | (found.isnan() & expected.isnan())).all())
