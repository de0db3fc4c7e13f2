"""A third party's format: each weight as its sign times its row's mean magnitude. No kernel knows it."""

from dataclasses import dataclass
from typing import ClassVar

from quantkit.api import Encoding, Finding, Folder, FolderFormat, Part, Scheme, hookimpl
from quantkit.api.gguf import Llama, Model

QUANTKIT_API = 1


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

    def quantization_config(self, selection):
        return {"quant_method": "signs"}


class SignFormat(FolderFormat):
    name = "signs"
    summary = "One sign per weight."

    def scheme(self, checkpoint, request):
        return SignScheme(checkpoint, request)

    def open(self, source):
        folder = Folder(source)
        for module in folder.modules(".signs", ".sizes"):
            folder.take_weight(module, folder.peek(f"{module}.signs", rank=2).shape, Signs())
        return folder.checkpoint(self.name)

    def validate(self, source, checkpoint, scope):
        yield from super().validate(source, checkpoint, scope)
        if checkpoint.config.get("hidden_act") == "relu":
            yield Finding("signs-relu", "hidden_act", "Signs do not suit relu.", "Export it again.")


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
