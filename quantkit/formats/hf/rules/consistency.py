"""Check that a folder's quantization configs, fused groups and scales agree with each other and with the weights."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from quantkit.architectures.fusion import expert_layer, fused_groups
from quantkit.architectures.roles import is_matrix
from quantkit.architectures.side_files import side_json
from quantkit.core.checkpoint import Checkpoint, Json, Weight
from quantkit.core.encoding import Encoding
from quantkit.core.engines import SERVERS, TRANSFORMERS, Scope
from quantkit.core.errors import Finding
from quantkit.encodings.scaled import SCALES, Scaled
from quantkit.formats.hf.configs import quantization_configs
from quantkit.formats.hf.reader import scale_names
from quantkit.formats.hf.rules.dialect import Dialect, engine_findings
from quantkit.io.source import Source
from quantkit.kernels.operand import CHANNEL, TENSOR

_COMPARED_KEYS = ("quant_method", "format", "weight_block_size", "quant_algo", "activation_scheme", "bits")
_MISTRAL_CONFIG = "params.json"


def check_configs(source: Source, checkpoint: Checkpoint, scope: Scope, dialect: Dialect | None) -> Iterator[Finding]:
    configs = list(quantization_configs(source).items())
    remedy = "Remove it, or convert the checkpoint, which drops it."
    kv_cache_only = checkpoint.kv_scales and dialect and not dialect.declares_weights
    if configs and not checkpoint.is_quantized and not kv_cache_only:
        place = configs[0][0]
        message = f"{place} declares a quantization, but no weight is quantized, so engines would misload the weights."
        yield Finding("config-without-codes", place, message, remedy, repairable=True)
    if dialect and configs[0][0] == "compression_config":
        message = "compression_config is ignored, so the quantized codes are loaded as plain weights."
        yield from engine_findings(scope.among(TRANSFORMERS), "config-rejected", configs[0][0], message, dialect.repair)
    for place, config in configs[1:]:
        if difference := _first_difference(configs[0][1], config):
            message = f"{place} disagrees with {configs[0][0]}, and loaders differ in which they follow: {difference}."
            yield Finding("configs-disagree", place, message, remedy, repairable=True)
    if not configs and side_json(checkpoint, _MISTRAL_CONFIG).get("quantization"):
        message = f"{_MISTRAL_CONFIG} declares a quantization, but config.json and the weights have none."
        yield Finding("configs-disagree", _MISTRAL_CONFIG, message, "Remove that key, or the file.", "warning")


def _first_difference(first: Json, second: Json) -> str | None:
    ours, theirs = map(_normalized, (first, second))
    if "bits" in ours and ours["bits"] == theirs.get("bits") and not second.get("quant_method"):
        del theirs["quant_method"]  # older sidecar files name no method
    differing = [key for key in _COMPARED_KEYS if key in ours and key in theirs and ours[key] != theirs[key]]
    return next((f"{key} is {theirs[key]} against {ours[key]}" for key in differing), None)


def _normalized(config: Json) -> dict[str, str]:
    nested = config.get("quantization")
    settings = {**config, **nested} if isinstance(nested, dict) else config
    settings = {"bits": settings.get("w_bit"), **settings}
    found = {key: str(settings[key]).lower().replace("_", "-") for key in _COMPARED_KEYS if settings.get(key)}
    method = found.get("quant_method") or ("modelopt" if "quant_algo" in found else f"{found.get('bits', 'other')}-bit")
    return found | {"quant_method": "modelopt" if method.startswith("modelopt") else method}


def check_groups(checkpoint: Checkpoint) -> Iterator[Finding]:
    if not checkpoint.is_quantized:
        return
    layers: dict[str | None, dict[str, Weight]] = defaultdict(dict)
    for name, weight in checkpoint.weights.items():
        if is_matrix(weight):
            layers[expert_layer(name)][weight.module] = weight
    others = layers.pop(None, {})
    groups = {group.names[0]: [others[module] for module in group.modules] for group in fused_groups(others)}
    for name, weights in (groups | {str(layer): list(each.values()) for layer, each in layers.items()}).items():
        schemes = {encoding.label: weight for encoding, weight in {w.encoding: w for w in weights}.items()}
        if len({_scheme_label(weight.encoding) for weight in schemes.values()}) > 1:
            mix = " and ".join(f"{weight.module} is {label}" for label, weight in schemes.items())
            yield Finding(
                "fused-group-mixed",
                min(schemes.values(), key=lambda weight: weight.encoding.quantized).module,
                f"vLLM and SGLang load {name} as one module with one scheme, but {mix}.",
                "Convert it again, which gives the whole group one scheme.",
                repairable=True,
            )


def _scheme_label(encoding: Encoding) -> str | None:
    """Return a label that differs only between encodings that engines treat as different schemes."""
    if isinstance(encoding, Scaled):
        return replace(encoding, power_of_two=False).label
    return encoding.label if encoding.quantized else None


def check_scales(source: Source, checkpoint: Checkpoint, scope: Scope, dialect: Dialect) -> Iterator[Finding]:
    scaled = [weight for weight in checkpoint.weights.values() if isinstance(weight.encoding, Scaled)]
    if scope.engines:
        yield from _check_scale_tensors(source, scaled, scope, dialect)
    for weight in checkpoint.weights.values():
        module, scheme = weight.module, checkpoint.activations_of(weight)
        if not scheme or scheme.dynamic or (scheme.rounding and scheme.obstacle) or module in checkpoint.input_scales:
            continue
        if not any(name.startswith(expert_layer(module) or module) for name in checkpoint.input_scales):
            message = f"The config has static activations, but {module} has no scale for its inputs."
            remedy = f"`quantkit convert SRC DST --to {dialect.nearest_format}` writes a config that needs none."
            yield Finding("missing-scale", module, message, remedy, repairable=True)
    if scope.values:
        yield from _check_scale_values(checkpoint, scaled, scope, dialect)


def _check_scale_tensors(source: Source, scaled: list[Weight], scope: Scope, dialect: Dialect) -> Iterator[Finding]:
    tensors = source.shards.tensors
    accepted = {engine: dialect.scale_names(engine) for engine in scope.engines}
    for weight in (weight for weight in scaled if len(weight.shape) == 2):
        [name] = scale_names(weight.module, weight.shape, tensors)
        leaf, stored = name.rpartition(".")[2], tensors[name]
        if engines := [engine for engine, names in accepted.items() if leaf not in names]:
            message = f"{name} is not loaded: the scale must be called {accepted[engines[0]][0]}."
            yield from engine_findings(engines, "scale-name", name, message, dialect.repair)
        if stored.dtype == "U8":
            message = f"the exponents in {name} are misread as the scales themselves, since they are stored as U8."
            yield from engine_findings(scope.among(*SERVERS), "scale-dtype", name, message, dialect.repair)
        assert isinstance(weight.encoding, Scaled)
        wanted = {CHANNEL: (weight.shape[0], 1), TENSOR: (1,)}.get(weight.encoding.block)
        if wanted and stored.shape != wanted and dialect.exact_scale_shapes:
            message = f"{name} must be {list(wanted)}, not {list(stored.shape)}."
            yield from engine_findings(scope.among(TRANSFORMERS), "scale-shape", name, message, dialect.repair)


def _check_scale_values(
    checkpoint: Checkpoint, scaled: list[Weight], scope: Scope, dialect: Dialect
) -> Iterator[Finding]:
    import numpy as np

    assert scope.values
    declares_ue8m0 = bool(checkpoint.activations and checkpoint.activations.power_of_two)
    for weight in scaled:
        negative = not_ue8m0 = False
        for piece in scope.values(weight.parts[SCALES]):
            negative |= bool((piece < 0).any())
            not_ue8m0 |= declares_ue8m0 and bool((np.frexp(piece[np.isfinite(piece) & (piece > 0)])[0] != 0.5).any())
        if negative:
            message = f"{weight.module} has negative scales, which kernels that requantize at load do not expect."
            yield Finding("scale-not-positive", weight.module, message, "Export the model again.", "warning")
        if not_ue8m0:
            message = f"The config says scale_fmt: ue8m0, but {weight.module} has scales that are not powers of two."
            remedy = f"`quantkit convert SRC DST --to {dialect.nearest_format}` requantizes those blocks."
            yield Finding("scale-not-power-of-two", weight.module, message, remedy, repairable=True)
