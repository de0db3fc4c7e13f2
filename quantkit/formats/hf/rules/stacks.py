"""Find experts that an engine needs in another form: stacked, separate or transposed."""

from collections.abc import Collection, Iterator

from quantkit.architectures.config import model_type
from quantkit.architectures.experts import find_stacks
from quantkit.architectures.fusion import expert_layer
from quantkit.architectures.record import Quirks
from quantkit.architectures.registry import quirks_of
from quantkit.core.checkpoint import Checkpoint, Weight
from quantkit.core.engines import SERVERS, SGLANG, TRANSFORMERS, VLLM, Scope
from quantkit.core.errors import Finding
from quantkit.encodings.scaled import Scaled
from quantkit.formats.hf.reader import scale_names
from quantkit.formats.hf.rules.dialect import Dialect, engine_findings, use_instead
from quantkit.io.source import Source

_CODE = "experts-unsupported"
_NATIVE = "mxfp4"  # every engine loads the family that is published in it


def check_stacks(
    source: Source, checkpoint: Checkpoint, matrices: list[Weight], scope: Scope, dialect: Dialect | None
) -> Iterator[Finding]:
    quirks = quirks_of(checkpoint.config)
    wants_stacks = quirks.stacks and not (dialect and dialect.splits_experts)
    static = _with_global_inputs(checkpoint)
    if quirks.transposed_at_load:
        yield from _check_orientation(checkpoint, scope)
    for layer, weight in {expert_layer(weight.name): weight for weight in matrices}.items():
        faults = {}
        if layer and len(weight.shape) == 2 and wants_stacks:
            engines = (TRANSFORMERS, *(SERVERS if quirks.quantized_stacks else ()))
            faults = dict.fromkeys(engines, f"{layer} is left uninitialized: this model's experts load only stacked.")
        elif layer and len(weight.shape) == 3 and isinstance(weight.encoding, Scaled):
            engines = (TRANSFORMERS, *_servers_against(quirks, checkpoint.format, weight, source.shards.tensors))
            faults = dict.fromkeys(engines, f"the scales of the stacked experts in {layer} are not loaded.")
            if VLLM in scope.engines and VLLM not in faults and quirks.stack_scales and (scope.tp or 1) > 1:
                message = f"the stacked scales of {layer} cannot be split at --tp {scope.tp}."
                yield from engine_findings([VLLM], _CODE, layer, message, "Serve it with `--enable-expert-parallel`.")
        if layer and layer in static:
            message = f"the static activation scales of {layer} have no place in this model's loader."
            yield from engine_findings(scope.among(VLLM), _CODE, layer, message, use_instead(VLLM, "nvfp4"))
        for engine in scope.among(*faults):
            remedy = _remedy(engine, quirks, checkpoint, dialect)
            yield from engine_findings([engine], _CODE, str(layer), faults[engine], remedy)


def _check_orientation(checkpoint: Checkpoint, scope: Scope) -> Iterator[Finding]:
    """vLLM and SGLang transpose each of this family's stacks, and transformers only those whose shapes do not fit."""
    for layer, stacking, weights in find_stacks(checkpoint.weights):
        if not stacking[0].transposed:
            message = f"the stacks of {layer} do not load: they are [out, in], and the model is published as [in, out]."
            remedy = "Convert with `--to ct-fp8` and without `--skip experts`, which splits them."
            yield from engine_findings(scope.among(*SERVERS), _CODE, layer, message, remedy)
        elif any(weight.shape[1] == weight.shape[2] for weight in weights):
            message = f"a square stack of {layer} is not transposed, so the model gives wrong answers with no error."
            yield from engine_findings(scope.among(TRANSFORMERS), _CODE, layer, message, "Use vLLM or SGLang.")


def _with_global_inputs(checkpoint: Checkpoint) -> set[str | None]:
    """Return the layers of experts with NVFP4's activation scales, if vLLM's class for the model cannot load those."""
    scales = checkpoint.input_scales.values() if model_type(checkpoint.config) == "granitemoehybrid" else ()
    return {expert_layer(scale.name) for scale in scales if scale.name.endswith(".input_global_scale")}


def _servers_against(quirks: Quirks, format: str, stack: Weight, tensors: Collection[str]) -> Iterator[str]:
    """Yield the servers that do not load this FP8 or INT8 stack, in a family whose experts they need stacked."""
    if not quirks.quantized_stacks:
        return
    [scale] = scale_names(stack.module, stack.shape, tensors)
    expected = [f"{stack.module}.weight_scale", f"{stack.module}.weight_scale_inv"]
    for usual, loaded in quirks.stack_scales:
        expected = [name.replace(usual, loaded) for name in expected]
    if format not in quirks.quantized_stacks or scale not in expected:
        yield VLLM
    if not (quirks.stack_scales and scale == f"{stack.module}_scale_inv"):
        yield SGLANG


def _remedy(engine: str, quirks: Quirks, checkpoint: Checkpoint, dialect: Dialect | None) -> str:
    if not quirks.stacks:
        return dialect.repair if dialect else ""
    if not checkpoint.is_quantized:
        return "`quantkit convert SRC DST --to bf16` stacks them."
    if _NATIVE in quirks.quantized_stacks or (engine == VLLM and quirks.quantized_stacks):
        return use_instead(engine, quirks.quantized_stacks[0])
    return use_instead(engine, "ct-fp8 --skip experts")
