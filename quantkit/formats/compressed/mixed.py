"""Mix a format's own scheme with 8-bit weights and unquantized modules, in one config group for each scheme."""

import re
from collections.abc import Iterable, Mapping
from itertools import starmap
from math import prod
from typing import NamedTuple

from quantkit.architectures.fusion import expert_layer
from quantkit.architectures.roles import tower_of
from quantkit.core.checkpoint import Json, Weight
from quantkit.core.dtypes import DTYPES, FLOATS
from quantkit.core.encoding import Encoding
from quantkit.core.errors import CheckpointError
from quantkit.core.stored_tensor import StoredTensor
from quantkit.core.units import Candidate, Unit, up_to_exact
from quantkit.encodings.dense import Dense
from quantkit.formats.base import Format
from quantkit.formats.compressed.dialect import lacks_marlin
from quantkit.formats.compressed.scheme import CacheOptions, CompressedScheme
from quantkit.formats.compressed.w8a16 import W8A16, W8A16Scheme
from quantkit.formats.hf.format import obstacle_of, select_for
from quantkit.formats.hf.scheme import Scheme, StaticScale
from quantkit.formats.hf.selection import CHOSEN, Selection, in_memory_names, with_server_names
from quantkit.formats.hf.sglang import from_layers
from quantkit.formats.patterns import parse_rules, resolve_rules
from quantkit.io.containers.safetensors import TensorSpec

UNQUANTIZED = [Dense(dtype).label for dtype in FLOATS]


def _unit_name(weight: Weight) -> str:
    return expert_layer(weight.name) or weight.module


class _Members(NamedTuple):
    """What engines load as one module: a linear layer, a fused group or a layer's experts."""

    names: tuple[str, ...]
    weights: list[Weight]
    is_fused: bool


class Mixer:
    """Assigns a type to each module that the format's `own` scheme could quantize: its own, w8a16 or unquantized."""

    def __init__(self, format: Format, own: Scheme, selection: Selection) -> None:
        self._format, self._own, self._selection = format, own, selection
        self._dense = Dense(own.model_dtype).label
        self._schemes = {format.name: own}
        if isinstance(own, CompressedScheme) and own.arguments()["weights"].get("num_bits", 8) < 8:
            self._schemes[W8A16] = W8A16Scheme(own.checkpoint, own.request)
        fused = {module: group.modules for group in selection.groups for module in group.modules}
        members: dict[tuple[str, ...], _Members] = {}
        for weight in selection.quantized:
            names = fused.get(name := _unit_name(weight), (name,))
            members.setdefault(names, _Members(names, [], len(names) > 1)).weights.append(weight)
        self._members = list(members.values())
        self._pinned = self._pins()

    def free_units(self) -> list[Unit]:
        free = (each for each in self._members if each.names[0] not in self._pinned)
        return [Unit(each.names, tuple(each.weights), self._candidates(each)) for each in free]

    def apply(self) -> tuple[Scheme, Selection]:
        """Return the scheme and the selection for the types that the request has chosen or pinned."""
        asked, scheme, selection = {**self._own.request.types, **self._pinned}, self._own, self._selection
        types = {name: type for each in self._members for type in [self._type_of(each, asked)] for name in each.names}
        if set(types.values()) - {self._format.name}:
            scheme = _MixedScheme(self._own, {name: self._schemes.get(type) for name, type in types.items()})
            selection = select_for(self._format, scheme)
            quantized = set(map(_unit_name, selection.quantized))  # a skip entry may take another module along
            types = {name: type if name in quantized else self._dense for name, type in types.items()}
        return scheme, selection._replace(types=types)

    def _pins(self) -> dict[str, str]:
        options = self._own.request.options
        rules = parse_rules(options.types if isinstance(options, CacheOptions) else None)
        modules = {each.names: [n for w in each.weights for n in (w.module, w.name)] for each in self._members}
        names = {name: spellings for group, spellings in modules.items() for name in group}
        return {name: type.lower() for name, type in resolve_rules(rules, names).items()}

    def _type_of(self, members: _Members, asked: Mapping[str, str]) -> str:
        first, types = members.names[0], {asked.get(name, self._format.name) for name in members.names}
        aliases = dict.fromkeys(UNQUANTIZED, self._dense)
        aliases |= {W8A16: self._format.name} if isinstance(self._own, W8A16Scheme) else {}
        type, *others = {aliases.get(each, each) for each in types}
        if others:
            raise CheckpointError(f"Engines fuse {' and '.join(members.names)}, so the recipe must give them one type.")
        if type not in (*self._schemes, self._dense):
            choices = ", ".join([*self._schemes, self._dense])
            raise CheckpointError(f"{first} cannot have the type {type!r}. {self._format.name} mixes {choices}.")
        if type == W8A16 and (obstacle := self._obstacle(members)):
            raise CheckpointError(f"{first} cannot have the type {type}: {obstacle}.")
        return type

    def _obstacle(self, members: _Members) -> str | None:
        """Return why a module cannot have 8-bit weights, or None."""
        if any(map(lacks_marlin, members.weights)):
            return "vLLM runs such experts only at a hidden size that 128 divides"
        found = (obstacle_of(self._format, self._schemes[W8A16], each, members.is_fused) for each in members.weights)
        return next(filter(None, found), None)

    def _candidates(self, members: _Members) -> dict[str, Candidate]:
        weights, dense = members.weights, Dense(self._own.model_dtype)
        candidates = {self._dense: Candidate(dense, sum(_nbytes(dense, weight) for weight in weights), is_exact=True)}
        for type, scheme in self._schemes.items():
            if type != W8A16 or not self._obstacle(members):
                pairs = [(scheme.encoding(weight), weight) for weight in weights]
                candidates[type] = Candidate(pairs[0][0], sum(starmap(_nbytes, pairs)), all(starmap(_is_exact, pairs)))
        return up_to_exact(candidates)


