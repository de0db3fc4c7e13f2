"""Read AWQ checkpoints in AutoAWQ's GEMM layout."""

from __future__ import annotations

from dataclasses import dataclass

from quantkit.api import Band, Part, Source, read_config, refuse
from quantkit_int4.grouped import Unpacked, unpack_rows
from quantkit_int4.transposed import ModelSettings, Transposed, TransposedFormat

_PACK_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)  # an int32 holds outputs 0, 2, 4, 6, 1, 3, 5, 7, lowest bits first


@dataclass(frozen=True)
class AwqWords(Transposed):
    def parts(self, shape: tuple[int, int]) -> dict[str, Part]:
        (rows, columns), groups = shape, self.groups(shape[1])
        return {
            "qweight": Part("I32", (rows // 8, columns), 8),
            "qzeros": Part("I32", (rows // 8, groups), 8),
            "scales": Part(self.scale_dtype, (rows, groups)),
        }

    def unpack(self, band: Band) -> Unpacked:
        codes, zeros = (unpack_rows(band.parts[key], order=_PACK_ORDER) for key in ("qweight", "qzeros"))
        return Unpacked(codes, self.check_zeros(zeros, 'Set "zero_point" to true.'), band.parts["scales"])


class AwqConfig(ModelSettings):
    zero_point: bool | None = None
    version: str = "gemm"
    format: str = "gemm"  # newer tools' name for `version`
    backend: str = "autoawq"


class Awq(TransposedFormat):
    name = "awq"
    summary = "AWQ in the GEMM layout: 4-bit integers with a scale and a zero point per group."
    sidecar_key = "w_bit"

    def allowed_encodings(self, source: Source) -> list[Transposed]:
        config = read_config(source, AwqConfig)
        layouts = {config.version.lower(), config.format.lower(), *{config.backend.lower()} & {"llm-awq"}} - {"gemm"}
        if config.bits != 4 or layouts:
            problem = f"is AWQ with {config.bits} bits in the layout {min(layouts, default='gemm')}"
            raise refuse("unknown-format", source.path, problem, "Only 4 bits in the layout gemm can be read.")
        config = config if config.zero_point is None else config.model_copy(update={"sym": not config.zero_point})
        return [AwqWords(each.group, "", each.sym) for each in config.variants() if each.bits == 4]

    def weight_shape(self, words: tuple[int, ...], encoding: Transposed) -> tuple[int, int]:
        return 8 * words[1], words[0]
