"""Load a checkpoint's names and shapes into the meta model, as `from_pretrained` would load its tensors."""

import re
from collections import defaultdict
from collections.abc import Iterator
from copy import deepcopy
from functools import partial
from itertools import chain

import torch
from transformers import PreTrainedModel

from quantkit.architectures.reference import repairs
from quantkit.architectures.reference.comparison import TOWER, Comparison, ShapeMismatch, Shapes
from quantkit.architectures.reference.meta_model import build_meta_model, model_classes, wrap_errors
from quantkit.architectures.reference.names import OLD_BUFFERS, NameMap, without_matches
from quantkit.architectures.registry import quirks_of, stacking_of
from quantkit.architectures.roles import mtp_tensors, tower_of
from quantkit.core.checkpoint import Json
from quantkit.core.errors import CheckpointError
from quantkit.core.names import natural_key, without_indices

_NUMBER = re.compile(r"\.\d+\.")
# Published checkpoints often lack these, which serve only in training, or for an output that few callers use.
_NOT_NEEDED = (r"masked_spec_embed$", r"num_batches_tracked$", r"^(encoder\.)?pooler\.")


def compare(config: Json, shapes: Shapes) -> Comparison | None:
    """Compare with each class that could load this config, and return the best fit."""
    found = []
    for class_name in model_classes(config):
        try:
            model = build_meta_model(config, class_name)
            with wrap_errors(f"transformers cannot match the tensors with {class_name}"):
                found.append(_Matcher(model, config, shapes).compare())
        except CheckpointError as error:
            if not isinstance(error.__cause__, ImportError):
                found.append(Comparison(class_name, rejection=str(error)))
        if found and not any(_distance(found[-1])):
            break
    return min(found, key=_distance, default=None)


def _distance(found: Comparison) -> tuple[bool, int, int]:
    return bool(found.rejection), len(found.unexpected + found.foreign), len(found.missing) + len(found.mismatched)


