"""Choose each tensor's type: apply the mix, then the user's overrides, then fallbacks where blocks do not fit."""

from collections import defaultdict
from collections.abc import Iterator

from quantkit.architectures.gguf.architecture import Architecture
from quantkit.architectures.roles import Role, role_of
from quantkit.architectures.settings import Description
from quantkit.architectures.slots import OUTPUT
from quantkit.core.checkpoint import Omission
from quantkit.core.errors import CheckpointError
from quantkit.core.names import some_of
from quantkit.encodings.ggml_mxfp4 import MXFP4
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
    heads, kv_heads = (_of_first_layer(keys.get(f"attention.{key}", heads)) for key in ("head_count", "head_count_kv"))
    gqa, experts = heads // kv_heads if kv_heads else 0, keys.get("expert_count", 0)
    like_70b = architecture.name == "qwen2" or (architecture.name == "llama" and gqa > 1 and not experts)
    tied = all(slot.tensor != OUTPUT for slot in assigned.slots)
    return mixes.Traits(keys["block_count"], gqa, experts, like_70b and architecture.layers == 80, tied, imatrix)


def _of_first_layer(count: int | list[int]) -> int:
    return count[0] if isinstance(count, list) else count


def choose_tensor_types(
    mix: str, assigned: Assignment, traits: mixes.Traits, request: Request, model_dtype: str
) -> tuple[dict[str, TensorInfo], list[Omission], list[str]]:
    """Return each tensor's type and shape, the matrices that stay unquantized, and a warning for each fallback."""
    options = request.options_as(mixes.GgufOptions)
    shapes, modules, precise = {}, {}, []
    for slot, weights in assigned.slots.items():
        for name, shape in tensor_shapes(slot).items():
            shapes[name], modules[name] = shape, weights[0].module
            if model_dtype != "F32" and weights[0].encoding.value_dtype == "F32" and role_of(weights[0]) == Role.STATE:
                precise.append(name)
    lengths = {name: shape[-1] for name, shape in shapes.items() if not mixes.is_always_f32(name, len(shape))}
    base = mixes.MIXES[mix].base
    wanted = dict.fromkeys(lengths, base) if options.pure else mixes.mix_types(mix, lengths, traits)
    wanted |= dict.fromkeys(wanted.keys() & precise, "F32")  # the model keeps these in float32 on purpose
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

    types = {name: mixes.INDICES if mixes.is_index_table(name) else "F32" for name in shapes}
    fallbacks, kept = defaultdict(list), []
    for name, length in lengths.items():
        types[name] = mixes.type_with_fallback(wanted[name], length)
        if types[name] != wanted[name]:
            fallbacks[wanted[name], types[name], length].append(name)
        if is_quantized(base) and not is_quantized(types[name]) and name not in precise:
            reason = "its rows do not divide into blocks" if types[name] != wanted[name] else "set by -o types"
            kept.append(Omission(name, "matched by --skip" if name in skipped else reason))
    if is_quantized(base) and len(kept) == len(lengths):
        raise CheckpointError(f"Nothing would be quantized: {kept[0].reason}, as for {kept[0].name}. Use gguf:f16.")
    warnings = [
        f"{old} needs rows in multiples of {GGML_TYPES[old].block_size}, so {some_of(names)}, with rows of {length}, "
        f"fell back to {new}."
        for (old, new, length), names in fallbacks.items()
    ]
    warnings += _mxfp4_warnings(base, assigned, types)
    return {name: TensorInfo(types[name], shape) for name, shape in shapes.items()}, kept, warnings


def _mxfp4_warnings(base: str, assigned: Assignment, types: dict[str, str]) -> Iterator[str]:
    experts = {slot.tensor: weights[0] for slot, weights in assigned.slots.items() if "_exps.weight" in slot.tensor}
    if base == MXFP4 and MXFP4 not in types.values():
        yield "No tensor becomes MXFP4, which this mix gives to routed experts only."
    native = (types.get(name) for name, weight in experts.items() if weight.encoding.label.startswith("mxfp4"))
    if is_quantized(base) and set(native) - {MXFP4}:
        yield "The source's experts are MXFP4. gguf:mxfp4_moe keeps their values exactly, at 4.25 bits each."
