"""A Hugging Face folder for a plugin: it takes its own tensors, and the rest is read as in any format."""

from collections.abc import Collection
from dataclasses import replace
from math import prod

from quantkit.architectures.family import family_of
from quantkit.core.checkpoint import Activations, Checkpoint, InputScale, Weight
from quantkit.core.encoding import Encoding
from quantkit.core.errors import Finding, refusal, refuse
from quantkit.core.stored_tensor import Shape, StoredTensor
from quantkit.formats.hf.reader import EXPORT_AGAIN, Declared, read_checkpoint
from quantkit.io.source import Source

_CHECK_CONFIG = "Check the bits and the group size in the quantization config."


class Folder:
    """Every method refuses what is missing or misshapen, with a message that names the tensor."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._left = dict(source.shards.tensors)
        self._transposes = family_of(source.config).conv1d
        self._weights: dict[str, Weight] = {}
        self._input_scales: dict[str, InputScale] = {}

    def __contains__(self, name: str) -> bool:
        """Whether this tensor is stored, and has not been taken."""
        return name in self._left

    def modules(self, *suffixes: str) -> list[str]:
        """What stands before any of these, such as ".codes", in the name of a tensor that has not been taken."""
        found = (name.removesuffix(suffix) for suffix in suffixes for name in self._left if name.endswith(suffix))
        return list(dict.fromkeys(found))

    def peek(self, name: str, dtypes: Collection[str] = (), rank: int | None = None) -> StoredTensor:
        """A tensor, which stays where it is. It has one of `dtypes` and so many axes, if those are given."""
        if (tensor := self._left.get(name)) is None:
            raise refuse("missing-tensor", name, "is missing, though its module is quantized", EXPORT_AGAIN)
        if dtypes and tensor.dtype not in dtypes:
            raise refuse(
                "wrong-dtype", name, f"is {tensor.dtype}, where {' or '.join(dtypes)} is expected", EXPORT_AGAIN
            )
        if rank is not None and (len(tensor.shape) != rank or not all(tensor.shape)):
            raise refuse("wrong-shape", name, f"is {list(tensor.shape)}, where {rank} axes are expected", EXPORT_AGAIN)
        return tensor

    def take(self, name: str, dtypes: Collection[str], shape: Shape) -> StoredTensor:
        """A tensor of this shape. One of a single number may have any rank."""
        tensor = self.peek(name, dtypes)
        if tensor.shape != shape and not prod(tensor.shape) == prod(shape) == 1:
            fault = f"is {list(tensor.shape)}, but the config and its module's other tensors call for {list(shape)}"
            raise refuse("wrong-shape", name, fault, _CHECK_CONFIG)
        return self._left.pop(name).reshaped(shape)

    def take_weight(
        self, module: str, shape: tuple[int, int], encoding: Encoding, transposed: Collection[str] = ()
    ) -> None:
        """The module's weight, from a tensor for each of the encoding's parts, named as `Scheme` writes them.

        The parts in `transposed` are stored so.
        """
        if shape[0] % encoding.multiples[0] or shape[1] % encoding.multiples[1]:
            fault = f"is {shape[0]}x{shape[1]}, which {encoding.label} cannot hold"
            raise refuse("wrong-shape", module, fault, _CHECK_CONFIG)
        parts = {}
        for key, part in encoding.parts(shape).items():
            turned = key in transposed
            tensor = self.take(f"{module}.{key}", [part.dtype], part.shape[::-1] if turned else part.shape)
            parts[key] = tensor.transposed() if turned else tensor
        self.add(Weight(f"{module}.weight", shape, encoding, parts))

    def add(self, weight: Weight) -> None:
        """A weight that was put together from tensors that have been taken."""
        if self._transposes:
            fault = "is a Conv1D weight, which quantizers store either way round"
            raise refuse("unknown-format", weight.name, fault, "Start from the unquantized model.")
        self._weights[weight.name] = weight

    def take_input_scale(self, module: str, name: str, dtypes: Collection[str]) -> None:
        """The one number that `InputRounding.round` gets for this module."""
        self._input_scales[module] = InputScale(name, self.take(name, dtypes, (1,)))

    def checkpoint(self, format: str, activations: Activations | None = None, fp8_cache: bool = True) -> Checkpoint:
        """With the remaining tensors as unquantized weights and KV-cache scales, and with the side files."""
        return self.read_rest(Declared(format, {}, activations, fp8_cache))

    def read_rest(self, declared: Declared) -> Checkpoint:
        """`checkpoint`, where the rest may hold FP8 or INT8 weights. It is not part of the plugin API."""
        rest = read_checkpoint(self.source, replace(declared, configured=True), self._left)
        modules = {weight.module for weight in self._weights.values()}
        # Whatever else a quantized module holds would change its values, so it must not pass for a weight.
        strays = [
            Finding("unknown-format", name, f"{name} has no place in {declared.label}.", "Use a model without it.")
            for name in rest.weights
            if name in self._weights or (name.rpartition(".")[0] in modules and not name.endswith(".bias"))
        ]
        if strays:
            raise refusal(*strays)
        return replace(rest, weights=rest.weights | self._weights, input_scales=rest.input_scales | self._input_scales)
