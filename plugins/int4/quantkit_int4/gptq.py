"""GPTQ checkpoints, with zero points in either convention and columns in any order."""

from __future__ import annotations

from dataclasses import dataclass

from pydantic import AliasChoices, Field

from quantkit.api import (
    FLOATS,
    Band,
    Checkpoint,
    CheckpointError,
    Config,
    Folder,
    FolderFormat,
    Part,
    Source,
    parse_config,
    quantization_config,
    refuse,
)
from quantkit_int4.grouped import Grouped, Unpacked, unpack_across, unpack_down


@dataclass(frozen=True)
class GptqWords(Grouped):
    """Every matrix among the parts is stored transposed."""

    zero_offset: int = 1
    """What a stored zero point lacks: 1, or 0 under `gptq_v2`."""
    listed: bool = True
    """Whether there is a g_idx. The earliest checkpoints have none."""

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
        return parts | {"g_idx": Part("I32", (columns,), None)} if self.listed else parts

    def unpack(self, band: Band) -> Unpacked:
        zeros = (unpack_down(band.parts["qzeros"], self.bits) + self.zero_offset) & (1 << self.bits) - 1
        if self.symmetric and (zeros != 1 << (self.bits - 1)).any():
            # Some kernels would follow `sym` and others the tensor, so there is no one right reading.
            raise CheckpointError(
                "The GPTQ config says sym, but the zero points are not the middle code. If they are one too high, "
                'set "checkpoint_format" to "gptq_v2"; if one too low, to "gptq"; otherwise set "sym" to false.'
            )
        return Unpacked(
            unpack_across(band.parts["qweight"], self.bits), zeros, band.parts["scales"], band.parts.get("g_idx")
        )


class GptqConfig(Config):
    bits: int
    group_size: int = Field(default=-1, ge=-1)
    sym: bool = False
    desc_act: bool = False
    static_groups: bool = False
    layout: str = Field(default="gptq", validation_alias=AliasChoices("checkpoint_format", "format"))
    is_marlin_format: bool = False


class Gptq(FolderFormat):
    name = "gptq"
    summary = "GPTQ with 2, 4 or 8 bits, in activation order or not."
    writable = False

    def detect(self, source: Source) -> bool:
        config = quantization_config(source)
        return super().detect(source) or (not config.get("quant_method") and "desc_act" in config)

    def open(self, source: Source) -> Checkpoint:
        config = parse_config(GptqConfig, quantization_config(source), f"The quantization config of {source.path}")
        layout = "marlin" if config.is_marlin_format else config.layout.lower()
        if config.bits not in (2, 4, 8) or layout not in ("gptq", "gptq_v2"):
            fault = f"is GPTQ with {config.bits} bits in the layout {layout}"
            raise refuse("unknown-format", source.path, fault, "Only 2, 4 or 8 bits in gptq or gptq_v2 can be read.")
        folder, group = Folder(source), config.group_size if config.group_size > 0 else None
        shuffled = bool(group and config.desc_act and not config.static_groups)
        for module in folder.modules(".qweight", ".qzeros", ".g_idx"):
            words, rows = folder.peek(f"{module}.qweight", rank=2).shape
            dtype, listed = folder.peek(f"{module}.scales", FLOATS).dtype, shuffled or f"{module}.g_idx" in folder
            encoding = GptqWords(group, dtype, config.sym, shuffled, config.bits, int(layout == "gptq"), listed)
            shape = rows, words * 32 // config.bits
            folder.take_weight(module, shape, encoding, transposed=("qweight", "qzeros", "scales"))
        return folder.checkpoint(self.name)
