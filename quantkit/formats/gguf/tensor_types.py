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
from quantkit.encodings.ggml_fp4 import MXFP4, NVFP4
from quantkit.encodings.ggml_writable import ggml_encoding
from quantkit.formats.base import Request
from quantkit.formats.gguf import mix_rules, mixes
from quantkit.formats.gguf.slots import Assignment, tensor_shapes
from quantkit.formats.patterns import parse_rules, resolve_rules
from quantkit.io.containers.ggml_types import GGML_TYPES, is_quantized
from quantkit.io.containers.gguf import TensorInfo
from quantkit.kernels.iq import IQ_TYPES

# The types that a search tries. Where rows divide into 256s, those of small blocks are no better at any size.
_SUPER_BLOCKS = *IQ_TYPES, "Q2_K", "Q3_K", "IQ4_XS", "Q4_K", "Q5_K", "Q6_K", "Q8_0"
_SMALL_BLOCKS = "IQ4_NL", "Q4_1", "Q5_0", "Q5_1", "Q8_0"


def model_traits(
    architecture: Architecture, description: Description, assigned: Assignment, imatrix: bool
) -> mix_rules.Traits:
    keys = {key: value.data for key, value in description.keys.items()}
    counts = (keys.get(f"attention.{key}", architecture.heads) for key in ("head_count", "head_count_kv"))
    heads, kv_heads = (each[0] if isinstance(each, list) else each for each in counts)  # of the first layer
    gqa, experts = heads // kv_heads if kv_heads else 0, keys.get("expert_count", 0)
    like_70b = architecture.name == "qwen2" or (architecture.name == "llama" and gqa > 1 and not experts)
    tied = all(slot.tensor != OUTPUT for slot in assigned.slots)
    return mix_rules.Traits(keys["block_count"], gqa, experts, like_70b and architecture.layers == 80, tied, imatrix)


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
        names = {name: (name, modules[name]) for name in self.lengths}
        overrides = resolve_rules(parse_rules(request.options_as(mixes.GgufOptions).types), names)
        self.skipped = resolve_rules(((pattern, model_dtype) for pattern in request.skip), names, "--skip")
        precise = dict.fromkeys(self.lengths.keys() & self.precise, "F32")
        self.pinned = precise | {name: type.upper() for name, type in overrides.items()} | self.skipped


def free_units(assigned: Assignment, request: Request, model_dtype: str) -> Iterator[Unit]:
    """Yield a unit for each slot whose type is not pinned, with the types that divide its rows."""
    if request.options_as(mixes.GgufOptions).pure:
        raise UsageError("-o pure gives every matrix one type, so it does not go with --size or --recipe.")
    tensors = _Tensors(assigned, request, model_dtype)
    for slot, weights in assigned.slots.items():
        if names := [name for name in tensor_shapes(slot) if name in tensors.lengths and name not in tensors.pinned]:
            length = gcd(*(tensors.lengths[name] for name in names))
            types = [*(_SMALL_BLOCKS if length % 256 else _SUPER_BLOCKS), "BF16" if model_dtype == "BF16" else "F16"]
            own = _own_type(weights[0])
            is_allowed = own in mixes.TYPES and (own != NVFP4 or slot.tensor in assigned.scalable)
            if is_allowed and is_quantized(own):
                types.append(own)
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
    mix: str, assigned: Assignment, traits: mix_rules.Traits, request: Request, model_dtype: str
) -> tuple[dict[str, TensorInfo], list[Omission], list[str]]:
    """Return each tensor's type and shape, the matrices that stay unquantized, and a warning for each fallback."""
    tensors, base = _Tensors(assigned, request, model_dtype), mixes.MIXES[mix].base
    shapes, lengths = tensors.shapes, tensors.lengths
    own = {slot.tensor: _own_type(weights[0]) for slot, weights in assigned.slots.items()}
    allowed = lengths.keys() & assigned.scalable if base == NVFP4 else lengths.keys()
    # A source in FP4 has chosen its tensors already.
    in_fp4 = {name for name in own if own[name] == base} or {name for name in lengths if name.startswith("blk.")}
    wanted = mix_rules.mix_types(mix, lengths, traits, in_fp4 & allowed)
    if request.options_as(mixes.GgufOptions).pure:
        wanted |= dict.fromkeys(allowed, base)
    wanted |= _chosen_types(request) | tensors.pinned
    if unscaled := [name for name, type in wanted.items() if type == NVFP4 and name not in assigned.scalable]:
        raise CheckpointError(
            f"NVFP4 needs a scale for the whole tensor, which llama.cpp does not apply to {some_of(unscaled)}. "
            "Choose another type there, such as iq4_nl."
        )

    types = {name: mixes.INDICES if mixes.is_index_table(name) else "F32" for name in shapes}
    fallbacks, kept = defaultdict(list), []
    for name, length in lengths.items():
        types[name] = mix_rules.type_with_fallback(wanted[name], length)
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
    warnings += _fp4_warnings(mix, own, types)
    return {name: TensorInfo(types[name], shape) for name, shape in shapes.items()}, kept, warnings


def _own_type(weight: Weight) -> str:
    """Return the name of the weight's encoding, which is that of a ggml type if one holds the same values."""
    label = weight.encoding.label.upper()
    return next((type for type in (MXFP4, NVFP4) if label.startswith(type)), label)


def _fp4_warnings(mix: str, own: dict[str, str], types: dict[str, str]) -> Iterator[str]:
    if mix == "mxfp4_moe" and MXFP4 not in types.values():
        yield "No tensor becomes MXFP4, which this mix gives to routed experts only. gguf:mxfp4 is for dense models."
    for fp4 in (MXFP4, NVFP4):
        rounded = (name for name, type in own.items() if type == fp4 and is_quantized(types.get(name, "F32")))
        if changed := [name for name in rounded if types[name] != fp4]:
            exact = "mxfp4_moe" if fp4 == MXFP4 and all("_exps." in name for name in changed) else fp4.lower()
            hint = "" if mix == exact else f" gguf:{exact} keeps such values exactly."
            yield f"The source has {some_of(changed)} in {fp4}, which this output rounds again.{hint}"
