"""Read gpt-oss's `quant_method: mxfp4`: stacked experts, each matrix stored as [out, in] but used as [in, out]."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from quantkit.api import Band, Checkpoint, Encoding, Folder, FolderFormat, Part, Source, Weight, quantization_config
from quantkit_microscaling.encodings import SCALES, Microscaled
from quantkit_microscaling.grids import MXFP4

if TYPE_CHECKING:
    from torch import Tensor

_ROW_GROUPS = Microscaled(MXFP4)
_CODES = _ROW_GROUPS.codes_key


@dataclass(frozen=True)
class ColumnGroups(Encoding):
    """MXFP4 whose groups run down the columns."""

    @property
    def label(self) -> str:
        return MXFP4.name

    def parts(self, shape: tuple[int, int]) -> dict[str, Part]:
        rows, columns = shape
        return {key: Part("U8", (rows // step, columns), step) for key, step in ((_CODES, 2), (SCALES, MXFP4.group))}

    def transposed(self) -> Encoding:
        return _ROW_GROUPS

    def decode(self, band: Band) -> Tensor:
        parts = {key: part.T.contiguous() for key, part in band.parts.items()}
        return Band(_ROW_GROUPS, (band.shape[1], band.shape[0]), parts).decode().T.contiguous()


class GptOssMxfp4(FolderFormat):
    name = "gpt-oss-mxfp4"
    summary = "MXFP4 experts in stacks, as gpt-oss ships them."
    writable = False

    def detect(self, source: Source) -> bool:
        return str(quantization_config(source).get("quant_method")).lower() == "mxfp4"

    def open(self, source: Source) -> Checkpoint:
        folder = Folder(source)
        for stack in folder.modules("_blocks", "_scales"):
            experts, outputs, groups, _ = folder.peek(f"{stack}_blocks", rank=4).shape
            codes = folder.take(f"{stack}_blocks", ["U8"], (experts, outputs, groups, MXFP4.group // 2))
            scales = folder.take(f"{stack}_scales", ["U8"], (experts, outputs, groups))
            inputs = groups * MXFP4.group
            parts = {_CODES: codes.reshaped((experts, outputs, inputs // 2)).transposed(), SCALES: scales.transposed()}
            folder.add(Weight(stack, (experts, inputs, outputs), ColumnGroups(), parts))
        return folder.checkpoint(self.name)
