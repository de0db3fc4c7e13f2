"""GPTQ checkpoints, with zero points in any of their conventions and columns in any order."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import AliasChoices, Field

from quantkit.api import Band, Part, Source, quantization_configs, read_config, refuse
from quantkit_int4.grouped import Unpacked, unpack_across, unpack_down
from quantkit_int4.transposed import ModelSettings, Transposed, TransposedFormat

_BITS = (2, 4, 8)
_LAYOUT_KEYS = ("checkpoint_format", "format")
_MEND_ZEROS = (
    'If they are one too high, set "checkpoint_format" to "gptq_v2"; if one too low, to "gptq"; '
    'otherwise set "sym" to false.'
)


@dataclass(frozen=True)
class GptqWords(Transposed):
    lowered: Literal["fields", "words"] | None = "fields"
    """How the stored zero points were made one lower, as they are except in `gptq_v2`.

    GPTQModel subtracts from whole words, so a zero point of 0 borrows from its neighbour.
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
        return parts | {"g_idx": Part("I32", (columns,), None)} if self.listed or self.shuffled else parts

    def unpack(self, band: Band) -> Unpacked:
        top, words = (1 << self.bits) - 1, band.parts["qzeros"]
        zeros = unpack_down(words + 0xFFFFFFFF // top if self.lowered == "words" else words, self.bits)
        zeros = self.checked((zeros + 1) & top if self.lowered == "fields" else zeros, _MEND_ZEROS)
        codes = unpack_across(band.parts["qweight"], self.bits)
        return Unpacked(codes, zeros, band.parts["scales"], band.parts.get("g_idx"))


class GptqConfig(ModelSettings):
    bits: int
    group_size: int = Field(default=-1, ge=-1)
    static_groups: bool = False
    layout: str = Field(default="gptq", validation_alias=AliasChoices(*_LAYOUT_KEYS))
    is_marlin_format: bool = False
    meta: dict[str, Any] = Field(default={})


class Gptq(TransposedFormat):
    name = "gptq"
    summary = "GPTQ with 2, 4 or 8 bits, in activation order or not."
    sidecar_key = "desc_act"

    def choices(self, source: Source) -> list[Transposed]:
        config = read_config(source, GptqConfig)
        layout = "marlin" if config.is_marlin_format else config.layout.lower()
        if config.bits not in _BITS or layout not in ("gptq", "gptq_v2"):
            fault = f"is GPTQ with {config.bits} bits in the layout {layout}"
            raise refuse("unknown-format", source.path, fault, "Only 2, 4 or 8 bits in gptq or gptq_v2 can be read.")
        for place, other in quantization_configs(source).items():
            said = next((str(other[key]).lower() for key in _LAYOUT_KEYS if other.get(key)), layout)
            if {said, layout} == {"gptq", "gptq_v2"}:
                fault = f"says {said}, but the config that engines follow means {layout}, and their zero points differ"
                raise refuse("configs-disagree", place, fault, 'Give both the same "checkpoint_format".')
        by_words = "gptqmodel" in str(config.meta.get("quantizer")).lower()
        lowered: Literal["fields", "words"] | None = None if layout == "gptq_v2" else "words" if by_words else "fields"
        return [
            GptqWords(
                each.group,
                "",
                each.sym,
                bool(each.group and each.desc_act and not each.static_groups),
                each.bits,
                lowered=lowered,
            )
            for each in config.variants()
            if each.bits in _BITS
        ]

    def shape_of(self, words: tuple[int, ...], encoding: Transposed) -> tuple[int, int]:
        return words[1], words[0] * 32 // encoding.bits
