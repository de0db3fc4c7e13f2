"""Find the stored weights behind the parameters that an adapter names.

An adapter has the names of the transformers class that it was trained in. Usually those are the stored names but for a
prefix. transformers takes seconds to import, so it is asked only about the others, and about ties and stacked experts.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from quantkit.architectures.config import model_type
from quantkit.core.checkpoint import Checkpoint
from quantkit.core.errors import CheckpointError
from quantkit.core.names import without_wrappers
from quantkit.io.adapter import MERGE_WITH_PEFT, adapter_refusal

if TYPE_CHECKING:
    from quantkit.architectures.reference.names import NameMap
    from quantkit.runner.views import View

_CONV1D_NAMES = "c_attn", "q_attn", "c_proj", "c_fc"
_NESTED = ".base_layer"


class Place(NamedTuple):
    """The stored weights that make one matrix of a parameter, joined by their rows."""

    names: tuple[str, ...]
    is_transposed: bool = False
    is_interleaved: bool = False


class _Names:
    def __init__(self, names: Iterable[str]) -> None:
        self._by_core: dict[str, list[str]] = defaultdict(list)
        for name in names:
            self._by_core[without_wrappers(name)].append(name)

    def find(self, name: str) -> str | None:
        """Return the name itself, or else the only one that differs from it in the classes' prefixes alone."""
        found = self._by_core.get(without_wrappers(name), [])
        return name if name in found else found[0] if len(found) == 1 else None


class Parameters:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._stored = checkpoint, _Names(checkpoint.weights)

    def stored_name(self, name: str, ask_transformers: bool = True) -> str | None:
        """Return the name of the weight that is this whole parameter, or that a tied one would be stored under."""
        if (found := self._stored.find(name)) or not ask_transformers:
            return found
        return self._stored_by_key.get(self._key(name))

    def places(self, name: str) -> list[Place]:
        """Return one place for a matrix, and one for each expert of a stack."""
        weights, stored = self._checkpoint.weights, self.stored_name(name)
        if stored and (stored not in weights or len(weights[stored].shape) == 2):
            return [Place((stored,))]
        view = self._views.get(self._key(name)) if self._names else None
        if view is None:
            raise no_match_error(name)
        from quantkit.runner.views import Computed, Matrix

        if isinstance(view, Computed) or any(each != weights[each.name] for each in view.weights):
            fault = "is adapted, and is not a linear layer's matrix as the checkpoint stores it"
            raise adapter_refusal(name, fault, MERGE_WITH_PEFT)
        matrices = [view] if isinstance(view, Matrix) else view.matrices
        return [Place(tuple(each.name for each in matrix.weights), *matrix[1:]) for matrix in matrices]

    def untouched(self, stored: list[str], changed: Iterable[str]) -> list[str]:
        """Return those stored names that transformers' model loads into a parameter that is not among `changed`."""
        if not stored or not self._names:
            return [name for name in stored if name in self._checkpoint.weights]
        keys = {"", *map(self._key, changed)}
        return [name for name in stored if self._key(name) not in keys]

    def targeted_parameter(self, module: str, targets: list[str]) -> str | None:
        """Return the parameter of `target_parameters` that the factors under `module` belong to, if any.

        PEFT wraps the module once for each, in the module's order. Each inner wrapper is the next one's `base_layer`.
        """
        depth, module = module.count(_NESTED), module.replace(_NESTED, "")
        own = [
            leaf for leaf in self._leaves.get(without_wrappers(module), ()) if _is_listed(f"{module}.{leaf}", targets)
        ]
        return f"{module}.{own[-1 - depth]}" if depth < len(own) else None

    def is_transposed(self, name: str, by_default: bool) -> bool:
        """Whether the parameter's module says that its matrices are [in, out], as GPT-2's and gpt-oss's do."""
        if not (key := self._key(name)) or not self._names:
            return by_default
        module = self._names.model.get_submodule(key.rpartition(".")[0])
        return type(module).__name__ == "Conv1D" or bool(getattr(module, "is_transposed", False))

    def ties(self) -> Iterator[tuple[str, str]]:
        """Yield the stored names of each tied parameter and of the one that it is tied to."""
        if not self._names:
            fault = "ties its head to the embedding, and transformers does not define that model"
            raise adapter_refusal("The base", fault, MERGE_WITH_PEFT)
        for target, source in self._names.model.all_tied_weights_keys.items():
            yield self._stored_by_key[target], self._stored_by_key[source]

    @cached_property
    def _names(self) -> NameMap | None:
        from quantkit.architectures.reference.meta_model import build_meta_model, model_classes
        from quantkit.architectures.reference.names import NameMap

        config = self._checkpoint.config
        classes = model_classes(config) if model_type(config) else []
        return NameMap(build_meta_model(config, classes[0])) if classes else None

    @cached_property
    def _keys(self) -> _Names:
        return _Names(self._names.state if self._names else ())

    def _key(self, name: str) -> str:
        """Return the parameter's name in transformers' model, or "" if it has none."""
        return self._keys.find(name) or (self._names and self._keys.find(self._names.in_memory(name)[0])) or ""

    @cached_property
    def _stored_by_key(self) -> dict[str, str]:
        if not (names := self._names):
            return {}
        tied = {key: names.saved(key)[0][0] for pair in names.model.all_tied_weights_keys.items() for key in pair}
        loaded = ((name, *names.in_memory(name)) for name in self._checkpoint.weights)
        return tied | {key: name for name, key, converter in loaded if not converter}

    @cached_property
    def _leaves(self) -> dict[str, list[str]]:
        leaves = defaultdict(list)
        for key in self._names.state if self._names else ():
            module, _, leaf = key.rpartition(".")
            leaves[without_wrappers(module)].append(leaf)
        return leaves

    @cached_property
    def _views(self) -> dict[str, View]:
        from quantkit.runner.views import match_weights

        assert self._names
        return match_weights(self._names.model, self._checkpoint, optional=self._names.state)[0]


def _is_listed(name: str, targets: list[str]) -> bool:
    return any(f".{name}".endswith(f".{target}") for target in targets)


def may_be_conv1d(name: str) -> bool:
    return name.removesuffix(".weight").endswith(_CONV1D_NAMES)


def no_match_error(name: str) -> CheckpointError:
    fault = "is changed by the adapter, and the base has no such weight"
    return adapter_refusal(name, fault, "Name the model that the adapter was trained on as SRC, and give --lora.")
