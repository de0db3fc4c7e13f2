"""The type of each tensor: the mix's, then the user's, then a fallback where the rows do not divide."""

from collections import defaultdict
from typing import NamedTuple

from quantkit.architectures.gguf.architecture import OUTPUT, Architecture
from quantkit.architectures.gguf.settings import Description
from quantkit.core.checkpoint import Omission
from quantkit.core.errors import CheckpointError
from quantkit.core.names import some_of
from quantkit.formats.gguf import mixes
from quantkit.formats.gguf.gathering import Gathered
from quantkit.formats.gguf.options import GgufOptions
from quantkit.formats.gguf.placement import tensors_of
from quantkit.formats.patterns import compile_pattern
from quantkit.io.containers.ggml_types import GGML_TYPES, is_quantized


class Choices(NamedTuple):
    types: dict[str, str]
    kept: list[Omission]
    warnings: list[str]


def traits_of(architecture: Architecture, description: Description, gathered: Gathered, imatrix: bool) -> mixes.Traits:
    heads = architecture.heads
    keys = {key: value.data for key, value in description.keys.items()}
    grouping, experts = heads // keys.get("attention.head_count_kv", heads), keys.get("expert_count", 0)
    large = architecture.name == "qwen2" or (architecture.name == "llama" and grouping > 1 and not experts)
    tied = all(slot.tensor != OUTPUT for slot in gathered.slots)
    return mixes.Traits(architecture.layers, grouping, experts, large and architecture.layers == 80, tied, imatrix)


def choose(
    mix: str, gathered: Gathered, traits: mixes.Traits, options: GgufOptions, skip: tuple[str, ...], model_dtype: str
) -> Choices:
    shapes, modules = {}, {}
    for slot, weights in gathered.slots.items():
        for name, shape in tensors_of(slot).items():
            shapes[name], modules[name] = shape, weights[0].module
    lengths = {name: shape[-1] for name, shape in shapes.items() if not mixes.is_always_f32(name, len(shape))}
    base = mixes.MIXES[mix].base
    wanted = dict.fromkeys(lengths, base) if options.pure else mixes.choose_types(mix, lengths, traits)
    skipped: set[str] = set()
    for pattern, type in (*options.overrides, *((pattern, None) for pattern in skip)):
        search = compile_pattern(pattern).search
        if not (matched := [name for name in lengths if search(name) or search(modules[name])]):
            tied = (
                " The head is tied: name token_embd." if traits.tied and (search(OUTPUT) or search("lm_head")) else ""
            )
            raise CheckpointError(
                f"{pattern!r} matches no tensor that can be quantized, by its GGUF name (blk.0.attn_v) or its "
                f"module's (model.layers.0.self_attn.v_proj).{tied}"
            )
        wanted |= dict.fromkeys(matched, type or model_dtype)
        skipped.update(() if type else matched)

    types, fallbacks, kept = dict.fromkeys(shapes, "F32"), defaultdict(list), []
    for name, length in lengths.items():
        types[name] = mixes.fitting_type(wanted[name], length)
        if types[name] != wanted[name]:
            fallbacks[wanted[name], types[name], length].append(name)
        if is_quantized(base) and not is_quantized(types[name]):
            why = "its rows do not divide into blocks" if types[name] != wanted[name] else "set by -o types"
            kept.append(Omission(name, "matched by --skip" if name in skipped else why))
    if is_quantized(base) and len(kept) == len(lengths):
        raise CheckpointError(f"Nothing would be quantized: {kept[0].reason}, as for {kept[0].name}. Use gguf:f16.")
    warnings = [
        f"{old} needs rows in multiples of {GGML_TYPES[old].block_size}, so {some_of(names)}, with rows of {length}, "
        f"fell back to {new}."
        for (old, new, length), names in fallbacks.items()
    ]
    return Choices(types, kept, warnings)
