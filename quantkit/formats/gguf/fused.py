"""Read the tensors that other converters fuse, such as `attn_qkv`, as views of the separate ones."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from quantkit.architectures.gguf.architecture import Architecture
from quantkit.core.errors import refuse
from quantkit.core.stored_tensor import Shape
from quantkit.io.containers.gguf import TensorInfo


class Unfused(NamedTuple):
    tensors: dict[str, TensorInfo]
    expert_bytes: dict[str, int]
    """For a view of a fused stack, the distance from one expert to the next."""


def fused_parts(family: type[Architecture], names: Collection[str]) -> Iterator[tuple[str, list[str]]]:
    """Yield each of `names` that may be a fused tensor, with the names of its parts."""
    for name in names:
        *block, leaf, suffix = name.split(".") if "." in name else ("", name)
        if parts := family.fused_tensors.get(leaf):
            yield name, [".".join([*block, part, suffix]) for part in parts]


def unfuse(family: type[Architecture], tensors: Mapping[str, TensorInfo], expected: Mapping[str, Shape]) -> Unfused:
    """Replace each fused tensor with its parts, where the architecture expects those."""
    out = Unfused(dict(tensors), {})
    for name, parts in fused_parts(family, tensors.keys() - expected):
        if not all(part in expected and part not in tensors for part in parts):
            continue
        fused, shapes = out.tensors.pop(name), [expected[part] for part in parts]
        axis = int(len(shapes[0]) > (1 if name.endswith(".bias") else 2))  # a stack's first axis is the expert
        experts, rows = shapes[0][0] if axis else 1, sum(shape[axis] for shape in shapes)
        if fused.shape != (whole := (*shapes[0][:axis], rows, *shapes[0][axis + 1 :])):
            fault = f"in {fused.path} is {list(fused.shape)}, where its keys call for {list(whole)}"
            raise refuse("wrong-shape", name, fault)
        offset = fused.offset
        for part, shape in zip(parts, shapes, strict=True):
            out.tensors[part] = view = fused._replace(shape=shape, offset=offset)
            out.expert_bytes[part] = fused.nbytes // experts
            offset += view.nbytes // experts
    return out
