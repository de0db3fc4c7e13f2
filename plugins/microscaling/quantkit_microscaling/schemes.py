"""Write MXFP8, MXFP4 and NVFP4 in the compressed-tensors format."""

from collections.abc import Iterable
from typing import Literal

from pydantic import Field

from quantkit.api import (
    CacheOptions,
    Checkpoint,
    CompressedScheme,
    Encoding,
    Json,
    Request,
    Selection,
    StaticScale,
    UsageError,
    Weight,
    dense_weight,
)
from quantkit_microscaling.encodings import Microscaled, MicroscaledInputs, Reciprocal
from quantkit_microscaling.grids import MXFP4, MXFP8, NVFP4, Grid, global_scale

CONTAINERS = {MXFP8: "mxfp8-quantized", MXFP4: "mxfp4-pack-quantized", NVFP4: "nvfp4-pack-quantized"}
INPUT_SCALE = "input_global_scale"
W4A4 = "w4a4"
"""The variant of nvfp4 whose activations have 4 bits too."""


class MicroscalingOptions(CacheOptions):
    activations: Literal["none", "dynamic", "static"] | None = Field(
        default=None,
        description="How engines quantize the inputs: none, or else static for nvfp4 and dynamic for the others. By "
        "default as a source of the same format does; else dynamic for mxfp8, static for nvfp4:w4a4, and "
        "otherwise none.",
    )


def quantization_args(grid: Grid) -> Json:
    return {
        "num_bits": grid.element.bits,
        "type": "float",
        "symmetric": True,
        "strategy": "tensor_group" if grid.two_level else "group",
        "group_size": grid.group,
        "scale_dtype": "torch.float8_e4m3fn" if grid.two_level else "torch.uint8",
    }


def sglang_obstacle(grid: Grid, weight: Weight, fused: bool) -> str | None:
    if grid != MXFP8 and weight.module.endswith(".kv_b_proj"):
        return f"SGLang cannot unpack kv_b_proj from {grid.name}"
    if grid.two_level and fused and weight.module.endswith(".q_a_proj"):
        return "SGLang fuses the MLA pair, and cannot merge its two global scales"
    return None


class MicroscalingScheme(CompressedScheme):
    def __init__(self, checkpoint: Checkpoint, request: Request, grid: Grid) -> None:
        super().__init__(checkpoint, request)
        self.grid, self.container = grid, CONTAINERS[grid]
        rule = checkpoint.activations
        rounding = rule.rounding if rule and not rule.obstacle else None
        self.inherited = rounding if isinstance(rounding, MicroscaledInputs) and rounding.grid == grid else None
        quantized = [weight for weight in checkpoint.weights.values() if weight.encoding.quantized]
        if grid.two_level and any(weight.module not in checkpoint.input_scales for weight in quantized):
            self.inherited = None

        same_format = any(weight.encoding == Microscaled(grid) for weight in quantized)
        by_default = bool(self.inherited) or request.variant == W4A4 or (grid == MXFP8 and not same_format)
        requested = request.options_as(MicroscalingOptions).activations
        self.mode = "static" if grid.two_level else "dynamic"
        if requested not in (None, "none", self.mode):
            raise UsageError(f"For {grid.name}, -o activations takes none or {self.mode}.")
        if requested == "none" and request.variant == W4A4:
            raise UsageError("nvfp4:w4a4 has 4-bit activations. For -o activations=none, convert to nvfp4.")
        self.activations = by_default if requested is None else requested == self.mode
        if self.activations and grid.two_level and not (request.calibrated or self.inherited):
            raise UsageError(
                "The 4-bit activations of nvfp4 need a scale for each input. Add --calibrate auto or FILE."
            )

    def encoding(self, source: Weight) -> Encoding:
        return Microscaled(self.grid)

    def obstacle(self, source: Weight, fused: bool) -> str | None:
        return sglang_obstacle(self.grid, source, fused) or super().obstacle(source, fused)

    def arguments(self) -> Json:
        common = quantization_args(self.grid)
        inputs = {"input_activations": common | {"dynamic": "local" if self.grid.two_level else True}}
        return {"weights": common | {"dynamic": False}} | (inputs if self.activations else {})

    def input_scale(self, module: str) -> StaticScale | None:
        if self.activations and self.grid.two_level and self.request.calibrated:
            return StaticScale(module, f"{module}.{INPUT_SCALE}", "F32", global_scale)
        return None

    def carried_scales(self, selection: Selection) -> Iterable[Weight]:
        if not (self.activations and self.grid.two_level and self.inherited) or self.request.calibrated:
            return
        for weight in selection.quantized:
            name, stored = f"{weight.module}.{INPUT_SCALE}", self.checkpoint.input_scales[weight.module].tensor
            inverted = Weight(name, (1,), Reciprocal(), {"stored": stored.reshaped((1, 1))})
            yield inverted if self.inherited.modelopt else dense_weight(name, stored)

    def chosen_options(self) -> dict[str, object]:
        return {"activations": self.mode if self.activations else "none"}

    def notes(self, selection: Selection) -> Iterable[str]:
        if self.grid.two_level and not self.activations:
            yield "Only the weights are quantized. nvfp4:w4a4 has 4-bit activations too, and loses more."
        elif self.grid.two_level and self.inherited and self.request.variant != W4A4:
            yield "The activations have 4 bits, as the source's do. -o activations=none leaves them unquantized."
        elif not self.activations:
            yield "Only the weights are declared, but vLLM quantizes the inputs too where the GPU has a kernel for it."
