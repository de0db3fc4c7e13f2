"""The base classes that read, validate and write a compressed-tensors folder, whatever its weights' encoding."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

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
from quantkit.encodings.scaled import Scaled
from quantkit.formats.base import Options, Request
from quantkit.formats.compressed.config import METHOD, Arguments, Group, compressed_config
from quantkit.formats.compressed.dialect import PACKED_INTEGERS, CompressedDialect, LoadCheck
from quantkit.formats.hf import kv_cache, sglang
from quantkit.formats.hf.blocks import unsupported_reason
from quantkit.formats.hf.configs import quantization_config
from quantkit.formats.hf.format import FolderFormat
from quantkit.formats.hf.reader import DeclaredScheme, Folder
from quantkit.formats.hf.rules import check_folder
from quantkit.formats.hf.rules.dialect import use_instead
from quantkit.formats.hf.scheme import Scheme, StaticScale
from quantkit.formats.hf.selection import Selection, skip_list, with_in_memory_names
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
    """A compressed-tensors format. Subclasses define `reads` and `take`; FP8 and INT8 groups are read for them."""

    engines = FOLDER_ENGINES

    @abstractmethod
    def reads(self, group: Group) -> bool:
        """Return whether this config group is in this format."""

    @abstractmethod
    def take(self, folder: Folder, groups: list[Group]) -> None:
        """Take from `folder` the weights of `groups`, which are the groups that `reads` accepted."""

    def activations(self, inputs: Arguments) -> Activations:
        """Interpret the config's `input_activations`. The default supports symmetric 8 bits with float scales."""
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

    def detect(self, source: Source) -> bool:
        config = compressed_config(source)
        return config is not None and any(map(self.reads, config.groups.values()))

    def open(self, source: Source) -> Checkpoint:
        config, folder = compressed_config(source), Folder(source)
        assert config
        groups = list(config.groups.values())
        for key, group in config.groups.items():
            if not (group.is_eight_bit or self.reads(group)):
                fault = f"mixes {self.name} with another scheme, in {key}"
                raise refuse("unknown-format", source.path, fault, "Start from the unquantized model.")
        self.take(folder, own := list(filter(self.reads, groups)))
        label = self.spell(self.variant(own))
        declared = DeclaredScheme(
            label, _allowed_blocks(source, groups), self._activations_of(groups), config.fp8_cache
        )
        return replace(folder.read_rest(declared), native=config)

    def validate(self, source: Source, checkpoint: Checkpoint, scope: Scope) -> Iterable[Finding]:
        dialect = CompressedDialect(quantization_config(source), checkpoint, self._load_check(checkpoint))
        return check_folder(source, checkpoint, scope, dialect)

    def _load_check(self, checkpoint: Checkpoint) -> LoadCheck:
        """Return a function that calls `unloadable` for this model, and turns its answer into a finding."""
        quirks = quirks_of(checkpoint.config)
        splits = quirks.split_under_compressed_tensors
        model = model_type(text_config(checkpoint.config)), model_dtype_of(checkpoint)

        def check(engine: str, weight: Weight) -> Finding | None:
            layer = None if splits and engine == TRANSFORMERS else expert_layer(weight.name)
            case = Loading(engine, weight, bool(layer), *model)
            if not (reason := self.unloadable(case)):
                return None
            code, message = (
                "experts-unsupported" if layer else "module-unsupported",
                f"In {engine_names([engine])}, {reason}.",
            )
            needs_fp8 = engine == TRANSFORMERS and quirks.reshaped_at_load
            remedy = use_instead(engine, "ct-fp8" if needs_fp8 else self.alternative(case))
            return Finding(code, layer or weight.module, message, remedy, engines=(engine,), repairable=True)

        return check

    def _activations_of(self, groups: list[Group]) -> Activations | None:
        schemes = [group.input_activations for group in groups]
        if (inputs := next(filter(None, schemes), None)) is None:
            return None
        found = self.activations(inputs)
        return found._replace(obstacle="they differ between the config's groups") if len(set(schemes)) > 1 else found


def _allowed_blocks(source: Source, groups: list[Group]) -> dict[str, tuple[Block, ...]]:
    blocks: dict[str, tuple[Block, ...]] = {}
    for weights in (group.weights for group in groups if group.is_eight_bit):
        assert weights and weights.block
        if not weights.symmetric:
            message = f"{source.path} has asymmetric weights."
            raise refusal(Finding("unknown-format", "symmetric", message, "quantkit reads symmetric ones only."))
        blocks[weights.codes] = (*blocks.get(weights.codes, ()), weights.block)
    return blocks


class CacheOptions(Options):
    kv_cache: Literal["fp8"] | None = Field(None, description="fp8 adds scales for an FP8 KV cache. Needs --calibrate.")


def require_calibration(request: Request, key: str) -> None:
    """Refuse the option `key` if its value needs calibration and --calibrate was not given."""
    if getattr(request.options, key, None) not in (None, "dynamic", 0) and not request.calibrated:
        raise UsageError(f"-o {key} is measured on text. Add --calibrate FILE.")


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
        config: Json = {
            "quant_method": METHOD,
            "format": self.container,
            "quantization_status": "compressed",
            "config_groups": {"group_0": {"targets": ["Linear"], **self.arguments()}},
            "ignore": ignore + sglang.short_names(ignore, selection),
        }
        if (scales := self.kv_scales()) or self._calibrates_cache:
            strategy = "attn_head" if kv_cache.is_per_head(scales) else "tensor"
            config["kv_cache_scheme"] = Arguments(type="float", strategy=strategy).model_dump(exclude_none=True)
        return config
