"""Give tensors the names that loaders expect."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from quantkit.architectures.experts import STACKINGS
from quantkit.architectures.reference import compare_with_transformers
from quantkit.architectures.side_files import has_own_code
from quantkit.core.checkpoint import Checkpoint, InputScale, Weight
from quantkit.core.names import find_wrapper, unwrapped


def strip_wrappers(checkpoint: Checkpoint) -> Checkpoint:
    """Remove what torch.compile, DDP, FSDP, PEFT and TRL add to the names of the model that they wrap."""
    while wrapper := find_wrapper(checkpoint.weights):
        renames = {name: unwrapped(name, wrapper) for name in checkpoint.weights}
        if len(set(renames.values())) < len(renames):
            break
        line = f"Removed {wrapper!r} from the tensors' names: a training wrapper added it."
        checkpoint = _renamed(checkpoint, renames, line)
    return checkpoint


def strip_stray_prefixes(checkpoint: Checkpoint) -> Checkpoint:
    found = compare_with_transformers(checkpoint)
    if not (found and found.shortened):
        return checkpoint
    old, new = next(iter(found.shortened.items()))
    if has_own_code(checkpoint) and {*old.split(".")} != {*new.split(".")}:
        return checkpoint  # that code may hold the model under this prefix; only a repeated one is surely a mistake
    line = f"Removed a prefix that no loader expects from {len(found.shortened):,} names: {old} is now {new}."
    return _renamed(checkpoint, found.shortened, line)


def restore_saved_names(checkpoint: Checkpoint) -> Checkpoint:
    """Rename a raw `state_dict()` of transformers 5 as `save_pretrained` would, with one tensor for each expert."""
    found = compare_with_transformers(checkpoint)
    if not (found and found.saved_names and all(found.saved_names.values())):
        return checkpoint
    stacks = {name: saved for name, saved in found.saved_names.items() if "*" in saved[0]}
    renames = {name: saved[0] for name, saved in found.saved_names.items() if name not in stacks}
    old, new = next((old, saved[0]) for old, saved in (stacks | found.saved_names).items() if saved != [old])
    line = f"The tensors had transformers' in-memory names. They now have their names on disk: {old} is {new}."
    checkpoint = _renamed(checkpoint, renames, line)
    weights = dict(checkpoint.weights)
    for name, saved in stacks.items():
        weights.update((expert.name, expert) for expert in _split(weights.pop(name), saved))
    return replace(checkpoint, weights=weights)


def _split(stack: Weight, patterns: list[str]) -> Iterator[Weight]:
    names = [pattern.replace("*", str(expert)) for expert in range(stack.shape[0]) for pattern in patterns]
    matrices = STACKINGS["plain"][0].split("", stack) if len(patterns) > 1 else map(stack.at, range(stack.shape[0]))
    return (matrix._replace(name=name) for matrix, name in zip(matrices, names, strict=True))


def _renamed(checkpoint: Checkpoint, renames: Mapping[str, str], line: str) -> Checkpoint:
    """Rename weights, and with them the static scales of their modules and of the attention around those."""
    modules = {old.rsplit(".", depth)[0]: new.rsplit(".", depth)[0] for old, new in renames.items() for depth in (1, 2)}

    def moved(name: str) -> str:
        module, _, leaf = name.rpartition(".")
        return f"{modules.get(module, module)}.{leaf}"

    weights = (weight._replace(name=renames.get(name, name)) for name, weight in checkpoint.weights.items())
    return replace(
        checkpoint,
        weights={weight.name: weight for weight in weights},
        input_scales={
            modules.get(module, module): InputScale(moved(scale.name), scale.tensor)
            for module, scale in checkpoint.input_scales.items()
        },
        module_activations={modules.get(name, name): each for name, each in checkpoint.module_activations.items()},
        kv_scales={moved(name): scale for name, scale in checkpoint.kv_scales.items()},
        warnings=[*checkpoint.warnings, line],
    )
