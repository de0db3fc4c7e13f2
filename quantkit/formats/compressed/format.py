"""The base classes that read, validate and write a compressed-tensors folder, whatever its weights' encoding."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Literal

from pydantic import Field

from quantkit.architectures.config import integer, model_dtype_of, model_type, text_config
from quantkit.architectures.fusion import expert_layer, fused_rows
from quantkit.architectures.registry import quirks_of
from quantkit.architectures.roles import is_mtp_tensor
from quantkit.core.checkpoint import Activations, Checkpoint, Json, Weight
from quantkit.core.engines import FOLDER_ENGINES, TRANSFORMERS, Scope, engine_names
from quantkit.core.errors import CheckpointError, Finding, UsageError, refusal, refuse
from quantkit.core.layout import CACHED_VALUES, KEYS
from quantkit.core.stored_tensor import StoredTensor
from quantkit.encodings.integer_inputs import IntegerInputs
from quantkit.encodings.scaled import INT8, Scaled
from quantkit.formats.base import Options, Request
from quantkit.formats.compressed.config import METHOD, Arguments, CompressedConfig, Group, compressed_config
from quantkit.formats.compressed.dialect import PACKED_INTEGERS, CompressedDialect, LoadCheck
from quantkit.formats.compressed.groups import assign_groups
from quantkit.formats.hf import kv_cache, sglang
from quantkit.formats.hf.blocks import unsupported_reason
from quantkit.formats.hf.configs import quantization_config
from quantkit.formats.hf.format import FolderFormat
from quantkit.formats.hf.reader import DeclaredScheme, Folder
from quantkit.formats.hf.rules import check_folder
from quantkit.formats.hf.rules.dialect import use_instead
from quantkit.formats.hf.scheme import Scheme, StaticScale
from quantkit.formats.hf.selection import Selection, skip_list, with_in_memory_names
from quantkit.formats.registry import formats_by_precedence
from quantkit.io.source import Source
from quantkit.kernels.operand import Block


@dataclass(frozen=True)
class Loading:
    """An engine and a weight that it is to load: the argument of `CompressedFormat.unloadable`."""

    engine: str
    weight: Weight
    among_experts: bool
    """Whether the weight is in a routed expert that the engine merges with its layer's others into one module."""
    model_type: str
    """The `model_type` of the language model."""
    model_dtype: str


