"""AWQ checkpoints in the GEMM layout."""

from __future__ import annotations

from dataclasses import dataclass

from pydantic import AliasChoices, Field

from quantkit.api import (
    FLOATS,
    Band,
    Checkpoint,
    Config,
    Folder,
    FolderFormat,
    Part,
    Source,
    parse_config,
    quantization_config,
    refuse,
)
from quantkit_int4.grouped import Grouped, Unpacked, unpack_down

_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # a word holds the outputs 0, 2, 4, 6, 1, 3, 5, 7, from its lowest bits up


@dataclass(frozen=True)
class AwqWords(Grouped):
    """Every part is stored transposed."""

    def parts(self, shape: tuple[int, int]) -> dict[str, Part]:
        (rows, columns), groups = shape, self.groups(shape[1])
        return {
            "qweight": Part("I32", (rows // 8, columns), 8),
            "qzeros": Part("I32", (rows // 8, groups), 8),
            "scales": Part(self.scale_dtype, (rows, groups)),
        }

    def unpack(self, band: Band) -> Unpacked:
        codes, zeros = (unpack_down(band.parts[key], order=_PLACES) for key in ("qweight", "qzeros"))
        return Unpacked(codes, zeros, band.parts["scales"])


class AwqConfig(Config):
    bits: int = Field(default=4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: int = Field(default=128, ge=-1, validation_alias=AliasChoices("group_size", "q_group_size"))
    version: str = "gemm"
    format: str = "gemm"
    """What later tools call `version`."""
    backend: str = "autoawq"


class Awq(FolderFormat):
    name = "awq"
    summary = "AWQ in the GEMM layout: 4-bit integers with a scale and a zero point per group."
    writable = False

    def detect(self, source: Source) -> bool:
        config = quantization_config(source)
        return super().detect(source) or (not config.get("quant_method") and "w_bit" in config)

    def open(self, source: Source) -> Checkpoint:
        config = parse_config(AwqConfig, quantization_config(source), f"The quantization config of {source.path}")
        layouts = {config.version.lower(), config.format.lower(), *{config.backend.lower()} & {"llm-awq"}} - {"gemm"}
        if config.bits != 4 or layouts:
            fault = f"is AWQ with {config.bits} bits in the layout {min(layouts, default='gemm')}"
            raise refuse("unknown-format", source.path, fault, "Only 4 bits in the layout gemm can be read.")
        folder, group = Folder(source), config.group_size if config.group_size > 0 else None
        for module in folder.modules(".qweight", ".qzeros"):
            columns, words = folder.peek(f"{module}.qweight", rank=2).shape
            encoding = AwqWords(group, folder.peek(f"{module}.scales", FLOATS).dtype, symmetric=False)
            folder.take_weight(module, (8 * words, columns), encoding, transposed=("qweight", "qzeros", "scales"))
        for module in folder.modules(".scales"):
            fault = "divides an activation, which the model does only under AWQ's own code"
            raise refuse("unknown-format", f"{module}.scales", fault, "Start from the unquantized model.")
        return folder.checkpoint(self.name)
