"""Read GPTQ checkpoints, with any zero point convention, and with or without activation order."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import AliasChoices, Field

from quantkit.api import Band, Part, Source, quantization_configs, read_config, refuse
from quantkit_int4.grouped import Unpacked, unpack_columns, unpack_rows
from quantkit_int4.transposed import ModelSettings, Transposed, TransposedFormat

_Decrement = Literal["fields", "words"] | None
_BITS = (2, 4, 8)
_LAYOUT_KEYS = ("checkpoint_format", "format")
_ZERO_POINT_FIX = (
    'If they are one too high, set "checkpoint_format" to "gptq_v2"; if one too low, to "gptq"; '
    'otherwise set "sym" to false.'
)


@dataclass(frozen=True)
class GptqWords(Transposed):
    decrement: _Decrement = "fields"
    """How 1 was subtracted from the stored zero points. None is for `gptq_v2`, which stores them unchanged.

    GPTQModel subtracts from whole int32 words, so a zero point of 0 borrows from the neighbouring field.
    """

    @property
    def multiples(self) -> tuple[int, int]:
        return 32 // self.bits, 32 // self.bits

    def parts(self, shape: tuple[int, int]) -> dict[str, Part]:
        (rows, columns), groups, per_word = shape, self.groups(shape[1]), 32 // self.bits
        parts = {
            "qweight": Part("I32", (rows, columns // per_word)),
            "qzeros": Part("I32", (rows // per_word, groups), per_word),
            "scales": Part(self.scale_dtype, (rows, groups)),
        }
        return parts | {"g_idx": Part("I32", (columns,), None)} if self.has_g_idx or self.act_order else parts

    def unpack(self, band: Band) -> Unpacked:
        top, words = (1 << self.bits) - 1, band.parts["qzeros"]
        zeros = unpack_rows(words + 0xFFFFFFFF // top if self.decrement == "words" else words, self.bits)
        zeros = self.check_zeros((zeros + 1) & top if self.decrement == "fields" else zeros, _ZERO_POINT_FIX)
        codes = unpack_columns(band.parts["qweight"], self.bits)
        return Unpacked(codes, zeros, band.parts["scales"], band.parts.get("g_idx"))


class GptqConfig(ModelSettings):
    bits: int
    group_size: int = Field(default=-1, ge=-1)
    static_groups: bool = False
    layout: str = Field(default="gptq", validation_alias=AliasChoices(*_LAYOUT_KEYS))
    is_marlin_format: bool = False
    meta: dict[str, Any] = Field(default={})

    @property
    def act_order(self) -> bool:
        return bool(self.group and self.desc_act and not self.static_groups)


class Gptq(TransposedFormat):
    name = "gptq"
    summary = "GPTQ with 2, 4 or 8 bits, in activation order or not."
    sidecar_key = "desc_act"

    def allowed_encodings(self, source: Source) -> list[Transposed]:
        config = read_config(source, GptqConfig)
        layout = "marlin" if config.is_marlin_format else config.layout.lower()
        if config.bits not in _BITS or layout not in ("gptq", "gptq_v2"):
            problem = f"is GPTQ with {config.bits} bits in the layout {layout}"
            raise refuse("unknown-format", source.path, problem, "Only 2, 4 or 8 bits in gptq or gptq_v2 can be read.")
        for file, other in quantization_configs(source).items():
            declared = next((str(other[key]).lower() for key in _LAYOUT_KEYS if other.get(key)), layout)
            if {declared, layout} == {"gptq", "gptq_v2"}:
                problem = (
                    f"says {declared}, but the config that engines follow means {layout}, and their zero points differ"
                )
                raise refuse("configs-disagree", file, problem, 'Give both the same "checkpoint_format".')
        by_words = "gptqmodel" in str(config.meta.get("quantizer")).lower()
        decrement: _Decrement = None if layout == "gptq_v2" else "words" if by_words else "fields"
        variants = [each for each in config.variants() if each.bits in _BITS]
        return [GptqWords(v.group, "", v.sym, v.act_order, v.bits, decrement=decrement) for v in variants]

    def weight_shape(self, words: tuple[int, ...], encoding: Transposed) -> tuple[int, int]:
        return words[1], words[0] * 32 // encoding.bits
