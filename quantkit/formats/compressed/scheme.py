"""Writing a compressed-tensors folder, whatever its weights are: the config's envelope and the KV cache."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import Literal

from pydantic import Field

from quantkit.architectures.config import integer
from quantkit.architectures.roles import is_mtp_tensor
from quantkit.core.checkpoint import Checkpoint, Json, Weight
from quantkit.core.errors import CheckpointError, UsageError
from quantkit.core.layout import CACHED_VALUES, KEYS
from quantkit.core.names import some_of
from quantkit.core.stored_tensor import StoredTensor
from quantkit.encodings.scaled import Scaled
from quantkit.formats.base import Options, Request
from quantkit.formats.compressed.config import METHOD, Arguments
from quantkit.formats.hf import kv_cache, skip_list
from quantkit.formats.hf.scheme import Scheme, StaticScale
from quantkit.formats.hf.selection import Selection
from quantkit.formats.hf.unsupported import unsupported_reason


class CacheOptions(Options):
    kv_cache: Literal["fp8"] | None = Field(None, description="fp8 adds scales for an FP8 KV cache. Needs --calibrate.")


def require_calibration(request: Request, key: str) -> None:
    """Refuse this option without --calibrate."""
    if getattr(request.options, key, None) not in (None, "dynamic", 0) and not request.calibrated:
        raise UsageError(f"-o {key} is measured on text. Add --calibrate FILE.")


class CompressedScheme(Scheme):
    """Subclasses give `container`, `encoding` and `arguments`. Options that extend `CacheOptions` are honoured."""

    container: str
    """The config's `format`."""

    def __init__(self, checkpoint: Checkpoint, request: Request) -> None:
        super().__init__(checkpoint, request)
        require_calibration(request, "kv_cache")
        self._measures_cache = isinstance(request.options, CacheOptions) and bool(request.options.kv_cache)
        self._layers = integer(checkpoint.config, "num_hidden_layers")
        if self._measures_cache and not kv_cache.has_own(checkpoint, "k_proj"):
            raise CheckpointError(
                "-o kv_cache needs an o_proj and a k_proj or qkv_proj in every attention layer, and this model has "
                "latent attention, shares keys between layers or names them otherwise. Convert without it."
            )

    @abstractmethod
    def arguments(self) -> Json:
        """The `weights` of the config's one group, and its `input_activations` if it has any."""

    def input_scale(self, module: str) -> StaticScale | None:
        """What calibration is to measure of a quantized module's inputs."""
        return None

    def obstacle(self, source: Weight, fused: bool) -> str | None:
        of_plugin = not isinstance(self.encoding(source), Scaled)
        if of_plugin and (reason := unsupported_reason(self.family, None, source, fused)):
            return reason
        if self.input_scale(source.module) and is_mtp_tensor(source.name, self._layers):
            return "calibration does not run it, so it would have no activation scale"
        return super().obstacle(source, fused)

    def kv_scales(self) -> dict[str, StoredTensor]:
        return {} if self._measures_cache else super().kv_scales()

    def static_scales(self, selection: Selection) -> Iterable[StaticScale]:
        yield from filter(None, (self.input_scale(weight.module) for weight in selection.quantized))
        for module in kv_cache.attention_modules(self.checkpoint) if self._measures_cache else ():
            for kind, leaf in ((KEYS, "k_scale"), (CACHED_VALUES, "v_scale")):
                yield StaticScale(module, f"{module}.{leaf}", self.model_dtype, kind=kind)

    @property
    def wants_split_experts(self) -> bool:
        return self.family.split_under_compressed_tensors

    def quantization_config(self, selection: Selection) -> Json:
        config: Json = {
            "quant_method": METHOD,
            "format": self.container,
            "quantization_status": "compressed",
            "config_groups": {"group_0": {"targets": ["Linear"], **self.arguments()}},
            "ignore": skip_list.with_in_memory_names(skip_list.exact_names(selection), self.family),
        }
        if (scales := self.kv_scales()) or self._measures_cache:
            strategy = "attn_head" if kv_cache.per_head(scales) else "tensor"
            config["kv_cache_scheme"] = Arguments(type="float", strategy=strategy).model_dump(exclude_none=True)
        return config

    def warnings(self, selection: Selection) -> Iterable[str]:
        yield from super().warnings(selection)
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
