"""Pydantic models of the compressed-tensors config.

The compressed-tensors library takes seconds to import, so these models read and write the config instead. The tests
check them against the library's schema.
"""

from typing import Any, Literal, Self

from pydantic import PositiveInt, field_validator, model_validator

from quantkit.core.checkpoint import Json
from quantkit.core.errors import Finding, refusal
from quantkit.encodings.scaled import FP8, INT8
from quantkit.formats.hf.configs import has_settings, quant_method, read_config
from quantkit.io.json_files import Config
from quantkit.io.source import Source
from quantkit.kernels.operand import CHANNEL, TENSOR, Block

METHOD = "compressed-tensors"
PACKED_INTEGERS = "pack-quantized"
CONTAINERS = {FP8: "float-quantized", INT8: "int-quantized"}
"""The config's `format` for each type of 8-bit codes."""
_EIGHT_BIT_FORMATS = {None, "naive-quantized", "mixed-precision", "dense", *CONTAINERS.values()}


class Arguments(Config):
    """How weights, activations or the KV cache are quantized."""

    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    dynamic: bool | Literal["local"] = False
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    scale_dtype: str | None = None

    @field_validator("type", "strategy", mode="before")
    @classmethod
    def _lower_case(cls, value: Any) -> Any:
        return value.lower() if isinstance(value, str) else value

    @field_validator("block_structure", mode="before")
    @classmethod
    def _split_block_string(cls, value: Any) -> Any:
        return value.split("x") if isinstance(value, str) else value

    @model_validator(mode="after")
    def _require_sizes(self) -> Self:
        if self.strategy == "block" and not self.block_structure:
            raise ValueError("strategy block needs a block_structure")
        if self.layout in ("group", "tensor_group") and (self.group_size or 0) < 1:
            raise ValueError(f"strategy {self.layout} needs a positive group_size")
        return self

    @property
    def codes(self) -> str:
        return FP8 if self.type == "float" else INT8

    @property
    def layout(self) -> str:
        """The `strategy`, or the one that `group_size` implies when none is given."""
        return self.strategy or {None: "tensor", -1: "channel"}.get(self.group_size, "group")

    @property
    def block(self) -> Block | None:
        blocks = Block(*self.block_structure) if self.block_structure else None
        by_strategy = {"tensor": TENSOR, "channel": CHANNEL, "group": Block(1, self.group_size), "block": blocks}
        return by_strategy.get(self.layout)


class Group(Config):
    targets: tuple[str, ...] = ("Linear",)
    weights: Arguments | None = None
    input_activations: Arguments | None = None
    format: str | None = None

    @property
    def is_eight_bit(self) -> bool:
        """Whether the group's weights are FP8 or INT8 with float scales, which the built-in formats read."""
        weights = self.weights
        return bool(
            weights
            and self.format in _EIGHT_BIT_FORMATS
            and weights.num_bits == 8
            and weights.type in ("int", "float")
            and weights.block
            and (weights.symmetric or weights.type == "float")
            and weights.scale_dtype != "torch.uint8"
        )


def eight_bit_group(codes: str, block: Block, dynamic: bool = True) -> Json:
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
    "FP8": eight_bit_group(FP8, TENSOR, dynamic=False),
    "FP8_DYNAMIC": eight_bit_group(FP8, CHANNEL),
    "FP8_BLOCK": eight_bit_group(FP8, Block(128, 128)),
    "W8A8": eight_bit_group(INT8, CHANNEL),
    "INT8": eight_bit_group(INT8, CHANNEL),
    "W8A16": {"weights": {"strategy": "group", "group_size": 128}},
    "W4A16": {"weights": {"num_bits": 4, "strategy": "group", "group_size": 128}},
    "UNQUANTIZED": {},
}


class CompressedConfig(Config):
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
        named = {key: group for key, group in groups.items() if isinstance(group, list) and key.upper() in _PRESETS}
        return groups | {key: _PRESETS[key.upper()] | {"targets": list(map(str, named[key]))} for key in named}

    @property
    def groups(self) -> dict[str, Group]:
        """The groups that quantize weights. A group without a `format` takes the config's."""
        found = self.config_groups.items()
        return {key: g.model_copy(update={"format": g.format or self.format}) for key, g in found if g.weights}

    @property
    def fp8_cache(self) -> bool:
        cache = self.kv_cache_scheme
        return cache is None or (cache.codes, cache.num_bits) == (FP8, 8)


def compressed_config(source: Source) -> CompressedConfig | None:
    """Return the source's compressed-tensors config, or None if it has another `quant_method`."""
    if quant_method(source).replace("_", "-") != METHOD:
        return None
    config = read_config(source, CompressedConfig)
    sparsity = config.sparsity_config
    # Under the format "dense", the zeros are stored like any other weights, and the rest only describes them.
    if sparsity and not (isinstance(sparsity, dict) and str(sparsity.get("format", "dense")).lower() == "dense"):
        message = f"{source.path} has a sparsity_config whose format is not dense, which quantkit cannot unpack."
        raise refusal(Finding("unknown-format", "sparsity_config", message, "Use a model that is stored dense."))
    if has_settings(config.transform_config):
        message = f"{source.path} has a transform_config, which quantkit cannot apply."
        raise refusal(Finding("unknown-format", "transform_config", message, "Use a model without one."))
    return config