class _Matcher:
    def __init__(self, model: PreTrainedModel, config: Json, shapes: Shapes) -> None:
        self.model, self.config, self.shapes = model, config, shapes
        self.names = NameMap(model)
        self.state = self.names.state
        self.result = Comparison(type(model).__name__)
        self.filled: dict[str, list[str]] = {}
        """The stored tensors that fill each parameter."""
        self.converted: set[str] = set()

    def compare(self) -> Comparison:
        unused = self._load()
        result = self.result
        absent = self._absent_parameters()
        result.missing = list(dict.fromkeys(self._missing_names(absent)))
        self._classify_unused(unused)
        self._describe_linears()
        result.shortened = repairs.shortened_names(self.names, unused, absent, self.filled)
        if not (result.missing or result.mismatched):
            direct = {stored[0]: key for key, stored in self.filled.items() if key not in self.converted}
            result.saved_names = repairs.saved_names(self.names, direct, quirks_of(self.config).ships_stacks)
        return result

    def _load(self) -> dict[str, str]:
        """Fill the parameters. Return the tensors that have no place, each with its name after renaming."""
        unused: dict[str, str] = {}
        merged: dict[str, list[tuple[str, str]]] = defaultdict(list)
        experts: dict[str, list[str]] = defaultdict(list)
        only_engines_merge, stacking = quirks_of(self.config).stacks, stacking_of(self.config)
        for name in sorted(self.shapes, key=natural_key):
            key, pattern = self.names.in_memory(name)
            if key in self.state and pattern:
                merged[key].append((name, pattern))
            elif key in self.state and key not in self.filled:
                self._fill(key, [name], self.shapes[name])
            elif only_engines_merge and (stack := self.names.stack_for(name, stacking)):
                experts[stack[0]].append(name)
            else:
                unused[name] = key
        for key, sources in merged.items():
            self._convert(key, sources)
        for key, stored in experts.items():
            self._stack(key, stored)
        return unused

    def _fill(self, key: str, stored: list[str], shape: tuple[int, ...] | None) -> None:
        self.filled[key] = stored
        wanted = tuple(self.state[key].shape)
        if shape != wanted and not (shape in ((), (1,)) and wanted in ((), (1,))):
            self.result.mismatched.append(ShapeMismatch(stored[0], shape, wanted))

    def _convert(self, key: str, sources: list[tuple[str, str]]) -> None:
        """Run transformers' converter on meta tensors, to learn which parameters it fills and with what shapes."""
        converter, stored = deepcopy(self.names.converter_of[sources[0][1]]), [name for name, _ in sources]
        for name, pattern in sources:
            converter.add_tensor(key, name, pattern, partial(torch.empty, self.shapes[name], device="meta"))  # type: ignore[arg-type]
        try:
            results = converter.convert(key, model=self.model, config=self.model.config)
        except (RuntimeError, ValueError, KeyError, IndexError):
            results = {key: None}
        for target, tensor in results.items():
            if target in self.state:
                value = tensor[0] if isinstance(tensor, list) else tensor
                self._fill(target, stored, None if value is None else tuple(value.shape))
                self.converted.add(target)
        only_weights = all(each.rstrip("$").endswith(".weight") for each in converter.source_patterns)
        if only_weights and len(converter.target_patterns) > 1:
            self.result.split_at_load.append(stored[0])
        elif self.state[key].ndim < 3:  # transformers dequantizes the experts that it stacks
            self.result.unquantizable |= dict.fromkeys(stored, "transformers rearranges it at load, but not its scales")

    def _stack(self, key: str, stored: list[str]) -> None:
        wanted, sizes = self.state[key], {self.shapes[name] for name in stored}
        fits = len(sizes) == 1 and len(stored) * torch.Size(sizes.pop()).numel() == wanted.numel()
        self._fill(key, stored, tuple(wanted.shape) if fits else None)
        self.converted.add(key)

    def _absent_parameters(self) -> list[str]:
        present = self.filled.keys() | self.names.tied_to(self.filled)
        optional = [*_NOT_NEEDED, *(self.model._keys_to_ignore_on_load_missing or ())]
        return without_matches((key for key in self.state if key not in present), optional)

    def _missing_names(self, absent: list[str]) -> Iterator[str]:
        """Name each parameter as it would be stored, or the outermost module around it that has no tensor at all."""
        occupied = {module for key in self.state.keys() - absent for module in _ancestors(key)}
        occupied.add(self.model.base_model_prefix)
        for key in absent:
            saved = self.names.saved(key)[0][0]
            module = next((each for each in _ancestors(key) if each not in occupied), key)
            depth = key.count(".") - module.count(".")
            yield saved.rsplit(".", depth)[0] if depth > 1 and "*" not in saved else saved

    def _classify_unused(self, unused: dict[str, str]) -> None:
        ignored = [*OLD_BUFFERS, *(self.model._keys_to_ignore_on_load_unexpected or ())]
        mtp = mtp_tensors(self.config, unused)
        unused = {
            name: key
            for name, key in unused.items()
            if len(without_matches((name, key), ignored)) == 2 and name not in mtp
        }
        modules = dict(self.model.named_modules(remove_duplicate=False))
        layers_with: dict[str, set[str]] = defaultdict(set)
        for key in unused.values():
            layers_with[without_indices(key)].update(_NUMBER.findall(key)[:1])
        for name, key in unused.items():
            prefix = self.model.base_model_prefix
            spellings = (key, f"{prefix}.{key}", key.removeprefix(f"{prefix}."))
            owner = max(modules.keys() & {"", *chain(*map(_ancestors, spellings))}, key=len)
            # The config is at odds with a tensor that extends a list of modules or a leaf module, such as a linear
            # layer, or that recurs in several layers. Any other is a left-over, or a part for another task.
            module = modules[owner]
            extends = isinstance(module, torch.nn.ModuleList) or not any(True for _ in module.children())
            recurs = _NUMBER.search(f"{owner}.") and len(layers_with[without_indices(key)]) > 1
            (self.result.unexpected if extends or recurs else self.result.foreign).append(name)

    def _describe_linears(self) -> None:
        result, tied = self.result, self.names.tied_to(self.state)
        for path, module in self.model.named_modules(remove_duplicate=False):
            if isinstance(module, torch.nn.Linear):
                result.linears[path] = self.filled.get(f"{path}.weight", [])
        for key, stored in self.filled.items():
            if key not in self.converted and len(self.shapes[name := stored[0]]) == 2:
                if tower_of(key):
                    result.unquantizable[name] = TOWER
                elif key in tied:
                    result.unquantizable[name] = "tied to another module"
                elif key.removesuffix(".weight") not in result.linears:
                    result.unquantizable[name] = "transformers does not build it as a linear layer"
                elif not self._scale_follows(name, key):
                    result.unquantizable[name] = "transformers renames it at load, but not its scales"

    def _scale_follows(self, name: str, key: str) -> bool:
        """Whether the module's scale is renamed as its weight is. The base model's prefix is added to both alike."""
        scale, wanted = self.names.in_memory(f"{name}_scale")[0], f"{key}_scale"
        prefix = f"{self.model.base_model_prefix}."
        return wanted in (scale, prefix + scale, scale.removeprefix(prefix), f"{name}_scale")


def _ancestors(key: str) -> list[str]:
    """Return the modules that hold a parameter, the outermost first."""
    parts = key.split(".")
    return [".".join(parts[:depth]) for depth in range(1, len(parts))]
