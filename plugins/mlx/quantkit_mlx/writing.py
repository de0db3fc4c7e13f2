"""Write a language model in mlx-lm's layout, with a type for each of its modules."""

import re
from collections import defaultdict
from collections.abc import Iterator
from math import prod
from statistics import mode

from pydantic import Field, field_validator

from quantkit import api
from quantkit_mlx.config import config_for_mlx, long_context_warnings
from quantkit_mlx.encodings import BITS, CODES, GROUP_SIZES, Affine, PlusOne
from quantkit_mlx.families import CONVOLUTION, PROJECTIONS, SHIFTED_NORM, WRAPPED, WRAPPERS, family_of, input_norm

_TYPES = {f"q{bits}": bits for bits in BITS}
_UNQUANTIZED = {dtype: api.Dense(dtype).label for dtype in api.FLOATS}
_QUANTIZED_ROLES = api.Role.PROJECTION, api.Role.EXPERT, api.Role.EMBEDDING, api.Role.HEAD
_EXPERT = re.compile(r"(.+)\.experts\.(\d+)\.(\w+)\.weight")
_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


class MlxOptions(api.Options):
    group: int = Field(default=64, description="Columns that share a scale and a bias: 32, 64 or 128.")
    types: str | None = Field(
        default=None,
        description="Types for some modules, as PATTERN=TYPE,... such as down_proj=q6,embed_tokens=q8. A pattern is as "
        "for --skip. The last that matches wins.",
    )

    @field_validator("group")
    @classmethod
    def _check_group(cls, size: int) -> int:
        if size not in GROUP_SIZES:
            raise ValueError("should be 32, 64 or 128")
        return size

    @field_validator("types")
    @classmethod
    def _check_types(cls, text: str | None) -> str | None:
        if unknown := [type for _, type in api.parse_rules(text) if type not in _TYPES]:
            raise ValueError(
                f"{unknown[0]} is not one of {', '.join(_TYPES)}. To leave a module unquantized, use --skip"
            )
        return text


