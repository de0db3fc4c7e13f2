"""What NVIDIA's ModelOpt exports, with its config inline or in hf_quant_config.json."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import Any

from quantkit.architectures.config import find_quantization_config
from quantkit.checkpoint import Activations, Checkpoint, Json
from quantkit.encodings.scaled import FP8
from quantkit.findings import Finding
from quantkit.format import Format
from quantkit.formats.hf.reader import Declared, read_checkpoint
from quantkit.hookspecs import API_VERSION, hookimpl
from quantkit.jsonfiles import Config, parse_config
from quantkit.kernels import CHANNEL, TENSOR
from quantkit.scope import SERVERS, Scope
from quantkit.source import Source

_ALGORITHMS = {
    "FP8": (TENSOR, Activations(FP8, "tensor", dynamic=False)),
    "FP8_PER_CHANNEL_PER_TOKEN": (CHANNEL, Activations(FP8, "token")),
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


def _settings(source: Source) -> Json:
    raw = find_quantization_config(source) or {}
    is_modelopt = str(raw.get("quant_method") or "modelopt").lower().startswith("modelopt")
    return (raw.get("quantization") or raw) if is_modelopt else {}


def _read_config(source: Source) -> ModelOptConfig | None:
    settings = _settings(source)
    return parse_config(ModelOptConfig, settings, f"The ModelOpt config of {source.path}") if settings else None


class ModelOptFormat(Format):
    """Subclasses give `algorithms`, `read` and `nearest`."""

    writable = False
    engines = SERVERS
    algorithms: tuple[str, ...]
    """The values of `quant_algo` that it reads, in upper case."""

    @abstractmethod
    def read(self, source: Source, algorithm: str, fp8_cache: bool) -> Checkpoint:
        """`fp8_cache` is false if the config gives the KV cache another type."""

    @abstractmethod
    def nearest(self, checkpoint: Checkpoint) -> str:
        """The `--to` that keeps its weights, for messages."""

    def detect(self, source: Source) -> bool:
        config = _read_config(source)
        return config is not None and config.quant_algo.upper() in self.algorithms

    def open(self, source: Source) -> Checkpoint:
        config = _read_config(source)
        assert config
        return self.read(source, config.quant_algo.upper(), config.fp8_cache)

    def validate(self, source: Source, checkpoint: Checkpoint, scope: Scope) -> Iterable[Finding]:
        from quantkit.formats.hf.rules import check_folder, fp8

        dialect = fp8.ModelOptDialect(_settings(source), checkpoint, self.nearest(checkpoint))
        return check_folder(source, checkpoint, scope, dialect)


class ModelOptFp8(ModelOptFormat):
    name = "modelopt-fp8"
    summary = "NVIDIA ModelOpt FP8 with a scale per tensor or channel."
    algorithms = tuple(_ALGORITHMS)

    def read(self, source: Source, algorithm: str, fp8_cache: bool) -> Checkpoint:
        block, activations = _ALGORITHMS[algorithm]
        return read_checkpoint(source, Declared(self.name, {FP8: (block,)}, activations, fp8_cache))

    def nearest(self, checkpoint: Checkpoint) -> str:
        return "ct-fp8:channel" if checkpoint.activations and checkpoint.activations.dynamic else "ct-fp8:tensor"


QUANTKIT_API = API_VERSION


@hookimpl
def quantkit_formats() -> list[Format]:
    return [ModelOptFp8()]
