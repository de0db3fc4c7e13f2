"""Read `quant_method: mxfp8`, and `quant_method: fp8` with MXFP4 experts, as DeepSeek V4 ships them."""

from dataclasses import replace

from pydantic import PositiveInt

from quantkit.api import (
    Activations,
    Checkpoint,
    Config,
    Folder,
    FolderFormat,
    Source,
    Weight,
    quantization_config,
    read_config,
)
from quantkit_microscaling.encodings import SCALES, Microscaled, MicroscaledInputs
from quantkit_microscaling.grids import MXFP4, MXFP8, Grid

MXFP8_INPUTS = Activations(rounding=MicroscaledInputs(MXFP8))
_SCALE_SUFFIXES = (".weight_scale_inv", ".weight_scale", ".scale", "_scale_inv", "_scale")
_EXPONENTS = ("U8", "F8_E8M0")
_CODES = {MXFP8: ("F8_E4M3",), MXFP4: ("I8", "U8")}


def take_microscaled(folder: Folder, grid: Grid) -> None:
    """Take the matrices and stacks that have this grid's codes, and exponents for scales under any of their names."""
    encoding = Microscaled(grid)
    for suffix in _SCALE_SUFFIXES:
        for module in folder.modules(suffix):
            name = module if module in folder else f"{module}.weight"
            if name not in folder or folder.peek(module + suffix).dtype not in _EXPONENTS:
                continue
            codes = folder.peek(name)
            if codes.dtype not in _CODES[grid] or len(codes.shape) not in (2, 3):
                continue
            *leading, width = folder.peek(name, rank=len(codes.shape)).shape
            columns = width * 8 // grid.element.bits
            if columns % grid.group:
                continue
            scales = folder.take(module + suffix, _EXPONENTS, (*leading, columns // grid.group))
            codes = folder.take(name, _CODES[grid], codes.shape)._replace(dtype="F8_E4M3" if grid == MXFP8 else "U8")
            parts = {encoding.codes_key: codes, SCALES: scales._replace(dtype="U8")}
            folder.add(Weight(name, (*leading, columns), encoding, parts))


def _method(source: Source) -> str:
    return str(quantization_config(source).get("quant_method")).lower()


class Mxfp8Method(FolderFormat):
    name = "fp8-mx"
    summary = "quant_method mxfp8, as MiniMax ships it. Converting to mxfp8 keeps its bytes."
    writable = False

    def detect(self, source: Source) -> bool:
        return _method(source) == "mxfp8"

    def open(self, source: Source) -> Checkpoint:
        take_microscaled(folder := Folder(source), MXFP8)
        return folder.checkpoint(self.name, MXFP8_INPUTS, fp8_blocks=[(1, MXFP8.group)])  # for scales that are floats


class _Fp8Config(Config):
    weight_block_size: tuple[PositiveInt, PositiveInt] = (128, 128)
    scale_fmt: str | None = None


class Fp8WithFp4Experts(FolderFormat):
    name = "fp8-mxfp4"
    summary = "Block FP8 with MXFP4 experts, as DeepSeek V4 ships it."
    writable = False

    def detect(self, source: Source) -> bool:
        declared = (
            each.get(key)
            for each in (source.config, quantization_config(source))
            for key in ("expert_dtype", "store_dtype")
        )
        by_default = str(source.config.get("model_type")).startswith("deepseek_v4")
        return _method(source) == "fp8" and (by_default or any(each in ("fp4", "mxfp4") for each in declared))

    def open(self, source: Source) -> Checkpoint:
        config = read_config(source, _Fp8Config)
        take_microscaled(folder := Folder(source), MXFP4)
        block = config.weight_block_size
        activations = Activations(strategy="group", group_size=block[1], power_of_two=config.scale_fmt == "ue8m0")
        checkpoint = folder.checkpoint(self.name, activations, fp8_blocks=[block])
        return replace(
            checkpoint, config={key: value for key, value in checkpoint.config.items() if key != "expert_dtype"}
        )
