"""The base class of the schemes that write compressed-tensors, and the options that they share."""

from abc import abstractmethod
from collections.abc import Iterable
from functools import cached_property
from typing import Literal

from pydantic import Field, field_validator

from quantkit.architectures.config import integer
from quantkit.architectures.fusion import fused_rows
from quantkit.architectures.roles import is_mtp_tensor
from quantkit.core.checkpoint import Checkpoint, Json, Weight
from quantkit.core.errors import CheckpointError, UsageError
from quantkit.core.layout import CACHED_VALUES, KEYS
from quantkit.core.stored_tensor import StoredTensor
from quantkit.encodings.scaled import Scaled
from quantkit.formats.base import Options, Request
from quantkit.formats.compressed.config import METHOD, PACKED_INTEGERS, Arguments
from quantkit.formats.hf import kv_cache, sglang
from quantkit.formats.hf.blocks import unsupported_reason
from quantkit.formats.hf.scheme import Scheme, StaticScale
from quantkit.formats.hf.selection import Selection, skip_list, with_in_memory_names
from quantkit.formats.patterns import parse_rules


class CacheOptions(Options):
    kv_cache: Literal["fp8"] | None = Field(None, description="fp8 adds scales for an FP8 KV cache. Needs --calibrate.")
    types: str | None = Field(
        default=None,
        description="Other types for some modules, as PATTERN=TYPE,... such as down_proj=w8a16,layers.0=bf16. A "
        "pattern is as for --skip. The last that matches wins.",
    )

    @field_validator("types")
    @classmethod
    def _check_types(cls, text: str | None) -> str | None:
        parse_rules(text)
        return text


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