class Model:
    """A checkpoint's weights by mlx-lm's names. Each name has one weight, or one for each expert of a stack."""

    def __init__(self, checkpoint: api.Checkpoint, request: api.Request) -> None:
        self._checkpoint, self._request, self._options = checkpoint, request, request.options_as(MlxOptions)
        self._family, self._dtype = family_of(checkpoint.config), api.model_dtype(checkpoint)
        weights, self._dropped = api.language_model(checkpoint)
        if self._family.tied is False and _HEAD not in weights:
            weights[_HEAD] = weights[_EMBEDDING]._replace(name=_HEAD)
        if self._family.tied and _HEAD in weights:
            fault = "differs from the embedding, and mlx-lm always ties this model's"
            raise api.refuse("head-lost", _HEAD, fault, "Convert to another format.")
        self._config = config_for_mlx(checkpoint.config, _HEAD not in weights)
        self._prefix = WRAPPED if self._config["model_type"] in WRAPPERS else ""
        experts: dict[str, dict[int, api.Weight]] = defaultdict(dict)
        self._tensors: dict[str, list[api.Weight]] = {}
        for name, weight in weights.items():
            if (expert := _EXPERT.fullmatch(name)) and expert[3] in self._family.experts:
                projection = PROJECTIONS[self._family.experts.index(expert[3])]
                experts[f"{expert[1]}.switch_mlp.{projection}.weight"][int(expert[2])] = weight
            else:
                self._tensors[name] = [weight]
        self._tensors |= {name: [stack[index] for index in sorted(stack)] for name, stack in experts.items()}
        quantizable = {name: stack for name, stack in self._tensors.items() if not self._obstacle(name)}
        names = {name: [n for w in stack for n in (w.module, w.name)] for name, stack in quantizable.items()}
        self._pinned = api.resolve_rules(api.parse_rules(self._options.types), names)
        skipped = api.match_patterns(request.skip, weights.values())
        for name, stack in self._tensors.items():
            if any(weight.name in skipped for weight in stack):
                self._pinned[name] = _UNQUANTIZED[self._dtype]

    def units(self) -> Iterator[api.Unit]:
        for name, weights in self._tensors.items():
            if name not in self._pinned and not self._obstacle(name):
                candidates = {type: self._candidate(weights, type) for type in (*_TYPES, _UNQUANTIZED[self._dtype])}
                yield api.Unit((self._module(name),), tuple(weights), api.up_to_exact(candidates))

    def layout(self) -> api.Layout:
        writer, kept, types, encodings = api.FolderWriter("mlx"), [], {}, {}
        for name, weights in self._tensors.items():
            module, reason = self._module(name), self._obstacle(name)
            type = self._pinned.get(name) or self._request.types.get(module) or self._request.variant
            if not reason:
                types[module] = type
                if type not in (*_TYPES, *_UNQUANTIZED.values()):
                    raise api.CheckpointError(f"The recipe gives {module} the type {type!r}, which MLX does not have.")
            if type in _TYPES and not reason:
                encodings[module] = self._encoding(weights[0], type)
                self._add_quantized(writer, name, encodings[module])
            else:
                self._add_unquantized(writer, name)
                why = reason or ("matched by --skip" if name in self._pinned else "chosen by --size or --recipe")
                if len(weights[0].shape) == 2:
                    kept.append(api.Omission(module, why))
        if not encodings:
            raise api.CheckpointError(f"Nothing would be quantized: {kept[0].reason}, as for {kept[0].name}.")
        settings = {module: (each.group, each.bits) for module, each in encodings.items()}
        usual = mode(settings.values())
        quantization = _describe(*usual) | {key: _describe(*each) for key, each in settings.items() if each != usual}
        config = self._config | {"quantization": quantization, "quantization_config": quantization}
        files, transfers = writer.finish(self._checkpoint, config, self._request.max_shard_bytes)
        scales = [api.Omission(name, "MLX has no place for it") for name in self._checkpoint.calibrated_scales]
        coarse = (each for each in transfers if each.source.encoding != each.target.encoding)
        needs_calibration = any(isinstance(e := each.target.encoding, Affine) and e.bits == 2 for each in coarse)
        return api.Layout(
            files,
            transfers,
            kept=kept,
            dropped=[*self._dropped, *scales],
            warnings=list(long_context_warnings(self._checkpoint.config)),
            types=types,
            needs_calibration="q2" if needs_calibration else None,
        )

    def _module(self, name: str) -> str:
        return self._prefix + name.removesuffix(".weight")

    def _expert_axis(self, name: str) -> tuple[int, ...]:
        return (len(self._tensors[name]),) if ".switch_mlp." in name else ()

    def _obstacle(self, name: str) -> str | None:
        [weight, *_] = self._tensors[name]
        if len(weight.shape) != 2 or api.role_of(weight) not in _QUANTIZED_ROLES:
            return "a router or another small matrix"
        return f"32 does not divide its rows of {weight.shape[1]}" if weight.shape[1] % 32 else None

    def _encoding(self, weight: api.Weight, type: str) -> Affine:
        """A source in this type keeps its groups. Otherwise they are halved until they divide the rows."""
        stored = weight.encoding
        if isinstance(stored, Affine) and stored.bits == _TYPES[type] and "group" not in self._options.model_fields_set:
            return stored
        group = max(size for size in GROUP_SIZES if size <= self._options.group and weight.shape[1] % size == 0)
        return Affine(_TYPES[type], group, self._dtype)

    def _candidate(self, weights: list[api.Weight], type: str) -> api.Candidate:
        encoding = self._encoding(weights[0], type) if type in _TYPES else api.Dense(self._dtype)
        parts = encoding.parts(weights[0].matrix_shape).values()
        nbytes = len(weights) * sum(api.TensorSpec("", part.dtype, part.shape).nbytes for part in parts)
        return api.Candidate(encoding, nbytes, not encoding.quantized or encoding == weights[0].encoding)

    def _importance(self, name: str) -> api.Importance | None:
        """Estimate the importance of a matrix's input channels from the weight of the norm that comes before it."""
        head = _HEAD if _HEAD in self._tensors else _EMBEDDING
        norms = self._tensors.get("model.norm.weight" if name == head else input_norm(name, self._tensors))
        if (
            not norms
            or not isinstance(norms[0].encoding, api.Dense)
            or norms[0].shape != self._tensors[name][0].shape[1:]
        ):
            return None
        [stored] = norms[0].parts.values()
        return api.Importance(stored, self._family.norm_offset)

    def _add_quantized(self, writer: api.FolderWriter, name: str, encoding: Affine) -> None:
        weights, module, importance = self._tensors[name], self._module(name), self._importance(name)
        stack = self._expert_axis(name)
        parts = encoding.parts(weights[0].matrix_shape)
        specs = {key: api.TensorSpec(f"{module}.{key}", part.dtype, stack + part.shape) for key, part in parts.items()}
        *outer, nbytes = specs[CODES].shape
        specs[CODES] = api.TensorSpec(specs[CODES].name, "U32", (*outer, nbytes // 4))

        def fill(target: api.Weight) -> Iterator[api.Transfer]:
            codes = target.parts[CODES]._replace(dtype="U8", shape=(*outer, nbytes))
            transfers = _transfers(weights, target._replace(parts={**target.parts, CODES: codes}))
            return (each._replace(importance=importance) for each in transfers)

        writer.add_parts(f"{module}.weight", stack + weights[0].shape, encoding, specs, fill)

    def _add_unquantized(self, writer: api.FolderWriter, name: str) -> None:
        """A float32 norm would make MLX compute in float32, so only state such as `A_log` keeps that dtype."""
        weights, stored_name = self._tensors[name], self._prefix + name
        [weight, *_] = weights
        dtype = (api.role_of(weight) == api.Role.STATE and weight.encoding.value_dtype) or self._dtype
        shape = stored_shape = self._expert_axis(name) + weight.shape
        encoding: api.Encoding = api.Dense(dtype)
        if CONVOLUTION.fullmatch(name):
            stored_shape = shape[0], prod(shape[1:]), 1
        part_shape = shape
        if self._family.shifts_norms and SHIFTED_NORM.fullmatch(name):
            encoding, part_shape = PlusOne(dtype), (1, *shape)
        [key] = encoding.parts((1, 1))

        def fill(target: api.Weight) -> Iterator[api.Transfer]:
            return _transfers(weights, target._replace(parts={key: target.parts[key].reshaped(part_shape)}))

        writer.add_parts(stored_name, shape, encoding, {key: api.TensorSpec(stored_name, dtype, stored_shape)}, fill)


def _transfers(weights: list[api.Weight], target: api.Weight) -> Iterator[api.Transfer]:
    for index, weight in enumerate(weights):
        place = target if target.shape == weight.shape else target.at(index)
        yield api.Transfer(weight, place._replace(name=weight.name))


def _describe(group: int, bits: int) -> api.Json:
    return {"group_size": group, "bits": bits, "mode": "affine"}
