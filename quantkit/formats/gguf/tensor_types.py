"""Choose each tensor's type: apply the mix, then the user's overrides, then fallbacks where blocks do not fit."""

from collections import defaultdict

from quantkit.architectures.gguf.architecture import Architecture
from quantkit.architectures.settings import Description
from quantkit.architectures.slots import OUTPUT
from quantkit.core.checkpoint import Omission
from quantkit.core.errors import CheckpointError
from quantkit.core.names import some_of
from quantkit.formats.base import Request
from quantkit.formats.gguf import mixes
from quantkit.formats.gguf.slots import Assignment, tensor_shapes
from quantkit.formats.patterns import compile_pattern
from quantkit.io.containers.ggml_types import GGML_TYPES, is_quantized
from quantkit.io.containers.gguf import TensorInfo


def model_traits(
    architecture: Architecture, description: Description, assigned: Assignment, imatrix: bool
) -> mixes.Traits:
    heads = architecture.heads
    keys = {key: value.data for key, value in description.keys.items()}
    gqa, experts = heads // keys.get("attention.head_count_kv", heads), keys.get("expert_count", 0)
    like_70b = architecture.name == "qwen2" or (architecture.name == "llama" and gqa > 1 and not experts)
    tied = all(slot.tensor != OUTPUT for slot in assigned.slots)
    return mixes.Traits(architecture.layers, gqa, experts, like_70b and architecture.layers == 80, tied, imatrix)


def choose_tensor_types(
    mix: str, assigned: Assignment, traits: mixes.Traits, request: Request, model_dtype: str
) -> tuple[dict[str, TensorInfo], list[Omission], list[str]]:
    """Return each tensor's type and shape, the matrices that stay unquantized, and a warning for each fallback."""
    options = request.options_as(mixes.GgufOptions)
    shapes, modules = {}, {}
    for slot, weights in assigned.slots.items():
        for name, shape in tensor_shapes(slot).items():
            shapes[name], modules[name] = shape, weights[0].module
    lengths = {name: shape[-1] for name, shape in shapes.items() if not mixes.is_always_f32(name, len(shape))}
    base = mixes.MIXES[mix].base
    wanted = dict.fromkeys(lengths, base) if options.pure else mixes.mix_types(mix, lengths, traits)
    skipped: set[str] = set()
    for pattern, type in (*options.overrides, *((pattern, None) for pattern in request.skip)):
        search = compile_pattern(pattern).search
        if not (matched := [name for name in lengths if search(name) or search(modules[name])]):
            names_head = search(OUTPUT) or search("lm_head")
            hint = " The head is tied: name token_embd." if traits.tied and names_head else ""
            raise CheckpointError(
                f"{pattern!r} matches no tensor that can be quantized, by its GGUF name (blk.0.attn_v) or its "
                f"module's (model.layers.0.self_attn.v_proj).{hint}"
            )
        wanted |= dict.fromkeys(matched, type or model_dtype)
        skipped.update(() if type else matched)

    types, fallbacks, kept = dict.fromkeys(shapes, "F32"), defaultdict(list), []
    for name, length in lengths.items():
        types[name] = mixes.type_with_fallback(wanted[name], length)
        if types[name] != wanted[name]:
            fallbacks[wanted[name], types[name], length].append(name)
        if is_quantized(base) and not is_quantized(types[name]):
            reason = "its rows do not divide into blocks" if types[name] != wanted[name] else "set by -o types"
            kept.append(Omission(name, "matched by --skip" if name in skipped else reason))
    if is_quantized(base) and len(kept) == len(lengths):
        raise CheckpointError(f"Nothing would be quantized: {kept[0].reason}, as for {kept[0].name}. Use gguf:f16.")
    warnings = [
        f"{old} needs rows in multiples of {GGML_TYPES[old].block_size}, so {some_of(names)}, with rows of {length}, "
        f"fell back to {new}."
        for (old, new, length), names in fallbacks.items()
    ]
    return {name: TensorInfo(types[name], shape) for name, shape in shapes.items()}, kept, warnings