class CompressedFormat(FolderFormat):
    """A compressed-tensors format. Subclasses define `reads` and `take`; other formats' groups are read for them."""

    engines: ClassVar[tuple[str, ...]] = FOLDER_ENGINES

    @abstractmethod
    def reads(self, group: Group) -> bool:
        """Return whether this config group is in this format."""

    @abstractmethod
    def take(self, folder: Folder, groups: list[Group]) -> None:
        """Take from `folder` the weights of `groups`, which are the groups that `reads` accepted."""

    def activations(self, inputs: Arguments) -> Activations:
        """Interpret the config's `input_activations`. The default supports 8 bits, and integers by token."""
        by_token = (inputs.type, inputs.layout, inputs.dynamic) == ("int", "token", True)
        if by_token and 2 <= inputs.num_bits <= 8 and (inputs.num_bits, inputs.symmetric) != (8, True):
            return Activations(INT8, rounding=IntegerInputs(inputs.num_bits, inputs.symmetric))
        known = inputs.num_bits == 8 and inputs.symmetric and inputs.scale_dtype != "torch.uint8"
        obstacle = None if known else "they are not symmetric 8-bit numbers with float scales"
        return Activations(inputs.codes, inputs.layout, bool(inputs.dynamic), inputs.group_size, obstacle=obstacle)

    def variant(self, groups: list[Group]) -> str:
        """Return a folder's variant, given the groups that `reads` accepted. The default is the bare name."""
        return ""

    def unloadable(self, case: Loading) -> str | None:
        """Return why an engine cannot load a weight, as a clause, or None. `convert` and `validate` report it."""
        return None

    def alternative(self, case: Loading) -> str:
        """Return the `--to` value to recommend where a weight is `unloadable`. Options may follow it."""
        return "ct-fp8"

    def check_weights(self, checkpoint: Checkpoint, scope: Scope) -> Iterable[Finding]:
        """Run further checks on this format's weights. In a folder of mixed formats, there are others beside them."""
        return ()

    def detect(self, source: Source) -> bool:
        config = compressed_config(source)
        return config is not None and any(map(self.reads, config.groups.values()))

    def open(self, source: Source) -> Checkpoint:
        config, folder = compressed_config(source), Folder(source)
        assert config
        groups = list(config.groups.values())
        readers = self._readers(source, config)
        assigned = assign_groups(folder, groups) if len(groups) > 1 else {}
        for group, reader in readers.items():
            reader.take(
                folder.only({module for module, each in assigned.items() if each == group}.__contains__), [group]
            )
        own = list(filter(self.reads, groups))
        self.take(folder.only(lambda module: module not in assigned), own)
        schemes = {
            group: readers.get(group, self).activations(inputs) if (inputs := group.input_activations) else None
            for group in groups
        }
        activations = next(filter(None, schemes.values()), None)
        if differ := len(set(schemes.values())) > 1:
            activations = activations and activations._replace(obstacle="they differ between the config's groups")
        label = self.spell(self.variant(own))
        checkpoint = folder.read_rest(
            DeclaredScheme(label, _allowed_blocks(source, groups), activations, config.fp8_cache)
        )
        by_module = {module: schemes[group] for module, group in assigned.items()} if differ else {}
        return replace(checkpoint, native=config, module_activations=by_module)

    def _readers(self, source: Source, config: CompressedConfig) -> dict[Group, "CompressedFormat"]:
        """Return the format that reads each group, except for FP8 and INT8 ones, which need none."""
        readers = {}
        for key, group in config.groups.items():
            if group.is_eight_bit:
                continue
            others = () if self.reads(group) else (each.item for each in formats_by_precedence())
            found = (each for each in (self, *others) if isinstance(each, CompressedFormat) and each.reads(group))
            if (reader := next(found, None)) is None:
                fault = f"mixes {self.name} with a scheme that no installed format reads, in {key}"
                raise refuse("unknown-format", source.path, fault, "Start from the unquantized model.")
            readers[group] = reader
        return readers

    def validate(self, source: Source, checkpoint: Checkpoint, scope: Scope) -> Iterable[Finding]:
        config = checkpoint.native
        assert isinstance(config, CompressedConfig)
        readers = self._readers(source, config)
        groups = assign_groups(Folder(source), list(config.groups.values())) if {*readers.values()} - {self} else {}
        check = self._load_check(checkpoint, {module: readers.get(group, self) for module, group in groups.items()})
        yield from check_folder(
            source, checkpoint, scope, CompressedDialect(quantization_config(source), checkpoint, check)
        )
        for reader in dict.fromkeys((self, *readers.values())):
            yield from reader.check_weights(checkpoint, scope)

    def _load_check(self, checkpoint: Checkpoint, readers: dict[str, "CompressedFormat"]) -> LoadCheck:
        """Return a function that calls `unloadable` for this model, and turns its answer into a finding."""
        quirks = quirks_of(checkpoint.config)
        splits = quirks.split_under_compressed_tensors
        model = model_type(text_config(checkpoint.config)), model_dtype_of(checkpoint)

        def check(engine: str, weight: Weight) -> Finding | None:
            layer = None if splits and engine == TRANSFORMERS else expert_layer(weight.name)
            case = Loading(engine, weight, bool(layer), *model)
            reader = readers.get(weight.module, self)
            if not (reason := reader.unloadable(case)):
                return None
            code, message = (
                "experts-unsupported" if layer else "module-unsupported",
                f"In {engine_names([engine])}, {reason}.",
            )
            needs_fp8 = engine == TRANSFORMERS and quirks.reshaped_at_load
            remedy = use_instead(engine, "ct-fp8" if needs_fp8 else reader.alternative(case))
            return Finding(code, layer or weight.module, message, remedy, engines=(engine,), repairable=True)

        return check


def _allowed_blocks(source: Source, groups: list[Group]) -> dict[str, tuple[Block, ...]]:
    blocks: dict[str, tuple[Block, ...]] = {}
    for weights in (group.weights for group in groups if group.is_eight_bit):
        assert weights and weights.block
        if not weights.symmetric:
            message = f"{source.path} has asymmetric FP8 weights."
            raise refusal(Finding("unknown-format", "symmetric", message, "quantkit reads symmetric ones only."))
        blocks[weights.codes] = (*blocks.get(weights.codes, ()), weights.block)
    return blocks


