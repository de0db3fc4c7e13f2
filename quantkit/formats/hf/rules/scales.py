"""Scales: their names and types as each engine needs them, and under `--deep` their values."""

from collections.abc import Iterator

from quantkit.architectures.fusion import expert_layer
from quantkit.core.checkpoint import Checkpoint, Weight
from quantkit.core.engines import SERVERS, TRANSFORMERS, Scope
from quantkit.core.errors import Finding
from quantkit.encodings.scaled import SCALES, Scaled
from quantkit.formats.hf.reader import scale_names
from quantkit.formats.hf.rules.dialect import Dialect, concerning
from quantkit.io.source import Source
from quantkit.kernels.operand import CHANNEL, TENSOR


def check_scales(source: Source, checkpoint: Checkpoint, scope: Scope, dialect: Dialect) -> Iterator[Finding]:
    scaled = [weight for weight in checkpoint.weights.values() if isinstance(weight.encoding, Scaled)]
    if scope.engines:
        yield from _storage(source, scaled, scope, dialect)
    if (rule := checkpoint.activations) and not rule.dynamic and not (rule.rounding and rule.obstacle):
        quantized = (weight.module for weight in checkpoint.weights.values() if weight.encoding.quantized)
        for module in (each for each in quantized if each not in checkpoint.input_scales):
            if not any(name.startswith(expert_layer(module) or module) for name in checkpoint.input_scales):
                message = f"The config has static activations, but {module} has no scale for its inputs."
                remedy = f"`quantkit convert SRC DST --to {dialect.own_format}` does without them."
                yield Finding("missing-scale", module, message, remedy, repairable=True)
    if scope.values:
        yield from _values(checkpoint, scaled, scope, dialect)


def _storage(source: Source, scaled: list[Weight], scope: Scope, dialect: Dialect) -> Iterator[Finding]:
    tensors = source.shards.tensors
    accepted = {engine: dialect.scale_names(engine) for engine in scope.engines}
    for weight in (weight for weight in scaled if len(weight.shape) == 2):
        [name] = scale_names(weight.module, weight.shape, tensors)
        leaf, stored = name.rpartition(".")[2], tensors[name]
        if engines := [engine for engine, names in accepted.items() if leaf not in names]:
            message = f"{name} is not loaded: the scale must be called {accepted[engines[0]][0]}."
            yield from concerning(engines, "scale-name", name, message, dialect.repair)
        if stored.dtype == "U8":
            message = f"the exponents in {name} are taken for the scales themselves, since they are stored as U8."
            yield from concerning(scope.among(*SERVERS), "scale-dtype", name, message, dialect.repair)
        assert isinstance(weight.encoding, Scaled)
        wanted = {CHANNEL: (weight.shape[0], 1), TENSOR: (1,)}.get(weight.encoding.block)
        if wanted and stored.shape != wanted and dialect.exact_scale_shapes:
            message = f"{name} must be {list(wanted)}, not {list(stored.shape)}."
            yield from concerning(scope.among(TRANSFORMERS), "scale-shape", name, message, dialect.repair)


def _values(checkpoint: Checkpoint, scaled: list[Weight], scope: Scope, dialect: Dialect) -> Iterator[Finding]:
    import numpy as np

    assert scope.values
    claimed = bool(checkpoint.activations and checkpoint.activations.power_of_two)
    for weight in scaled:
        negative = uneven = False
        for piece in scope.values(weight.parts[SCALES]):
            negative |= bool((piece < 0).any())
            uneven |= claimed and bool((np.frexp(piece[np.isfinite(piece) & (piece > 0)])[0] != 0.5).any())
        if negative:
            message = f"{weight.module} has negative scales, which kernels that requantize at load do not expect."
            yield Finding("scale-not-positive", weight.module, message, "Export the model again.", "warning")
        if uneven:
            message = f"The config says scale_fmt: ue8m0, but {weight.module} has scales that are not powers of two."
            remedy = f"`quantkit convert SRC DST --to {dialect.own_format}` encodes those blocks again."
            yield Finding("scale-not-power-of-two", weight.module, message, remedy, repairable=True)
