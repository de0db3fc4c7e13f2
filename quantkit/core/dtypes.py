"""Tensor dtypes, under the names that safetensors headers use."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, cast

if TYPE_CHECKING:
    import torch


class DType(NamedTuple):
    itemsize: int
    torch_name: str
    numpy_name: str
    """For a type that numpy lacks, the unsigned integer that holds its bits."""


DTYPES = {
    "BOOL": DType(1, "bool", "bool"),
    "U8": DType(1, "uint8", "uint8"),
    "I8": DType(1, "int8", "int8"),
    "U16": DType(2, "uint16", "uint16"),
    "I16": DType(2, "int16", "int16"),
    "U32": DType(4, "uint32", "uint32"),
    "I32": DType(4, "int32", "int32"),
    "U64": DType(8, "uint64", "uint64"),
    "I64": DType(8, "int64", "int64"),
    "F16": DType(2, "float16", "float16"),
    "BF16": DType(2, "bfloat16", "uint16"),
    "F32": DType(4, "float32", "float32"),
    "F64": DType(8, "float64", "float64"),
    "C64": DType(8, "complex64", "complex64"),
    "F8_E4M3": DType(1, "float8_e4m3fn", "uint8"),
    "F8_E5M2": DType(1, "float8_e5m2", "uint8"),
    "F8_E8M0": DType(1, "float8_e8m0fnu", "uint8"),
    "F8_E4M3FNUZ": DType(1, "float8_e4m3fnuz", "uint8"),
    "F8_E5M2FNUZ": DType(1, "float8_e5m2fnuz", "uint8"),
}

FLOATS = ("BF16", "F16", "F32")
"""The dtypes that models compute in. Each converts to float32 without loss."""


def torch_dtype(dtype: str) -> torch.dtype:
    import torch

    return cast(torch.dtype, getattr(torch, DTYPES[dtype].torch_name))
