"""FP8 as NVIDIA's ModelOpt exports it, with its config inline or in hf_quant_config.json."""

from collections.abc import Iterable
from typing import Any

from quantkit.architectures.config import find_quantization_config
from quantkit.checkpoint import Activations, Checkpoint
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


def _read_config(source: Source) -> ModelOptConfig | None:
    raw = find_quantization_config(source) or {}
    if not raw or not str(raw.get("quant_method") or "modelopt").lower().startswith("modelopt"):
        return None
    config = parse_config(ModelOptConfig, raw.get("quantization") or raw, f"The ModelOpt config of {source.path}")
    return config if config.quant_algo.upper() in _ALGORITHMS else None


class ModelOptFp8(Format):
    name = "modelopt-fp8"
    summary = "NVIDIA ModelOpt FP8 with a scale per tensor or channel."
    writable = False
    engines = SERVERS

    def detect(self, source: Source) -> bool:
        return _read_config(source) is not None

    def open(self, source: Source) -> Checkpoint:
        config = _read_config(source)
        assert config
        block, activations = _ALGORITHMS[config.quant_algo.upper()]
        return read_checkpoint(source, Declared(self.name, {FP8: (block,)}, activations, config.fp8_cache))

    def validate(self, source: Source, checkpoint: Checkpoint, scope: Scope) -> Iterable[Finding]:
        from quantkit.formats.hf.rules import check_folder, fp8

        raw = find_quantization_config(source) or {}
        per_token = checkpoint.activations and checkpoint.activations.strategy == "token"
        dialect = fp8.ModelOptDialect(
            raw.get("quantization") or raw, checkpoint, "ct-fp8:channel" if per_token else "ct-fp8:tensor"
        )
        return check_folder(source, checkpoint, scope, dialect)


QUANTKIT_API = API_VERSION


@hookimpl
def quantkit_formats() -> list[Format]:
    return [ModelOptFp8()]