class CacheOptions(Options):
    kv_cache: Literal["fp8"] | None = Field(None, description="fp8 adds scales for an FP8 KV cache. Needs --calibrate.")


def require_calibration(request: Request, key: str) -> None:
    """Refuse the option `key` if its value needs calibration and --calibrate was not given."""
    if getattr(request.options, key, None) not in (None, "dynamic", 0) and not request.calibrated:
        raise UsageError(f"-o {key} is measured on text. Add --calibrate auto or FILE.")


class CompressedScheme(Scheme):
    """Writes the config and KV scales, honouring `CacheOptions`. Define `container`, `encoding` and `arguments`."""

    container: str
    """The config's `format`."""

    def __init__(self, checkpoint: Checkpoint, request: Request) -> None:
        super().__init__(checkpoint, request)
        require_calibration(request, "kv_cache")
        self._calibrates_cache = isinstance(request.options, CacheOptions) and bool(request.options.kv_cache)
        self._layers = integer(checkpoint.config, "num_hidden_layers")
        if self._calibrates_cache and not kv_cache.has_own_projection(checkpoint, "k_proj"):
            raise CheckpointError(
                "-o kv_cache needs an o_proj and a k_proj or qkv_proj in every attention layer, and this model has "
                "latent attention, shares keys between layers or names them otherwise. Convert without it."
            )

    @abstractmethod
    def arguments(self) -> Json:
        """Return the `weights` of the config's single group, and its `input_activations` if there are any."""

    def input_scale(self, module: str) -> StaticScale | None:
        """Return the static scale that calibration must measure for a quantized module's inputs, if any."""
        return None

    def obstacle(self, source: Weight, fused: bool) -> str | None:
        is_plugin = not isinstance(self.encoding(source), Scaled)
        if is_plugin and (reason := unsupported_reason(self.quirks, None, source, fused)):
            return reason
        if self.input_scale(source.module) and is_mtp_tensor(source.name, self._layers):
            return "calibration does not run it, so it would have no activation scale"
        if reason := super().obstacle(source, fused):
            return reason
        rows = self._fused_rows.get(source.module) if self.container == PACKED_INTEGERS else None
        return f"SGLang {clause}" if rows and (clause := sglang.marlin_obstacle(rows, source.shape[1])) else None

    @cached_property
    def _fused_rows(self) -> dict[str, int]:
        return fused_rows(self.checkpoint.weights.values())

    def kv_scales(self) -> dict[str, StoredTensor]:
        return {} if self._calibrates_cache else super().kv_scales()

    def static_scales(self, selection: Selection) -> Iterable[StaticScale]:
        yield from filter(None, (self.input_scale(weight.module) for weight in selection.quantized))
        for module in kv_cache.attention_modules(self.checkpoint) if self._calibrates_cache else ():
            for kind, leaf in ((KEYS, "k_scale"), (CACHED_VALUES, "v_scale")):
                yield StaticScale(module, f"{module}.{leaf}", self.model_dtype, kind=kind)

    @property
    def wants_split_experts(self) -> bool:
        return self.quirks.split_under_compressed_tensors

    def quantization_config(self, selection: Selection) -> Json:
        ignore = with_in_memory_names(skip_list(selection), self.quirks)
        group = {"targets": ["Linear"], **self.arguments()}
        # vLLM and SGLang build no Linear for a head, so it needs a target of its own.
        heads = [rf"re:(.*\.)?{name.rpartition('.')[2]}$" for name in selection.quantized_heads]
        config: Json = {
            "quant_method": METHOD,
            "format": self.container,
            "quantization_status": "compressed",
            "config_groups": {"group_0": group | {"targets": [*group["targets"], *heads]}},
            "ignore": ignore + sglang.short_names(ignore, selection),
        }
        if (scales := self.kv_scales()) or self._calibrates_cache:
            strategy = "attn_head" if kv_cache.is_per_head(scales) else "tensor"
            config["kv_cache_scheme"] = Arguments(type="float", strategy=strategy).model_dump(exclude_none=True)
        return config
