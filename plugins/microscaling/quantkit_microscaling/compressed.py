"""The formats `mxfp8`, `mxfp4` and `nvfp4`: reading and validating their compressed-tensors folders."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from quantkit.api import (
    FLOATS,
    Activations,
    Arguments,
    Checkpoint,
    CheckpointError,
    CompressedFormat,
    Finding,
    Folder,
    Group,
    Layout,
    Loading,
    Request,
    Scheme,
    Scope,
    Source,
    Weight,
    fused_modules,
)
from quantkit_microscaling.encodings import SCALES, Microscaled, MicroscaledInputs
from quantkit_microscaling.gpt_oss import GptOssMxfp4, is_gpt_oss
from quantkit_microscaling.grids import MXFP4, MXFP8, NVFP4, Grid
from quantkit_microscaling.schemes import (
    CONTAINERS,
    INPUT_SCALE,
    W4A4,
    MicroscalingOptions,
    MicroscalingScheme,
    sglang_obstacle,
)

_SUMMARIES = {
    MXFP8: "compressed-tensors MXFP8: E4M3 in groups of 32, with power-of-two scales.",
    MXFP4: "compressed-tensors MXFP4: E2M1 in groups of 32, with power-of-two scales. gpt-oss gets its own layout.",
    NVFP4: "compressed-tensors NVFP4: E2M1 in groups of 16, with E4M3 scales. w4a4 has 4-bit activations too.",
}

_NO_MIXES = "gpt-oss has a layout of its own in mxfp4, which cannot mix types. Use --to gguf for a mix."


_SGLANG_MXFP4_EXPERTS = ("deepseek_v", "kimi_k", "qwen3_5", "minimax", "granitemoe")
"""Prefixes of the model types for which SGLang's loader finds the expert parameters of its MXFP4 layer."""


def _matches_grid(grid: Grid, arguments: Arguments) -> bool:
    found = arguments.type, arguments.num_bits, arguments.layout, arguments.group_size, arguments.symmetric
    return found == ("float", grid.element.bits, "tensor_group" if grid.two_level else "group", grid.group, True)


def _fits_marlin_experts(weight: Weight) -> bool:
    is_down = weight.module.endswith(("down_proj", "w2"))
    hidden, inner = weight.matrix_shape if is_down else weight.matrix_shape[::-1]
    return hidden % 128 == 0 and inner % 64 == 0


