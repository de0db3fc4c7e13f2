"""Read the exports of NVIDIA ModelOpt, whose config is in config.json or in hf_quant_config.json."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import Any

from quantkit.core.checkpoint import Activations, Checkpoint, Json
from quantkit.core.engines import SERVERS, Scope
from quantkit.core.errors import Finding
from quantkit.core.hookspecs import API_VERSION, hookimpl
from quantkit.encodings.scaled import FP8
from quantkit.formats.base import Format
from quantkit.formats.hf.configs import quant_method, quantization_config
from quantkit.formats.hf.reader import DeclaredScheme, read_checkpoint
from quantkit.formats.hf.rules import check_folder, matching
from quantkit.formats.hf.rules.dialect import Dialect, Matcher
from quantkit.io.json_files import Config, parse_config
from quantkit.io.source import Source
from quantkit.kernels.operand import CHANNEL, TENSOR, Block


class ModelOptDialect(Dialect):
    list_key = "exclude_modules"

    def entries(self, engine: str) -> list[str]:
        return matching.as_list(self.config.get("exclude_modules") or self.config.get("ignore"))

    def skips(self, engine: str) -> Matcher:
        return matching.substring_or_glob(self.entries(engine))

    def scale_names(self, engine: str) -> tuple[str, ...]:
        return ("weight_scale",)


_ALGORITHMS = {
    "FP8": (TENSOR, Activations(FP8, "tensor", dynamic=False)),
    "FP8_PER_CHANNEL_PER_TOKEN": (CHANNEL, Activations(FP8, "token")),
    "FP8_PB_WO": (Block(128, 128), Activations(FP8, "group", group_size=128)),  # engines round the inputs all the same
}


class ModelOptConfig(Config):
    quant_algo: str = ""
    kv_cache_quant_algo: str | None = None
    kv_cache_scheme: str | dict[str, Any] | None = None

    @property
    def fp8_cache(self) -> bool:
        cache = self.kv_cache_quant_algo or self.kv_cache_scheme or "FP8"
        if isinstance(cache, str):
            return cache.upper() == "FP8"
        return (cache.get("type", "float"), cache.get("num_bits", 8)) == ("float", 8)


def _raw_config(source: Source) -> Json:
    """Return the ModelOpt settings, which hf_quant_config.json nests under "quantization"."""
    config = quantization_config(source)
    return config.get("quantization") or config


def _parsed_config(source: Source) -> ModelOptConfig:
    return parse_config(ModelOptConfig, _raw_config(source), f"The ModelOpt config of {source.path}")


class ModelOptFormat(Format):
    """Base class of the formats that ModelOpt exports. Subclasses define `algorithms`, `read` and `nearest`."""

    writable = False
    engines = SERVERS
    algorithms: tuple[str, ...]
    """The values of `quant_algo` that the format reads, in upper case."""

    @abstractmethod
    def read(self, source: Source, algorithm: str, fp8_cache: bool) -> Checkpoint:
        """Open the source. `fp8_cache` is false if the config declares a KV cache that is not FP8."""

    @abstractmethod
    def nearest(self, checkpoint: Checkpoint) -> str:
        """Return the `--to` value that preserves the checkpoint's weights, for use in remedies."""

    def detect(self, source: Source) -> bool:
        method = quant_method(source) or "modelopt"  # hf_quant_config.json has no quant_method
        return method.startswith("modelopt") and _parsed_config(source).quant_algo.upper() in self.algorithms

    def open(self, source: Source) -> Checkpoint:
        config = _parsed_config(source)
        return self.read(source, config.quant_algo.upper(), config.fp8_cache)

    def validate(self, source: Source, checkpoint: Checkpoint, scope: Scope) -> Iterable[Finding]:
        dialect = ModelOptDialect(_raw_config(source), checkpoint, self.nearest(checkpoint))
        return check_folder(source, checkpoint, scope, dialect)


class ModelOptFp8(ModelOptFormat):
    name = "modelopt-fp8"
    summary = "NVIDIA ModelOpt FP8 with a scale per tensor, channel or block."
    algorithms = tuple(_ALGORITHMS)

    def read(self, source: Source, algorithm: str, fp8_cache: bool) -> Checkpoint:
        block, activations = _ALGORITHMS[algorithm]
        return read_checkpoint(source, DeclaredScheme(self.name, {FP8: (block,)}, activations, fp8_cache))

    def nearest(self, checkpoint: Checkpoint) -> str:
        strategy = checkpoint.activations.strategy if checkpoint.activations else ""
        return {"token": "ct-fp8:channel", "group": "ct-fp8:block"}.get(strategy, "ct-fp8:tensor")


QUANTKIT_API = API_VERSION


@hookimpl
def quantkit_formats() -> list[Format]:
    return [ModelOptFp8()]
