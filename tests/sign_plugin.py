"""A third party's format: each weight as its sign times its row's mean magnitude. No kernel knows it."""

from dataclasses import dataclass
from typing import ClassVar

from quantkit.checkpoint import Checkpoint, Weight
from quantkit.containers.safetensors import TensorSpec
from quantkit.encoding import Encoding, Part
from quantkit.encodings.dense import dense_weight
from quantkit.findings import Finding
from quantkit.format import Format
from quantkit.formats.gguf.architecture import Model
from quantkit.formats.gguf.architectures.llama import Llama
from quantkit.formats.hf.quantized import Scheme, lay_out_quantized
from quantkit.hookspecs import hookimpl


@dataclass(frozen=True)
class Signs(Encoding):
    label = "signs"

    def parts(self, shape):
        return {"signs": Part("BOOL", shape), "sizes": Part("F32", (shape[0], 1))}

    def decode(self, band):
        return (1.0 - 2.0 * band.parts["signs"]) * band.parts["sizes"]

    def encode(self, rows, out, statistics):
        out.parts["signs"].copy_(rows < 0)
        out.parts["sizes"].copy_(rows.abs().mean(1, keepdim=True))


class SignScheme(Scheme):
    def encoding(self, source):
        return Signs()

    def tensors(self, source, encoding):
        parts = encoding.parts(source.shape).items()
        return {key: TensorSpec(f"{source.module}.{key}", part.dtype, part.shape) for key, part in parts}

    def obstacle(self, source, group):
        return None

    def quantization_config(self, selection):
        return {"quant_method": "signs"}


class SignFormat(Format):
    name = "signs"
    summary = "One sign per weight."

    def detect(self, source):
        return source.config.get("quantization_config") == {"quant_method": "signs"}

    def open(self, source):
        tensors, weights = dict(source.shards.tensors), {}
        for module in [name.removesuffix(".signs") for name in tensors if name.endswith(".signs")]:
            parts = {key: tensors.pop(f"{module}.{key}") for key in ("signs", "sizes")}
            weights[f"{module}.weight"] = Weight(f"{module}.weight", parts["signs"].shape, Signs(), parts)
        weights |= {name: dense_weight(name, tensor) for name, tensor in tensors.items()}
        config = {key: value for key, value in source.config.items() if key != "quantization_config"}
        return Checkpoint(self.name, config, weights)

    def validate(self, source, checkpoint, scope):
        for weight in (each for each in checkpoint.weights.values() if each.encoding == Signs()):
            if weight.parts["sizes"].shape != (weight.shape[0], 1):
                yield Finding("signs-sizes", weight.module, f"{weight.module} lacks sizes.", "Export it again.")

    def layout(self, checkpoint, request):
        return lay_out_quantized(SignScheme(checkpoint), request)


@hookimpl
def quantkit_formats():
    return [SignFormat()]


class Helium(Llama):
    """A third party's GGUF architecture."""

    name = "helium"
    models: ClassVar = {"helium": Model("HeliumForCausalLM", Llama.models["llama"].defaults)}


@hookimpl
def quantkit_gguf_architectures():
    return [Helium]