def _is_exact(encoding: Encoding, source: Weight) -> bool:
    return bool(encoding.reuse(source.encoding, source.parts, source.matrix_shape)) or encoding.holds(source.encoding)


def _nbytes(encoding: Encoding, weight: Weight) -> int:
    return sum(DTYPES[part.dtype].itemsize * prod(part.shape) for part in encoding.parts(weight.matrix_shape).values())


class _MixedScheme(Scheme):
    """A scheme that delegates each module to the scheme of its type."""

    def __init__(self, own: Scheme, schemes: Mapping[str, Scheme | None]) -> None:
        """`schemes` has each unit's scheme, or None if the unit stays unquantized."""
        super().__init__(own.checkpoint, own.request)
        self._own, self._schemes = own, schemes

    def _scheme_of(self, weight: Weight) -> Scheme:
        return self._schemes.get(_unit_name(weight)) or self._own

    def _own_part(self, selection: Selection) -> Selection:
        return selection._replace(
            quantized=[each for each in selection.quantized if self._scheme_of(each) is self._own]
        )

    def encoding(self, source: Weight) -> Encoding:
        return self._scheme_of(source).encoding(source)

    def tensors(self, source: Weight, encoding: Encoding) -> dict[str, TensorSpec]:
        return self._scheme_of(source).tensors(source, encoding)

    def obstacle(self, source: Weight, fused: bool) -> str | None:
        scheme = self._schemes.get(_unit_name(source), self._own)
        return scheme.obstacle(source, fused) if scheme else CHOSEN

    def kv_scales(self) -> dict[str, StoredTensor]:
        return self._own.kv_scales()

    def static_scales(self, selection: Selection) -> Iterable[StaticScale]:
        return self._own.static_scales(self._own_part(selection))

    def carried_scales(self, selection: Selection) -> Iterable[Weight]:
        return self._own.carried_scales(self._own_part(selection))

    @property
    def wants_split_experts(self) -> bool:
        return self._own.wants_split_experts

    def chosen_options(self) -> dict[str, object]:
        return self._own.chosen_options()

    def notes(self, selection: Selection) -> Iterable[str]:
        return self._own.notes(own) if (own := self._own_part(selection)).quantized else ()

    def warnings(self, selection: Selection) -> Iterable[str]:
        return self._own.warnings(self._own_part(selection))

    def quantization_config(self, selection: Selection) -> Json:
        """The first group targets every Linear, and the second names its modules, which takes precedence."""
        config, own = self._own.quantization_config(selection), self._own_part(selection)
        if not (others := [each for each in selection.quantized if self._scheme_of(each) is not self._own]):
            return config
        other = self._scheme_of(others[0]).quantization_config(selection)
        if not own.quantized:
            return other
        [first], [second] = (each["config_groups"].values() for each in (self._own.quantization_config(own), other))
        groups = {
            "group_0": first | {"format": config["format"]},
            "group_1": second | {"format": other["format"], "targets": self._targets(others, selection)},
        }
        container = config["format"] if config["format"] == other["format"] else "mixed-precision"
        return config | {"format": container, "config_groups": groups}

    def _targets(self, weights: list[Weight], selection: Selection) -> list[str]:
        """Name the modules as each engine does. SGLang tries the class before a fused module's members."""
        units, stored = set(map(_unit_name, weights)), {weight.name for weight in weights}
        names = units.union(*(group.names for group in selection.groups if group.modules[0] in units))
        multimodal = any(map(tower_of, selection.reasons))
        names |= {each for name in names for each in in_memory_names(name, self.quirks, multimodal)}
        names = with_server_names(names, selection)
        names |= {
            path for path, held in selection.linears.items() if stored.intersection(held) and not expert_layer(path)
        }
        # Some model classes give their modules another prefix, so the end of a name is enough where it is unique.
        taken = {None, *(from_layers(_unit_name(each)) for each in selection.quantized if each.name not in stored)}
        patterns = {
            re.escape(name) if (end := from_layers(name)) in taken else rf".*\.{re.escape(str(end))}" for name in names
        }
        patterns |= {rf"(.*\.)?{name.rpartition('.')[2]}" for name in units.intersection(selection.quantized_heads)}
        routed = {pattern for pattern in patterns if pattern.endswith(r"\.experts")}
        # transformers decodes the routed experts with the first group that has the word "experts" in a regex.
        linears = {pattern.replace("experts", "expert[s]") for pattern in patterns - routed}
        # One regex holds them all, since compressed-tensors logs a line for each target that matches nothing.
        return [f"re:({'|'.join(sorted(each))}){end}" for each, end in ((linears, "$"), (routed, r"(\..*)?$")) if each]
