"""Read NVFP4 and MXFP8 as NVIDIA's ModelOpt exports them, with its config in config.json or in hf_quant_config.json."""

from collections.abc import Iterable
from dataclasses import replace

from quantkit.api import Activations, Checkpoint, Finding, Folder, ModelOptFormat, Scope, Source, quantization_config
from quantkit_microscaling.compressed import check_tensor_scales
from quantkit_microscaling.encodings import Microscaled, MicroscaledInputs
from quantkit_microscaling.fp8_method import MXFP8_INPUTS, take_microscaled
from quantkit_microscaling.grids import MXFP8, NVFP4

_ACTIVATIONS = {
    "NVFP4": Activations(dynamic=False, rounding=MicroscaledInputs(NVFP4, modelopt=True)),
    "W4A16_NVFP4": None,
    "MXFP8": MXFP8_INPUTS,
    "FP8": Activations(strategy="tensor", dynamic=False),
    "FP8_PER_CHANNEL_PER_TOKEN": Activations(),
    **dict.fromkeys(("FP8_PB_WO", "FP8_BLOCK_SCALES"), Activations(strategy="group", group_size=128)),
}


def _activations_by_module(source: Source, checkpoint: Checkpoint) -> Iterable[tuple[str, Activations | None]]:
    """`quantized_layers` gives the algorithm of each module, or of a parent such as a layer's experts."""
    config = quantization_config(source)
    layers = (config.get("quantization") or config).get("quantized_layers")
    if not isinstance(layers, dict):
        return
    for weight in checkpoint.weights.values():
        name = weight.module
        while name and name not in layers:
            name = name.rpartition(".")[0]
        algorithm = str(recipe.get("quant_algo")).upper() if isinstance(recipe := layers.get(name), dict) else ""
        if weight.encoding.quantized and algorithm in _ACTIVATIONS:
            yield weight.module, _ACTIVATIONS[algorithm]


class ModelOptMxfp8(ModelOptFormat):
    name = "modelopt-mxfp8"
    summary = "NVIDIA ModelOpt MXFP8. Converting to mxfp8 keeps its bytes."
    algorithms = ("MXFP8",)

    def nearest(self, checkpoint: Checkpoint) -> str:
        return MXFP8.name

    def read(self, source: Source, algorithm: str, fp8_cache: bool) -> Checkpoint:
        take_microscaled(folder := Folder(source), MXFP8)
        return folder.checkpoint(self.name, MXFP8_INPUTS, fp8_cache)


class ModelOptNvfp4(ModelOptFormat):
    name = "modelopt-nvfp4"
    summary = "NVIDIA ModelOpt NVFP4, also beside FP8. Converting to nvfp4 keeps its codes and its activation scales."
    algorithms = ("NVFP4", "W4A16_NVFP4", "MIXED_PRECISION")

    def nearest(self, checkpoint: Checkpoint) -> str:
        return NVFP4.name

    def read(self, source: Source, algorithm: str, fp8_cache: bool) -> Checkpoint:
        folder, mixed = Folder(source), algorithm == "MIXED_PRECISION"
        suffixes = [".weight_scale_2"] if mixed else [".weight_scale", ".weight_scale_2"]
        for module in folder.modules(*suffixes):
            rows, pairs = folder.peek(f"{module}.weight", rank=2).shape
            folder.take_weight(module, (rows, 2 * pairs), Microscaled(NVFP4, modelopt=True))
            if algorithm != "W4A16_NVFP4" and (name := f"{module}.input_scale") in folder:
                folder.take_input_scale(module, name, ["F32"])
        if not mixed:
            return folder.checkpoint(self.name, _ACTIVATIONS[algorithm], fp8_cache)
        take_microscaled(folder, MXFP8)
        differing = Activations(obstacle="they differ between the layers")
        checkpoint = folder.checkpoint(self.name, differing, fp8_cache, [(None, None), (1, None), (128, 128)])
        return replace(checkpoint, module_activations=dict(_activations_by_module(source, checkpoint)))

    def validate(self, source: Source, checkpoint: Checkpoint, scope: Scope) -> Iterable[Finding]:
        yield from super().validate(source, checkpoint, scope)
        yield from check_tensor_scales(checkpoint, scope)
