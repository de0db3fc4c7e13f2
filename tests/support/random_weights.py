"""Seeded matrices with patches of the values that break encoders."""

import torch

_FP8 = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()


def _ties(patch, midpoints, largest):
    """Halfway between codes, under a scale that is a power of two."""
    values = midpoints[torch.arange(patch.numel()) % len(midpoints)].view(patch.shape) * patch.sign()
    values[:, ::16] = largest
    return values / 64


PATCHES = {
    "zeros": lambda patch: patch * 0,
    "near 1e-38": lambda patch: patch * 1e-38,
    "subnormal": lambda patch: patch * 1e-43,
    "subnormal in float16": lambda patch: patch * 1e-6,
    "outliers": lambda patch: torch.where(patch.abs() > 2.5, patch * 30, patch * 0.01),
    "constant": lambda patch: torch.full_like(patch, 0.37) * patch[0, 0].sign(),
    "one sign": lambda patch: (patch.abs() + 3) * patch[0, 0].sign(),
    "int8 ties": lambda patch: _ties(patch, torch.arange(127) + 0.5, 127),
    "fp8 ties": lambda patch: _ties(patch, (_FP8[1:] + _FP8[:-1]) / 2, 448),
}


def _span(rng, length):
    """All of an axis, one index, whole blocks, or anything."""
    step = rng.choice([length, 1, 32, 128, 256])
    start = rng.randrange(0, length, step)
    return slice(start, start + step * rng.choice([1, 1, rng.randint(1, length)]))


def matrix(rng, shape, largest=None):
    """Float32. With `largest`, some matrices have a patch that reaches it."""
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    noise = torch.randn(shape, generator=generator)
    values = noise * 10 ** (torch.rand(shape[0], 1, generator=generator) * 3 - 3)
    patches = [*PATCHES.values(), PATCHES["zeros"]]
    if largest:
        patches.append(lambda patch: patch / patch.abs().max() * largest)
    for patch in rng.choices(patches, k=rng.randint(0, 5)):
        where = _span(rng, shape[0]), _span(rng, shape[1])
        values[where] = patch(noise[where])
    return values
