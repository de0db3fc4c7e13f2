"""Which of a checkpoint's weights make each parameter of a model, by transformers' own tables of names."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

from torch import Tensor
from transformers import PreTrainedModel
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from quantkit.architectures.experts import DOWN, GATE_UP
from quantkit.architectures.family import family_of
from quantkit.architectures.roles import Role, role_of, tower_of
from quantkit.core.checkpoint import Checkpoint, Weight
from quantkit.core.errors import CheckpointError
from quantkit.core.names import natural_key, some_of
from quantkit.core.stored_tensor import Shape
from quantkit.runner.views import Computed, Decode, Matrix, Stack, View, view_of

_EXPERT = re.compile(r"(.+\.experts)\.\d+\.(gate_proj|up_proj|down_proj)\.weight")
_OLD_BUFFERS = (r"rotary_emb\.inv_freq", r"\.(attn|attention)\.(masked_)?bias$")

Sources = dict[str, list[Weight]]
"""The weights that matched each of a converter's patterns."""


class Matching(NamedTuple):
    views: dict[str, View]
    """By the model's name for the parameter. Those of a tower that text never reaches may be absent."""
    unused: list[str]


def match_weights(model: PreTrainedModel, checkpoint: Checkpoint) -> Matching:
    state = model.state_dict()
    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}

    views: dict[str, View] = {}
    converted: dict[str, Sources] = defaultdict(lambda: defaultdict(list))
    experts: dict[str, Sources] = defaultdict(lambda: defaultdict(list))
    unused = []
    prefix = model.base_model_prefix
    for name in sorted(checkpoint.weights, key=natural_key):
        weight = checkpoint.weights[name]
        key, pattern = loading.rename_source_key(name, renamings, converters, prefix, state)
        if key not in state and name in state:
            key, pattern = name, None
        if key in state and pattern:
            converted[key][pattern].append(weight)
        elif key in state:
            views[key] = _as_stored(weight)
        elif (expert := _EXPERT.fullmatch(key)) and (stack := _stack_name(expert, prefix, state)):
            experts[stack][expert[2]].append(weight)
        else:
            unused.append(name)

    for key, sources in converted.items():
        views.update(_convert(model, by_pattern[next(iter(sources))], key, sources, state))
    for key, sources in experts.items():  # apart on disk, in a family that transformers expects stacked
        owner = model.get_submodule(key.rpartition(".")[0])
        flipped = getattr(owner, "is_transposed", family_of(checkpoint.config).stacks == "transposed")
        views[key] = _stack(key, [sources[leaf] for leaf in sorted(sources)], flipped)
    for first, second in model.all_tied_weights_keys.items():
        if view := views.get(first) or views.get(second):
            views.setdefault(first, view)
            views.setdefault(second, view)
    _check(model, views, state)
    ignored = [*_OLD_BUFFERS, *(model._keys_to_ignore_on_load_unexpected or ())]
    return Matching(views, [name for name in _without(unused, ignored) if not tower_of(name)])


def _as_stored(weight: Weight) -> View:
    return view_of(weight, stacked=weight.encoding.quantized or role_of(weight) == Role.EXPERT)


def _without(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    return [name for name in names if not any(re.search(pattern, name) for pattern in patterns)]


def _stack_name(expert: re.Match[str], prefix: str, state: Mapping[str, Tensor]) -> str | None:
    name = f"{expert[1]}.{DOWN if expert[2] == DOWN else GATE_UP}"
    return next((each for each in (name, f"{prefix}.{name}", name.removeprefix(f"{prefix}.")) if each in state), None)


def _stack(key: str, projections: list[list[Weight]], flipped: bool) -> Stack:
    """From each projection's weights for experts 0, 1, 2 and so on."""
    if len({len(each) for each in projections}) > 1 or any(len({w.shape for w in each}) > 1 for each in projections):
        raise CheckpointError(f"{key} lacks some experts, or they differ in shape. Fetch the model again.")
    return Stack(tuple(Matrix(weights, flipped) for weights in zip(*projections, strict=True)))


def _convert(
    model: PreTrainedModel, converter: loading.WeightConverter, key: str, sources: Sources, state: Mapping[str, Tensor]
) -> dict[str, View]:
    """A view for each parameter that the converter makes. Where it must, the converter runs on decoded values."""
    ordered = [sources[pattern] for pattern in converter.source_patterns if pattern in sources]
    weights = tuple(weight for each in ordered for weight in each)
    names = [key.replace(converter.target_patterns[0], pattern) for pattern in converter.target_patterns]
    shapes = {name: tuple(state[name].shape) for name in names if name in state}
    if views := _rearranged(converter.operations, ordered, shapes):
        return dict(zip(shapes, views, strict=True))

    def run(target: str, decode: Decode) -> Tensor:
        for pattern, matched in sources.items():
            for weight in matched:
                converter.add_tensor(key, weight.name, pattern, partial(decode, weight))  # type: ignore[arg-type]
        result = converter.convert(key, model=model, config=model.config)[target]
        return result[0] if isinstance(result, list) else result  # type: ignore[no-any-return]

    return {name: Computed(weights, shape, partial(run, name)) for name, shape in shapes.items()}


def _rearranged(
    operations: Sequence[loading.ConversionOps], sources: list[list[Weight]], shapes: dict[str, Shape]
) -> Sequence[View] | None:
    """Stacking, joining, splitting and transposing leave the stored numbers as they are."""
    weights = tuple(weight for each in sources for weight in each)
    steps = [(type(step), getattr(step, "dim", None)) for step in operations]
    key, shape = next(iter(shapes.items()))
    if all(len(weight.shape) == 2 for weight in weights):
        if steps in ([(loading.MergeModulelist, 0)], [(loading.MergeModulelist, 0), (loading.Concatenate, 1)]):
            return [_stack(key, sources, flipped=False)]
        if steps == [(loading.Concatenate, 0)]:
            return [Matrix(weights)]
        if [(kind.__name__, dim) for kind, dim in steps] in ([("Chunk", 0)], [("Split", 0)]):  # 5.17 has no Split
            edges = [0, *accumulate(shape[0] for shape in shapes.values())]
            alignment = weights[0].encoding.row_alignment(weights[0].matrix_shape)
            if edges[-1] == weights[0].shape[0] and not any(edge % alignment for edge in edges[:-1]):
                return [Matrix((weights[0].rows(*bounds),)) for bounds in pairwise(edges)]
    view, [step, *others] = _as_stored(weights[0]), operations
    if isinstance(step, loading.Transpose) and not others and not isinstance(view, Computed):
        rank = len(view.shape)
        if {step.dim0 % rank, step.dim1 % rank} == {rank - 2, rank - 1}:
            return [view if step.check_dims and view.shape == shape else view.transposed()]
    return None


def _check(model: PreTrainedModel, views: dict[str, View], state: Mapping[str, Tensor]) -> None:
    """transformers would fill what is missing with random numbers."""
    architecture = type(model).__name__
    for key in [key for key, view in views.items() if view.shape != state[key].shape]:
        view = views.pop(key)
        if not tower_of(key):
            raise CheckpointError(
                f"{view.weights[0].name} makes a parameter of {list(view.shape)}, but config.json gives "
                f"{architecture} one of {list(state[key].shape)}. Check that both come from one model."
            )
    absent = [key for key in state if key not in views and not tower_of(key)]
    if missing := _without(absent, model._keys_to_ignore_on_load_missing or ()):
        raise CheckpointError(
            f"{architecture} needs {some_of(missing)}, which the checkpoint lacks. Name a whole model that "
            "generates text."
        )
