"""Repair a GGUF file by converting it to its own mix: the tensors are copied, and the metadata is rewritten.

A mix's name does not determine the types: an imatrix, and the quantizer's flags and version, all change them. Choosing
them again would requantize some weights. The tensors also bypass the slots, which would regroup or drop some of them.
"""

from math import prod

from quantkit.core.checkpoint import Checkpoint, Omission, Weight
from quantkit.core.layout import Layout, Transfer
from quantkit.core.stored_tensor import StoredTensor
from quantkit.encodings.dense import dense_weight
from quantkit.encodings.ggml import BLOCKS, Ggml
from quantkit.formats.base import Request
from quantkit.formats.gguf import mixes
from quantkit.io.containers.ggml_types import is_quantized
from quantkit.io.containers.gguf import Header, Metadata, TensorInfo
from quantkit.io.containers.gguf_parts import lay_out_parts


def header_to_repair(checkpoint: Checkpoint, mix: str, request: Request) -> Header | None:
    """Return the source's header if it is labelled with `mix` and no option affects the types, or else None."""
    label = checkpoint.format.partition(":")[2]
    options = request.options.model_copy(update={"mmproj": None})
    plain = options == mixes.GgufOptions() and not request.skip and not request.imatrix and not request.calibrated
    if plain and isinstance(checkpoint.native, Header) and mixes.ALIASES.get(label, label) == mix:
        return checkpoint.native
    return None


def with_source_tensor_keys(metadata: Metadata, source: Header, architecture: str) -> Metadata:
    """Replace the `<architecture>.*` and `quantize.*` keys with the source's, which describe the copied tensors."""
    prefixes = f"{architecture}.", "quantize."
    others = {key: value for key, value in metadata.items() if not key.startswith(prefixes)}
    kept = {key: value for key, value in source.metadata.items() if key.startswith(prefixes)}
    for key in kept.keys() & metadata.keys():  # fix a number of the wrong type, which llama.cpp rejects
        if isinstance(kept[key].data, int | float) and metadata[key].kind != kept[key].kind:
            kept[key] = metadata[key]
    return others | kept


def is_half_vector(tensor: TensorInfo) -> bool:
    """Return whether the tensor is a 16-bit vector. llama.cpp needs every 1-D tensor in F32."""
    return len(tensor.shape) == 1 and tensor.type in ("F16", "BF16")


def lay_out_copy(source: Header, mix: str, metadata: Metadata, request: Request) -> Layout:
    tensors = {
        name: each._replace(type="F32") if is_half_vector(each) else each for name, each in source.tensors.items()
    }
    files, placed = lay_out_parts(request.stem, metadata, {}, tensors, request.max_shard_bytes)
    kept = [
        Omission(name, "the source leaves it unquantized")
        for name, tensor in source.tensors.items()
        if not is_quantized(tensor.type) and not mixes.is_always_f32(name, len(tensor.shape))
    ]
    return Layout(
        files,
        [Transfer(_as_weight(name, tensor), _as_weight(name, placed[name])) for name, tensor in source.tensors.items()],
        kept=kept if is_quantized(mixes.MIXES[mix].base) else [],
        notes=[f"The source is gguf:{mix} already, so its tensors are copied with their types unchanged."],
        types=mixes.recipe_types(tensors),
    )


def _as_weight(name: str, tensor: TensorInfo) -> Weight:
    if not is_quantized(tensor.type):
        return dense_weight(name, StoredTensor(tensor.path, tensor.offset, tensor.type, tensor.shape))
    encoding, shape = Ggml(tensor.type), (prod(tensor.shape[:-1]), prod(tensor.shape[-1:]))
    part = encoding.parts(shape)[BLOCKS]
    return Weight(name, shape, encoding, {BLOCKS: StoredTensor(tensor.path, tensor.offset, part.dtype, part.shape)})
