"""A GGUF file written again in its own mix: its tensors stay as they are, under fresh metadata.

A mix's name does not fix the types. An imatrix, a writer's flags and its version all move them, so choosing again
would round weights a second time. Nor do the tensors pass through slots, which would regroup or drop some.
"""

from collections.abc import Iterator, Mapping
from math import prod

from quantkit.core.checkpoint import Checkpoint, Omission, Weight
from quantkit.core.layout import Layout, Transfer
from quantkit.core.stored_tensor import StoredTensor
from quantkit.encodings.dense import dense_weight
from quantkit.encodings.ggml import BLOCKS, Ggml
from quantkit.formats.base import Request
from quantkit.formats.gguf import mixes
from quantkit.formats.gguf.options import GgufOptions
from quantkit.io.containers.ggml_types import is_quantized
from quantkit.io.containers.gguf import Header, Metadata, TensorInfo
from quantkit.io.containers.gguf_parts import lay_out_parts


def header_to_repair(checkpoint: Checkpoint, mix: str, request: Request) -> Header | None:
    """The source's header, if it is labelled with this mix and the request has no say in the types."""
    label = checkpoint.format.partition(":")[2]
    unasked = request.options == GgufOptions() and not request.skip and not request.imatrix and not request.calibrated
    if unasked and isinstance(checkpoint.native, Header) and mixes.ALIASES.get(label, label) == mix:
        return checkpoint.native
    return None


def with_keys_of_tensors(metadata: Metadata, source: Header, architecture: str) -> Metadata:
    """The keys that say how the tensors are arranged and how they were made stay the source's, and only those."""
    prefixes = f"{architecture}.", "quantize."
    others = {key: value for key, value in metadata.items() if not key.startswith(prefixes)}
    kept = {key: value for key, value in source.metadata.items() if key.startswith(prefixes)}
    for key in kept.keys() & metadata.keys():  # llama.cpp takes each number in one type only
        if isinstance(kept[key].data, int | float) and metadata[key].kind != kept[key].kind:
            kept[key] = metadata[key]
    return others | kept


def is_narrow_vector(tensor: TensorInfo) -> bool:
    """llama.cpp computes with vectors only in F32."""
    return len(tensor.shape) == 1 and tensor.type in ("F16", "BF16")


def lay_out_copy(source: Header, mix: str, metadata: Metadata, request: Request) -> Layout:
    tensors = {
        name: each._replace(type="F32") if is_narrow_vector(each) else each for name, each in source.tensors.items()
    }
    files, placed = lay_out_parts(request.stem, metadata, {}, tensors, request.max_shard_bytes)
    return Layout(
        files,
        [Transfer(_as_weight(name, tensor), _as_weight(name, placed[name])) for name, tensor in source.tensors.items()],
        kept=list(_unquantized(source.tensors)) if is_quantized(mixes.MIXES[mix].base) else [],
        notes=[f"The source is gguf:{mix} already, so its tensors are copied in the types that they have."],
    )


def _as_weight(name: str, tensor: TensorInfo) -> Weight:
    if not is_quantized(tensor.type):
        return dense_weight(name, StoredTensor(tensor.path, tensor.offset, tensor.type, tensor.shape))
    encoding, shape = Ggml(tensor.type), (prod(tensor.shape[:-1]), prod(tensor.shape[-1:]))
    part = encoding.parts(shape)[BLOCKS]
    return Weight(name, shape, encoding, {BLOCKS: StoredTensor(tensor.path, tensor.offset, part.dtype, part.shape)})


def _unquantized(tensors: Mapping[str, TensorInfo]) -> Iterator[Omission]:
    for name, tensor in tensors.items():
        if not is_quantized(tensor.type) and not mixes.is_always_f32(name, len(tensor.shape)):
            yield Omission(name, "the source leaves it unquantized")
