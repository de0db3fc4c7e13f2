"""The compiled CPU kernels give the bytes of the reference, in every pair of encodings that they take."""

import numpy as np
import pytest
import torch

from quantkit.core.dtypes import DTYPES
from quantkit.core.encoding import ArrayBand, Statistics
from quantkit.encodings.dense import Dense
from quantkit.encodings.scaled import Scaled
from quantkit.kernels.arrays import absmax, as_float32
from quantkit.kernels.operand import Operand
from quantkit.kernels.scaled import reference
from tests.support.kernel_cases import BF16, F16, F32, KINDS, PAIRS, awkward

NAMES = {getattr(torch, each.torch_name): name for name, each in DTYPES.items()}


def as_arrays(operand):
    """Return a band that shares the operand's memory."""
    tensors = [each for each in (operand.values, operand.scales) if each is not None]
    codes, *scales = (NAMES[each.dtype] for each in tensors)
    encoding = Scaled(codes, operand.block, *scales, operand.power_of_two) if scales else Dense(codes)
    arrays = [each.view(torch.uint8).numpy().view(DTYPES[NAMES[each.dtype]].numpy_name) for each in tensors]
    return ArrayBand(encoding, operand.shape, dict(zip(encoding.parts(operand.shape), arrays, strict=True)))


def encode(source, out, amax=None):
    band = as_arrays(out)
    return band.encoding.encode_arrays(as_arrays(source), band, Statistics(amax, None, band.shape), None)


def stored(operand):
    return [each.tobytes() for each in as_arrays(operand).parts.values()]


@pytest.mark.parametrize(("source", "target"), [*(each for each in PAIRS if not {"e8m0", "column"} & {*each})])
def test_the_bytes_and_the_sums_are_those_of_the_reference(source, target):
    given = KINDS[source].holding(awkward())
    amax = reference.amax(given).max().item()
    ours, theirs = (KINDS[target].empty(given.shape) for _ in range(2))
    sums = reference.transcode(given, theirs, amax).sum(0).tolist()
    assert encode(given, ours, amax) == pytest.approx(sums, rel=1e-3, abs=1e-30)
    assert stored(ours) == stored(theirs)
    assert absmax(as_arrays(given).decode()) == amax


@pytest.mark.parametrize("name", ["e8m0", "column"])
def test_what_the_kernels_cannot_do_is_left_to_torch(name):
    assert not as_arrays(KINDS[name].empty((128, 128))).encoding.decodes_arrays((128, 128))
    assert not as_arrays(KINDS["channel"].empty((4, 100))).encoding.encoding_speed((4, 100), False)


@pytest.mark.parametrize("source", [BF16, F16])
@pytest.mark.parametrize("target", [BF16, F16, F32])
def test_every_16_bit_value_is_cast_as_torch_casts_it(source, target):
    values = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(source)
    values = values[values.to(target).isfinite()][None, 1:]  # a length that 16 does not divide
    encode(Operand(values), out := Operand(torch.empty_like(values, dtype=target)))
    assert stored(out) == stored(Operand(values.to(target)))


def test_every_fp8_code_is_decoded_as_torch_decodes_it():
    codes = torch.arange(256, dtype=torch.uint8).view(1, -1).view(torch.float8_e4m3fn)
    decoded = as_arrays(Operand(codes, torch.ones(1, 1))).decode()
    assert np.array_equal(as_float32(decoded), codes.float().numpy(), equal_nan=True)


@pytest.mark.parametrize("target", ["bf16", "fp16", "block128", "ue8m0", "int8", "tensor"])
@pytest.mark.parametrize("source", [BF16, F16, F32])
@pytest.mark.parametrize("value", [torch.nan, -torch.nan, torch.inf, -torch.inf])
def test_a_value_that_is_not_finite_shows_in_the_sums(source, target, value):
    values = torch.ones(2, 32, dtype=source)
    values[1, 19] = value
    assert not np.isfinite(sum(encode(Operand(values), KINDS[target].empty((2, 32)), 1.0)))
    assert not np.isfinite(absmax(as_arrays(Operand(values)).decode()))


def test_an_overflow_of_float16_shows_in_the_sums():
    assert not np.isfinite(sum(encode(Operand(torch.full((1, 16), 65520.0)), KINDS["fp16"].empty((1, 16)))))
