"""Read NVFP4 as NVIDIA's ModelOpt exports it, with its config in config.json or in hf_quant_config.json."""

from collections.abc import Iterable

from quantkit.api import Activations, Checkpoint, Finding, Folder, ModelOptFormat, Scope, Source
from quantkit_microscaling.compressed import check_tensor_scales
from quantkit_microscaling.encodings import Microscaled, MicroscaledInputs
from quantkit_microscaling.grids import NVFP4


class ModelOptNvfp4(ModelOptFormat):
    name = "modelopt-nvfp4"
    summary = "NVIDIA ModelOpt NVFP4. Converting to nvfp4 keeps its codes and its activation scales."
    algorithms = ("NVFP4", "W4A16_NVFP4")

    def nearest(self, checkpoint: Checkpoint) -> str:
        return NVFP4.name

    def read(self, source: Source, algorithm: str, fp8_cache: bool) -> Checkpoint:
        folder, static = Folder(source), algorithm == "NVFP4"
        for module in folder.modules(".weight_scale", ".weight_scale_2"):
            rows, pairs = folder.peek(f"{module}.weight", rank=2).shape
            folder.take_weight(module, (rows, 2 * pairs), Microscaled(NVFP4, modelopt=True))
            if static and (name := f"{module}.input_scale") in folder:
                folder.take_input_scale(module, name, ["F32"])
        activations = Activations(dynamic=False, rounding=MicroscaledInputs(NVFP4, modelopt=True)) if static else None
        return folder.checkpoint(self.name, activations, fp8_cache)

    def validate(self, source: Source, checkpoint: Checkpoint, scope: Scope) -> Iterable[Finding]:
        yield from super().validate(source, checkpoint, scope)
        yield from check_tensor_scales(checkpoint, scope)
