"""The compressed-tensors dialect, shared by `ct-fp8` and `int8`.

The library of that name takes seconds to import, so these models read and write its config, and its own
schema judges them in the tests.
"""

from collections.abc import Iterable
from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from quantkit.architectures.config import find_quantization_config, integer
from quantkit.architectures.fusion import FusedGroup
from quantkit.architectures.roles import predicts_ahead
from quantkit.checkpoint import Activations, Checkpoint, Json, Weight
from quantkit.containers.safetensors import TensorSpec
from quantkit.dtypes import FLOATS
from quantkit.encoding import Encoding
from quantkit.encodings.scaled import CODES, FP8, INT8, SCALES, Scaled
from quantkit.errors import CheckpointError, UsageError
from quantkit.findings import Finding, refusal
from quantkit.format import Format, Options, Request
from quantkit.formats.hf import kv_cache, skip_list
from quantkit.formats.hf.reader import Declared, read_checkpoint
from quantkit.formats.hf.scaled_scheme import ScaledScheme
from quantkit.formats.hf.selection import Selection
from quantkit.jsonfiles import Config, parse_config
from quantkit.kernels import CHANNEL, TENSOR, Block
from quantkit.layout import CACHED_VALUES, INPUTS, KEYS
from quantkit.names import some_of
from quantkit.scope import FOLDER_ENGINES, Scope
from quantkit.source import Source
from quantkit.stored import StoredTensor

_METHOD = "compressed-tensors"
_FORMATS = {FP8: "float-quantized", INT8: "int-quantized"}
_READABLE = {None, "naive-quantized", "mixed-precision", "dense", *_FORMATS.values()}


