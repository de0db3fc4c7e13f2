"""The `.scale` tensors that stand beside FP8 and NVFP4 matrices, with one float for each matrix."""

from collections.abc import Iterable, Iterator, Mapping
from math import prod

from quantkit.architectures.gguf.architecture import Architecture
from quantkit.architectures.slots import Slot
from quantkit.core.checkpoint import Omission, Weight
from quantkit.core.errors import refuse
from quantkit.core.stored_tensor import StoredTensor
from quantkit.encodings.ggml_fp4 import NVFP4
from quantkit.encodings.multiplied import TENSOR_SCALE, Multiplied
from quantkit.formats.gguf.fused import fused_parts
from quantkit.formats.gguf.slots import tensor_shapes
from quantkit.io.containers.gguf import TensorInfo


def with_scales(tensors: Mapping[str, TensorInfo]) -> dict[str, TensorInfo]:
    """Add a scale after each NVFP4 tensor. Without it, most weights would have subnormal group scales."""
    result = {}
    for name, tensor in tensors.items():
        result[name] = tensor
        if tensor.type == NVFP4:
            result[name.removesuffix("weight") + "scale"] = TensorInfo("F32", (prod(tensor.shape[:-2]),))
    return result


class TensorScales:
    def __init__(self, family: type[Architecture], tensors: Mapping[str, TensorInfo], slots: Iterable[Slot]) -> None:
        slots = list(slots)
        expected = {name for slot in slots for name in tensor_shapes(slot)}
        matrices = {slot.tensor for slot in slots if len(slot.shape) == 2 and not slot.pieces}
        fused = dict(fused_parts(family, tensors.keys() - expected))
        self._by_matrix: dict[str, tuple[str, TensorInfo]] = {}
        self.names: set[str] = set()
        """The tensors that are accounted for here."""
        self.dropped: list[Omission] = []
        for name in sorted(tensors.keys() - expected):
            stem, _, leaf = name.rpartition(".")
            parts = fused.get(weight := f"{stem}.weight", [weight])
            if leaf in ("scale", "input_scale") and weight in tensors and matrices.issuperset(parts):
                self.names.add(name)
                if leaf == "scale":
                    self._by_matrix |= dict.fromkeys(parts, (name, tensors[name]))
                else:
                    self.dropped.append(Omission(name, "a static scale of activations"))

    def apply(self, slot: Slot, weights: Iterable[Weight]) -> Iterator[Weight]:
        """Yield the slot's weights, each multiplied by its scale if it has one."""
        if slot.tensor not in self._by_matrix:
            yield from weights
            return
        (name, scales), count = self._by_matrix[slot.tensor], slot.experts or 1
        if scales.type != "F32" or prod(scales.shape) != count:
            fault = f"in {scales.path} is {scales.type} {list(scales.shape)}, where F32 [{count}] is needed"
            raise refuse("wrong-shape", name, fault)
        for index, weight in enumerate(weights):
            scale = StoredTensor(scales.path, scales.offset + 4 * index, "F32", (1,))
            yield weight._replace(encoding=Multiplied(weight.encoding), parts={**weight.parts, TENSOR_SCALE: scale})
