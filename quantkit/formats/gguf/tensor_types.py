"""Choose each tensor's type: the mix or the recipe, then the overrides, then fallbacks where blocks do not fit."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from math import gcd, prod

from quantkit.architectures.gguf.architecture import Architecture
from quantkit.architectures.roles import Role, role_of
from quantkit.architectures.settings import Description
from quantkit.architectures.slots import OUTPUT
from quantkit.core.checkpoint import Omission, Weight
from quantkit.core.errors import CheckpointError, UsageError
from quantkit.core.names import some_of
from quantkit.core.stored_tensor import Shape
from quantkit.core.units import Candidate, Unit, up_to_exact
from quantkit.encodings.dense import Dense
from quantkit.encodings.ggml_mxfp4 import MXFP4, ggml_encoding
from quantkit.formats.base import Request
from quantkit.formats.gguf import mixes
from quantkit.formats.gguf.slots import Assignment, tensor_shapes
from quantkit.formats.patterns import compile_pattern
from quantkit.io.containers.ggml_types import GGML_TYPES, is_quantized
from quantkit.io.containers.gguf import TensorInfo

# The types that a search tries. Where rows divide into 256s, those of small blocks are no better at any size.
_SUPER_BLOCKS = "Q2_K", "Q3_K", "IQ4_XS", "Q4_K", "Q5_K", "Q6_K", "Q8_0"
_SMALL_BLOCKS = "IQ4_NL", "Q4_1", "Q5_0", "Q5_1", "Q8_0"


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


class _Tensors:
    """The shapes of a file's tensors, and the types that hold whatever the mix."""

    def __init__(self, assigned: Assignment, request: Request, model_dtype: str) -> None:
        self.shapes: dict[str, Shape] = {}
        self.precise: list[str] = []
        """The tensors that the model keeps in float32 on purpose."""
        modules = {}
        for slot, (first, *_) in assigned.slots.items():
            for name, shape in tensor_shapes(slot).items():
                self.shapes[name], modules[name] = shape, first.module
                if model_dtype != "F32" and first.encoding.value_dtype == "F32" and role_of(first) == Role.STATE:
                    self.precise.append(name)
        self.lengths = {name: s[-1] for name, s in self.shapes.items() if not mixes.is_always_f32(name, len(s))}
        """The row length of each tensor that can be quantized."""
        self.pinned = dict.fromkeys(self.lengths.keys() & self.precise, "F32")
        self.skipped: set[str] = set()
        skips = ((pattern, None) for pattern in request.skip)
        for pattern, type in (*request.options_as(mixes.GgufOptions).overrides, *skips):
            search = compile_pattern(pattern).search
            if not (matched := [name for name in self.lengths if search(name) or search(modules[name])]):
                names_head = search(OUTPUT) or search("lm_head")
                hint = " The head is tied: name token_embd." if OUTPUT not in self.shapes and names_head else ""
                raise CheckpointError(
                    f"{pattern!r} matches no tensor that can be quantized, by its GGUF name (blk.0.attn_v) or its "
                    f"module's (model.layers.0.self_attn.v_proj).{hint}"
                )
            self.pinned |= dict.fromkeys(matched, type or model_dtype)
            self.skipped.update(() if type else matched)


def free_units(assigned: Assignment, request: Request, model_dtype: str) -> Iterator[Unit]:
    """Yield a unit for each slot whose type is not pinned, with the types that divide its rows."""
    if request.options_as(mixes.GgufOptions).pure:
        raise UsageError("-o pure gives every matrix one type, so it does not go with --size or --recipe.")
    tensors = _Tensors(assigned, request, model_dtype)
    for slot, weights in assigned.slots.items():
        if names := [name for name in tensor_shapes(slot) if name in tensors.lengths and name not in tensors.pinned]:
            length = gcd(*(tensors.lengths[name] for name in names))
            types = [*(_SMALL_BLOCKS if length % 256 else _SUPER_BLOCKS), "BF16" if model_dtype == "BF16" else "F16"]
            own = MXFP4 if _is_mxfp4(weights[0]) else weights[0].encoding.label.upper()
            types += [own] * (own in mixes.TYPES and is_quantized(own))
            candidates = {
                type.lower(): Candidate(
                    ggml_encoding(type) if is_quantized(type) else Dense(type),
                    sum(TensorInfo(type, tensors.shapes[name]).nbytes for name in names),
                    is_exact=type == own or not is_quantized(type),
                )
                for type in types
                if length % GGML_TYPES[type].block_size == 0
            }
            yield Unit(tuple(names), tuple(weights), up_to_exact(candidates))