class Arguments(Config):
    """How weights, activations or the KV cache are quantized."""

    num_bits: int = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    dynamic: bool | Literal["local"] = False
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None

    @field_validator("type", "strategy", mode="before")
    @classmethod
    def _any_case(cls, value: Any) -> Any:
        return value.lower() if isinstance(value, str) else value

    @field_validator("block_structure", mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        return value.split("x") if isinstance(value, str) else value

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.strategy == "block" and not self.block_structure:
            raise ValueError("strategy block needs a block_structure")
        if self.strategy == "group" and (self.group_size or 0) < 1:
            raise ValueError("strategy group needs a positive group_size")
        return self

    @property
    def codes(self) -> str:
        return FP8 if self.type == "float" else INT8

    @property
    def layout(self) -> str:
        """`strategy`, or what its absence means."""
        return self.strategy or {None: "tensor", -1: "channel"}.get(self.group_size, "group")

    @property
    def block(self) -> Block | None:
        blocks = Block(*self.block_structure) if self.block_structure else None
        return {
            "tensor": TENSOR,
            "channel": CHANNEL,
            "group": Block(1, self.group_size),
            "block": blocks,
        }.get(self.layout)


class Group(Config):
    targets: tuple[str, ...] = ("Linear",)
    weights: Arguments | None = None
    input_activations: Arguments | None = None
    format: str | None = None


def _group(codes: str, block: Block, dynamic: bool = True) -> Json:
    common = {"num_bits": 8, "type": "float" if codes == FP8 else "int", "symmetric": True}
    weights: Json
    activations: Json
    if block.columns:
        weights = {"strategy": "block", "block_structure": list(block)}
        activations = {"strategy": "group", "group_size": block.columns}
    elif block == CHANNEL:
        weights, activations = {"strategy": "channel"}, {"strategy": "token"}
    else:
        weights = activations = {"strategy": "tensor"}
    return {
        "targets": ["Linear"],
        "weights": {**common, **weights, "dynamic": False},
        "input_activations": {**common, **activations, "dynamic": dynamic},
    }


_PRESETS = {
    "FP8": _group(FP8, TENSOR, dynamic=False),
    "FP8_DYNAMIC": _group(FP8, CHANNEL),
    "FP8_BLOCK": _group(FP8, Block(128, 128)),
    "W8A8": _group(INT8, CHANNEL),
    "INT8": _group(INT8, CHANNEL),
    "UNQUANTIZED": {},
}


class CompressedTensorsConfig(Config):
    format: str | None = None
    config_groups: dict[str, Group] = {}  # noqa: RUF012 (pydantic copies defaults)
    kv_cache_scheme: Arguments | None = None
    sparsity_config: Any = None
    transform_config: Any = None

    @field_validator("config_groups", mode="before")
    @classmethod
    def _expand_presets(cls, groups: Any) -> Any:
        if not isinstance(groups, dict):
            return groups
        return {key: _PRESETS.get(key.upper(), g) if isinstance(g, list) else g for key, g in groups.items()}

    @property
    def weights(self) -> list[Arguments]:
        return [group.weights for group in self.config_groups.values() if group.weights]


def read_config(source: Source, codes: str) -> CompressedTensorsConfig | None:
    """The source's config, if it is compressed-tensors with 8-bit weights, the first of them `codes`."""
    raw = find_quantization_config(source) or {}
    if str(raw.get("quant_method")).lower().replace("_", "-") != _METHOD:
        return None
    config = parse_config(CompressedTensorsConfig, raw, f"The quantization config of {source.path}")
    for key in ("sparsity_config", "transform_config"):
        if getattr(config, key):
            message = f"{source.path} has a {key}, which quantkit cannot apply."
            raise refusal(Finding("unknown-format", key, message, "Use a model without one."))
    formats = {config.format, *(group.format for group in config.config_groups.values())}
    if formats <= _READABLE and all(each.num_bits == 8 and each.block for each in config.weights):
        # A config with only a KV-cache scheme has no weights to go by.
        return config if (config.weights[0].codes if config.weights else FP8) == codes else None
    return None


def open_checkpoint(source: Source, config: CompressedTensorsConfig, label: str) -> Checkpoint:
    blocks: dict[str, tuple[Block, ...]] = {}
    for weights in config.weights:
        if not weights.symmetric:
            message = f"{source.path} has asymmetric weights."
            raise refusal(Finding("unknown-format", "symmetric", message, "quantkit reads symmetric ones only."))
        assert weights.block
        blocks[weights.codes] = (*blocks.get(weights.codes, ()), weights.block)
    cache = config.kv_cache_scheme
    fp8_cache = cache is None or (cache.codes, cache.num_bits) == (FP8, 8)
    return read_checkpoint(source, Declared(label, blocks, _activations(config), fp8_cache))


def _activations(config: CompressedTensorsConfig) -> Activations | None:
    schemes = [group.input_activations for group in config.config_groups.values() if group.weights]
    if (inputs := next(filter(None, schemes), None)) is None:
        return None
    obstacle = None
    if len(set(schemes)) > 1:
        obstacle = "they differ between the config's groups"
    elif inputs.num_bits != 8 or not inputs.symmetric:
        obstacle = "they are not symmetric 8-bit numbers"
    return Activations(inputs.codes, inputs.layout, bool(inputs.dynamic), inputs.group_size, obstacle=obstacle)


class CompressedTensorsFormat(Format):
    engines = FOLDER_ENGINES
    codes: str

    def detect(self, source: Source) -> bool:
        return read_config(source, self.codes) is not None

    def validate(self, source: Source, checkpoint: Checkpoint, scope: Scope) -> Iterable[Finding]:
        from quantkit.formats.hf.rules import check_folder, compressed

        config = read_config(source, self.codes)
        assert config
        raw = find_quantization_config(source) or {}
        listed = {key: group for key, group in (raw.get("config_groups") or {}).items() if isinstance(group, list)}
        groups = [(listed.get(key, group.targets), group.weights) for key, group in config.config_groups.items()]
        schemes = [(list(map(str, targets)), (w.codes, w.block)) for targets, w in groups if w]
        return check_folder(source, checkpoint, scope, compressed.CompressedTensorsDialect(raw, checkpoint, schemes))


class CacheOptions(Options):
    kv_cache: Literal["fp8"] | None = Field(None, description="fp8 adds scales for an FP8 KV cache. Needs --calibrate.")


def require_calibration(request: Request, *keys: str) -> None:
    """Refuse these options without --calibrate."""
    for key in ("kv_cache", *keys):
        if getattr(request.options, key) not in (None, "dynamic", 0) and not request.calibrated:
            raise UsageError(f"-o {key} is measured on text. Add --calibrate FILE.")


class CompressedTensorsScheme(ScaledScheme):
    def __init__(
        self, checkpoint: Checkpoint, codes: str, block: Block, request: Request, static: bool = False
    ) -> None:
        super().__init__(checkpoint, codes, block)
        assert isinstance(request.options, CacheOptions)
        self.static, self.calibrated, self.measures_cache = static, request.calibrated, bool(request.options.kv_cache)
        self.layers = integer(checkpoint.config, "num_hidden_layers")
        if self.measures_cache and not kv_cache.has_own(checkpoint, "k_proj"):
            raise CheckpointError(
                "-o kv_cache needs an o_proj and a k_proj or qkv_proj in every attention layer, and this model has "
                "latent attention, shares keys between layers or names them otherwise. Convert without it."
            )

    def obstacle(self, source: Weight, group: FusedGroup | None) -> str | None:
        if self.static and predicts_ahead(source.name, self.layers):
            return "calibration does not run it, so it would have no activation scale"
        return super().obstacle(source, group)

    def kv_scales(self) -> dict[str, StoredTensor]:
        return {} if self.measures_cache else super().kv_scales()

    def static_scales(self, selection: Selection) -> Iterable[tuple[str, str, str]]:
        for weight in selection.quantized if self.static else ():
            yield INPUTS, weight.module, f"{weight.module}.input_scale"
        for module in kv_cache.attention_modules(self.checkpoint) if self.measures_cache else ():
            yield from ((KEYS, module, f"{module}.k_scale"), (CACHED_VALUES, module, f"{module}.v_scale"))

    @property
    def wants_split_experts(self) -> bool:
        return self.family.split_under_compressed_tensors

    def encoding(self, source: Weight) -> Encoding:
        # transformers narrows scales to the model's dtype, so new ones are made in it. Old ones stay exact.
        stored = source.encoding
        if isinstance(stored, Scaled) and stored.codes == self.codes and stored.block in (self.block, TENSOR):
            return Scaled(self.codes, self.block, stored.scale_dtype if stored.scale_dtype in FLOATS else "F32")
        return Scaled(self.codes, self.block, self.model_dtype)

    def tensors(self, source: Weight, encoding: Encoding) -> dict[str, TensorSpec]:
        scales = encoding.parts(source.matrix_shape)[SCALES]
        shape = (1,) if self.block == TENSOR else scales.shape
        return {
            CODES: TensorSpec(f"{source.module}.weight", self.codes, source.shape),
            SCALES: TensorSpec(f"{source.module}.weight_scale", scales.dtype, shape),
        }

    def quantization_config(self, selection: Selection) -> Json:
        config: Json = {
            "quant_method": _METHOD,
            "format": _FORMATS[self.codes],
            "quantization_status": "compressed",
            "config_groups": {"group_0": _group(self.codes, self.block, not self.static)},
            "ignore": skip_list.with_in_memory_names(skip_list.exact_names(selection), self.family),
        }
        if (scales := self.kv_scales()) or self.measures_cache:
            strategy = "attn_head" if kv_cache.per_head(scales) else "tensor"
            config["kv_cache_scheme"] = Arguments(type="float", strategy=strategy).model_dump(exclude_none=True)
        return config

    def notes(self, selection: Selection) -> Iterable[str]:
        yield from super().notes(selection)
        if self.codes == INT8 and not self.calibrated:
            yield "Engines round the activations too, which ruins some models. Use --calibrate and --check."

    def warnings(self, selection: Selection) -> Iterable[str]:
        yield from super().warnings(selection)
        if selection.quantized_experts:
            if self.codes == INT8:
                yield "INT8 experts do not load in transformers, and SGLang needs `--quantization w8a8_int8`."
            elif self.block.columns:
                yield "Experts in ct-fp8:block do not load in transformers. fp8-block holds the same weights and does."
            elif self.block == TENSOR and not self.static:
                yield "vLLM has few kernels for experts with dynamic per-tensor activations. Prefer ct-fp8:channel."
        if self.family.unlisted_renames:
            yield (
                "transformers renames this model's modules and will not match the ignore list with them. "
                "Load it there with CompressedTensorsConfig(dequantize=True)."
            )
        if missing := kv_cache.missing_scales(self.kv_scales(), self.checkpoint):
            yield (
                f"The source lacks some KV-cache scales: {some_of(missing)}. Engines take 1.0 for them, but "
                "transformers leaves them uninitialized and gives wrong results."
            )
        wider = Scaled(self.codes, self.block, "F32")
        narrowed = [each.module for each in selection.quantized if self.encoding(each) == wider]
        if narrowed and self.model_dtype != "F32":
            yield (
                f"The source's scales are carried over as float32 in {some_of(narrowed)}. Engines use them as "
                "they are; transformers rounds them to the model's dtype unless it dequantizes."
            )
