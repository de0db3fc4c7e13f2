"""Read and write mlx-lm's checkpoints in quantkit: affine groups of 2 to 8 bits, and unquantized weights."""

from collections.abc import Iterable

from quantkit import api
from quantkit_mlx import reading, writing
from quantkit_mlx.encodings import BITS

QUANTKIT_API = 1


class Mlx(api.Format):
    name = "mlx"
    summary = "mlx-lm's layout, for Apple silicon: integers of 2 to 8 bits, with a scale and a bias per group."
    variants = ("q4", *(f"q{bits}" for bits in BITS if bits != 4))
    options = writing.MlxOptions
    engines = ("mlx-lm",)

    def detect(self, source: api.Source) -> bool:
        return api.has_mlx_layout(source)

    def open(self, source: api.Source) -> api.Checkpoint:
        return reading.read(source)

    def mixed_variant(self, given: str) -> str | None:
        return None if given else ""

    def units(self, checkpoint: api.Checkpoint, request: api.Request) -> list[api.Unit]:
        return list(writing.Model(checkpoint, request).units())

    def layout(self, checkpoint: api.Checkpoint, request: api.Request) -> api.Layout:
        return writing.Model(checkpoint, request).layout()


@api.hookimpl
def quantkit_formats() -> Iterable[api.Format]:
    return [Mlx()]
