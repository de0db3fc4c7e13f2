"""lut4: each weight is one of 16 levels that suit a bell curve, times the largest magnitude in its group."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from pydantic import Field

from quantkit import api

if TYPE_CHECKING:  # `inspect` loads this module, so torch is imported only where it computes
    from torch import Tensor

QUANTKIT_API = 1
LEVELS = [(step / 7.5) * (0.6 + 0.4 * (step / 7.5) ** 2) for step in (index - 7.5 for index in range(16))]


@dataclass(frozen=True)
class Lut4(api.Encoding):
    group: int

    @property
    def label(self) -> str:
        return f"lut4 g{self.group}"

    @property
    def multiples(self) -> tuple[int, int]:
        return 1, self.group

    def parts(self, shape: tuple[int, int]) -> dict[str, api.Part]:
        rows, columns = shape
        return {"codes": api.Part("U8", (rows, columns // 2)), "peaks": api.Part("F32", (rows, columns // self.group))}

    def encode(self, rows: Tensor, out: api.Band, statistics: api.Statistics) -> None:
        import torch

        groups, levels = rows.view(len(rows), -1, self.group), rows.new_tensor(LEVELS)
        peaks = out.parts["peaks"].copy_(groups.abs().amax(2))
        codes = torch.bucketize(groups / peaks.clamp_min(1e-30)[..., None], (levels[1:] + levels[:-1]) / 2).flatten(1)
        out.parts["codes"].copy_(codes[:, 0::2] | codes[:, 1::2] << 4)

    def decode(self, band: api.Band) -> Tensor:
        import torch

        packed, peaks = band.parts["codes"], band.parts["peaks"]
        codes = torch.stack([packed & 15, packed >> 4], dim=2).view(*peaks.shape, self.group)
        return (peaks.new_tensor(LEVELS)[codes.int()] * peaks[..., None]).view(band.shape)


class Lut4Options(api.Options):
    group: int = Field(default=64, ge=2, multiple_of=2, description="How many weights share a scale.")


class Lut4Scheme(api.Scheme):
    @property
    def group(self) -> int:
        return self.request.options_as(Lut4Options).group

    def encoding(self, source: api.Weight) -> api.Encoding:
        return Lut4(self.group)

    def quantization_config(self, selection: api.Selection) -> api.Json:
        return {"quant_method": "lut4", "group": self.group, "unquantized": api.skip_list(selection)}


class Lut4Config(api.Config):
    group: int = Field(ge=2, multiple_of=2)


class Lut4Format(api.FolderFormat):
    name = "lut4"
    summary = "Four bits into a table of 16 levels, with a scale per group. No engine loads it."
    options = Lut4Options

    def scheme(self, checkpoint: api.Checkpoint, request: api.Request) -> api.Scheme:
        return Lut4Scheme(checkpoint, request)

    def open(self, source: api.Source) -> api.Checkpoint:
        config, folder = api.read_config(source, Lut4Config), api.Folder(source)
        for module in folder.modules(".codes", ".peaks"):
            rows, pairs = folder.peek(f"{module}.codes", rank=2).shape
            folder.take_weight(module, (rows, 2 * pairs), Lut4(config.group))
        return folder.checkpoint(self.name)


@api.hookimpl
def quantkit_formats() -> list[api.Format]:
    return [Lut4Format()]