def nearest_mix(assigned: Assignment, request: Request, model_dtype: str) -> str:
    """Return the mix to label a file of chosen types with: that of the quantized type which most weights have."""
    tensors = _Tensors(assigned, request, model_dtype)
    parameters: Counter[str] = Counter()
    for name, type in (_chosen_types(request) | tensors.pinned).items():
        parameters[type] += prod(tensors.shapes[name])
    return mixes.mix_with_base(max(parameters, key=lambda type: (is_quantized(type), parameters[type])))


def _chosen_types(request: Request) -> dict[str, str]:
    for name, type in request.types.items():
        if type.upper() not in mixes.TYPES:
            raise CheckpointError(
                f"The recipe gives {name} the type {type!r}, and quantkit writes {', '.join(mixes.TYPES).lower()}. "
                "Pin such tensors to one of these with -o types=PATTERN=TYPE."
            )
    return {name: type.upper() for name, type in request.types.items()}


def choose_tensor_types(
    mix: str, assigned: Assignment, traits: mixes.Traits, request: Request, model_dtype: str
) -> tuple[dict[str, TensorInfo], list[Omission], list[str]]:
    """Return each tensor's type and shape, the matrices that stay unquantized, and a warning for each fallback."""
    tensors, base = _Tensors(assigned, request, model_dtype), mixes.MIXES[mix].base
    shapes, lengths, is_pure = tensors.shapes, tensors.lengths, request.options_as(mixes.GgufOptions).pure
    wanted = dict.fromkeys(lengths, base) if is_pure else mixes.mix_types(mix, lengths, traits)
    wanted |= _chosen_types(request) | tensors.pinned

    types = {name: mixes.INDICES if mixes.is_index_table(name) else "F32" for name in shapes}
    fallbacks, kept = defaultdict(list), []
    for name, length in lengths.items():
        types[name] = mixes.type_with_fallback(wanted[name], length)
        if types[name] != wanted[name]:
            fallbacks[wanted[name], types[name], length].append(name)
        if is_quantized(base) and not is_quantized(types[name]) and name not in tensors.precise:
            reason = "set by -o types" if name in tensors.pinned else "chosen by --size or --recipe"
            reason = "its rows do not divide into blocks" if types[name] != wanted[name] else reason
            kept.append(Omission(name, "matched by --skip" if name in tensors.skipped else reason))
    if is_quantized(base) and len(kept) == len(lengths):
        raise CheckpointError(f"Nothing would be quantized: {kept[0].reason}, as for {kept[0].name}. Use gguf:f16.")
    warnings = [
        f"{old} needs rows in multiples of {GGML_TYPES[old].block_size}, so {some_of(names)}, with rows of {length}, "
        f"fell back to {new}."
        for (old, new, length), names in fallbacks.items()
    ]
    warnings += _mxfp4_warnings(base, assigned, types)
    return {name: TensorInfo(types[name], shape) for name, shape in shapes.items()}, kept, warnings


def _is_mxfp4(weight: Weight) -> bool:
    return weight.encoding.label.startswith("mxfp4")


def _mxfp4_warnings(base: str, assigned: Assignment, types: dict[str, str]) -> Iterator[str]:
    experts = {slot.tensor: weights[0] for slot, weights in assigned.slots.items() if "_exps.weight" in slot.tensor}
    if base == MXFP4 and MXFP4 not in types.values():
        yield "No tensor becomes MXFP4, which this mix gives to routed experts only."
    native = (types.get(name) for name, weight in experts.items() if _is_mxfp4(weight))
    if is_quantized(base) and set(native) - {MXFP4}:
        yield "The source's experts are MXFP4. gguf:mxfp4_moe keeps their values exactly, at 4.25 bits each."