class Microscaling(CompressedFormat):
    options = MicroscalingOptions

    def __init__(self, grid: Grid) -> None:
        self.grid, self.name, self.summary = grid, grid.name, _SUMMARIES[grid]
        self.variants = ("", W4A4) if grid.two_level else ("",)

    def variant(self, groups: list[Group]) -> str:
        inputs = (group.input_activations for group in groups)
        return W4A4 if self.grid.two_level and any(each and each.num_bits == 4 for each in inputs) else ""

    def layout(self, checkpoint: Checkpoint, request: Request) -> Layout:
        if self.grid == MXFP4 and is_gpt_oss(checkpoint):
            if request.options_as(MicroscalingOptions).types:
                raise CheckpointError(_NO_MIXES)
            return GptOssMxfp4().layout(checkpoint, request)
        return super().layout(checkpoint, request)

    def scheme(self, checkpoint: Checkpoint, request: Request) -> Scheme:
        if self.grid == MXFP4 and is_gpt_oss(checkpoint):  # only --size and --recipe ask for its scheme
            raise CheckpointError(_NO_MIXES)
        return MicroscalingScheme(checkpoint, request, self.grid)

    def reads(self, group: Group) -> bool:
        container = group.format in (CONTAINERS[self.grid], "mixed-precision", None)
        return bool(container and group.weights and _matches_grid(self.grid, group.weights) and not group.is_eight_bit)

    def take(self, folder: Folder, groups: list[Group]) -> None:
        encoding = Microscaled(self.grid)
        if self.grid == MXFP8:  # other groups' FP8 weights have float scales
            modules = [each for each in folder.modules(f".{SCALES}") if folder.peek(f"{each}.{SCALES}").dtype == "U8"]
        else:
            modules = folder.modules(".weight_packed", ".weight_global_scale")
        for module in modules:
            rows, width = folder.peek(f"{module}.{encoding.codes_key}", rank=2).shape
            folder.take_weight(module, (rows, width * 8 // self.grid.element.bits), encoding)
            if self.grid.two_level and (name := f"{module}.{INPUT_SCALE}") in folder:
                folder.take_input_scale(module, name, FLOATS)

    def activations(self, inputs: Arguments) -> Activations:
        for grid in (MXFP8, MXFP4, NVFP4):
            if _matches_grid(grid, inputs) and (grid != MXFP8 or inputs.scale_dtype == "torch.uint8"):
                usable = inputs.dynamic == ("local" if grid.two_level else True) and self.grid.group % grid.group == 0
                obstacle = None if usable else f"they are {grid.name}, but with settings that engines do not support"
                return Activations(dynamic=not grid.two_level, obstacle=obstacle, rounding=MicroscaledInputs(grid))
        return super().activations(inputs)

    def unloadable(self, case: Loading) -> str | None:
        grid, in_transformers, in_sglang = self.grid, case.engine == "transformers", case.engine == "sglang"
        if grid == MXFP8 and in_sglang:
            return "mxfp8 in compressed-tensors is implemented only for Intel GPUs"
        if case.among_experts:
            if grid == MXFP8 and in_transformers:
                return "mxfp8 experts do not load"
            if grid == NVFP4 and in_transformers:
                return "nvfp4 experts lose their global scales, and the model gives wrong answers with no error"
            if grid == MXFP4 and in_sglang and not case.model_type.startswith(_SGLANG_MXFP4_EXPERTS):
                return "mxfp4 experts of this kind of model fail to load, or stay zero with no error"
            if grid == NVFP4 and in_sglang and not _fits_marlin_experts(case.weight):
                return "nvfp4 experts need a hidden size that 128 divides, and an inner size that 64 divides"
        if case.model_dtype != "BF16" and (in_transformers or (in_sglang and grid == MXFP4)):
            return f"{grid.name} runs only with the dtype set to bfloat16, and the config names another"
        return sglang_obstacle(grid, case.weight, fused=True) if in_sglang else None

    def alternative(self, case: Loading) -> str:
        """Stay at 4 bits if the integer format can hold these experts."""
        fits = self.grid != MXFP8 and case.among_experts and _fits_marlin_experts(case.weight)
        return "w4a16" if fits else super().alternative(case)

    def validate(self, source: Source, checkpoint: Checkpoint, scope: Scope) -> Iterable[Finding]:
        # Remedies name the bare format, which keeps the source's activations if it has all their scales.
        return super().validate(source, replace(checkpoint, format=self.name), scope)

    def check_weights(self, checkpoint: Checkpoint, scope: Scope) -> Iterable[Finding]:
        return check_tensor_scales(checkpoint, scope) if self.grid == NVFP4 else ()


def check_tensor_scales(checkpoint: Checkpoint, scope: Scope) -> Iterable[Finding]:
    """Report fused modules whose global scales differ: engines keep one, and apply it without requantizing."""
    if not scope.scalar:
        return
    stored = {
        weight.module: weight.parts[weight.encoding.tensor_scale_key]
        for weight in checkpoint.weights.values()
        if isinstance(weight.encoding, Microscaled) and weight.encoding.grid == NVFP4
    }
    for modules in fused_modules(stored):
        by_value = defaultdict(list)
        for module in modules:
            by_value[scope.scalar(stored[module])].append(module)
        if len(by_value) > 1:
            listed = " and ".join(f"{names[0]} has {value:.6g}" for value, names in by_value.items())
            message = f"vLLM and SGLang apply one global scale to the modules that they fuse, but {listed}."
            remedy = "Convert it to bf16, then convert the result to nvfp4."
            yield Finding("global-scales-differ", modules[0], message, remedy, engines=("vllm", "sglang"))
