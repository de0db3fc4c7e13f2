"""How engines read a compressed-tensors config."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache, cached_property

from pydantic import ValidationError

from quantkit.architectures.config import integer
from quantkit.architectures.fusion import expert_layer, fused_rows
from quantkit.architectures.registry import quirks_of
from quantkit.architectures.roles import is_mtp_tensor
from quantkit.core.checkpoint import Checkpoint, Json, Weight
from quantkit.core.engines import SERVERS, SGLANG, TRANSFORMERS, VLLM, Scope
from quantkit.core.errors import Finding, Severity
from quantkit.core.names import some_of
from quantkit.encodings.scaled import INT8, SCALES, Scaled
from quantkit.formats.compressed.config import PACKED_INTEGERS, CompressedConfig, Group
from quantkit.formats.hf import kv_cache, sglang
from quantkit.formats.hf.blocks import find_unsupported
from quantkit.formats.hf.rules import matching
from quantkit.formats.hf.rules.dialect import Dialect, Matcher, engine_findings, use_instead
from quantkit.io.json_files import describe_errors
from quantkit.kernels.operand import TENSOR

_DECODER_LAYERS = ("model.layers.", "model.language_model.layers.")
_LINEAR = "Linear"
LoadCheck = Callable[[str, Weight], Finding | None]
"""Takes an engine and a weight in a plugin's encoding. Returns a finding if the engine cannot load the weight."""


class CompressedDialect(Dialect):
    list_key = "ignore"
    renames_entries = False
    probes_first_expert = True
    exact_scale_shapes = True

    def __init__(self, config: Json, checkpoint: Checkpoint, check_plugin_weight: LoadCheck) -> None:
        super().__init__(config, checkpoint, checkpoint.format)
        self._check_plugin_weight = check_plugin_weight
        assert isinstance(checkpoint.native, CompressedConfig)
        groups = checkpoint.native.groups.values()
        self.declares_weights = bool(groups)
        self.quirks = quirks_of(checkpoint.config)
        self.splits_experts = self.quirks.split_under_compressed_tensors
        self._group_by_target = {target: group for group in reversed(groups) for target in group.targets}
        self._targeted = cache(lambda engine: _matcher(list(self._group_by_target), engine))

    @cached_property
    def _fused_rows(self) -> dict[str, int]:
        return fused_rows(self.checkpoint.weights.values())

    def skips(self, engine: str) -> Matcher:
        entries = matching.as_list(self.config.get("ignore"))
        if engine == SGLANG and self.quirks.misses_model_prefix:
            entries = [each for each in entries if not each.startswith(_DECODER_LAYERS)]
        return (lambda module: _LINEAR) if engine == TRANSFORMERS and _LINEAR in entries else _matcher(entries, engine)

    def targets(self, engine: str, module: str, linear: bool) -> bool:
        return self._group_for(engine, module, linear) is not None

    def _group_for(self, engine: str, module: str, linear: bool) -> Group | None:
        """Return the config group that targets a module. A target by name takes precedence over one by class."""
        names = [f"{module}.0.down_proj", module] if module.endswith(".experts") else [module]
        by_class = _LINEAR if linear else "Embedding" if "embed" in module else "ParallelLMHead"
        return self._group_by_target.get(next(filter(None, map(self._targeted(engine), names)), by_class))

    def scale_names(self, engine: str) -> tuple[str, ...]:
        return ("weight_scale",)

    def obstacles(self, engine: str, weight: Weight) -> Iterator[Finding]:
        module, encoding, activations = weight.module, weight.encoding, self.checkpoint.activations
        group = self._group_for(engine, module, linear=True) if len(weight.shape) == 2 else None
        if group and not _matches_stored(group, weight):
            message = f"{module} is stored as {encoding.label}, but the group that targets it has another scheme."
            yield Finding("scheme-mismatch", module, message, "Fix the targets in config_groups.", repairable=True)
        packed = group and group.format == PACKED_INTEGERS and engine == SGLANG and module in self._fused_rows
        if packed and (clause := sglang.marlin_obstacle(self._fused_rows[module], weight.shape[1])):
            message = f"{module} does not load: the engine {clause}."
            yield from engine_findings([engine], "unaligned", module, message, self.repair)
        by_row = group and group.format == PACKED_INTEGERS and group.weights and group.weights.layout == "channel"
        if by_row and engine == VLLM and lacks_marlin(weight):
            message = "experts with a scale for each row need a hidden size that 128 divides."
            yield from engine_findings([engine], "experts-unsupported", module, message, use_instead(engine, "ct-fp8"))
        if not isinstance(encoding, Scaled):
            yield from filter(None, [self._check_plugin_weight(engine, weight)])
            if (found := find_unsupported(self.quirks, None, weight, fused=False)) and found.engine == engine:
                message = f"{module} does not load: the engine {found.clause}."
                yield from engine_findings([engine], "module-unsupported", module, message, self.repair)
            return
        if engine == TRANSFORMERS and encoding.block.columns and weight.shape[-1] % encoding.block.columns:
            message = f"{module} runs only dequantized, since its inputs do not divide into blocks."
            remedy = "Load it with CompressedTensorsConfig(dequantize=True)."
            yield from engine_findings([engine], "ragged-blocks", module, message, remedy)
        if not (layer := expert_layer(weight.name)):
            return

        def report(message: str, remedy: str, severity: Severity = "error") -> list[Finding]:
            return engine_findings([engine], "experts-unsupported", layer, f"{layer} {message}", remedy, severity)

        if engine == TRANSFORMERS and (encoding.codes == INT8 or encoding.block.columns) and not self.splits_experts:
            yield from report(f"does not load as {encoding.label}.", use_instead(engine, "ct-fp8"))
        elif engine == SGLANG and encoding.codes == INT8:
            remedy = f"{use_instead(engine, 'ct-fp8')} Or serve this one with `--quantization w8a8_int8`."
            yield from report("does not load as INT8 by default.", remedy)
        elif engine in SERVERS and encoding.block == TENSOR and activations:
            if activations.strategy != "tensor":
                yield from report("needs per-tensor activations with per-tensor weights.", self.repair)
            elif activations.dynamic and engine == VLLM:
                yield from report("has few kernels for dynamic activations.", "Prefer ct-fp8:channel.", "warning")

    def check_config(self, scope: Scope) -> Iterator[Finding]:
        config = self.config
        groups, cache = config.get("config_groups"), config.get("kv_cache_scheme") or {}
        missing = kv_cache.missing_scales(self.checkpoint.kv_scales, self.checkpoint)
        if config.get("quantization_status") != "compressed" and self.checkpoint.is_quantized:
            requirement = "must be compressed, or the model gives NaN"
            yield from self.rejected(scope.among(TRANSFORMERS), "quantization_status", requirement)
        if not isinstance(config.get("ignore", []), list):
            yield from self.rejected(scope.among(*SERVERS), "ignore", "must be a list")
        if isinstance(groups, Mapping) and any(isinstance(group, list) for group in groups.values()):
            yield from self.rejected(scope.among(*SERVERS), "config_groups", "must hold full groups, not preset names")
        if cache and "symmetric" not in cache:
            yield from self.rejected(scope.among(VLLM), "kv_cache_scheme", "must have the key symmetric")
        if cache.get("strategy") == "attn_head":
            message, remedy = "KV-cache scales per head do not load.", "Convert to fp8-block, which drops them."
            yield from engine_findings(scope.among(SGLANG), "config-rejected", "kv_cache_scheme", message, remedy)
        if cache and (missing or not self.checkpoint.kv_scales) and not cache.get("dynamic"):
            message = f"the KV-cache scales that are not stored stay uninitialized: {some_of(missing or ['all'])}."
            remedy = self.repair
            yield from engine_findings(scope.among(TRANSFORMERS), "missing-scale", "kv_cache_scheme", message, remedy)
        yield from self._check_merged_tensors(scope)
        yield from self._check_mixed_schemes(scope)
        if config.get("sparsity_config") == {}:
            message = 'The config has "sparsity_config": {}, on which vLLM 0.6.6 fails.'
            yield Finding("empty-sparsity-config", "sparsity_config", message, self.repair, "warning", repairable=True)
        yield from self._check_sparsity(scope)
        if scope.values:
            yield from self._check_schema()

    def _check_sparsity(self, scope: Scope) -> Iterator[Finding]:
        sparsity = self.config.get("sparsity_config")
        if isinstance(sparsity, dict) and sparsity.get("targets"):
            groups = self._group_by_target.values()
            is_w8a8 = any(each.is_eight_bit and each.input_activations for each in groups)
            two_of_four = is_w8a8 and sparsity.get("sparsity_structure") == "2:4"
            engines = scope.among(*SERVERS) if two_of_four else scope.among(VLLM)
            yield from self.rejected(engines, "sparsity_config", "is no longer supported, even if its format is dense")

    def _check_merged_tensors(self, scope: Scope) -> Iterator[Finding]:
        """Unless the scheme is FP8, transformers assumes that every tensor which it merges at load is packed."""
        group = self._group_by_target.get(_LINEAR)
        if not (scope.among(TRANSFORMERS) and group and group.weights):
            return
        if (group.weights.type, group.weights.num_bits) == ("float", 8):
            return
        if self.quirks.reshaped_at_load:
            subject, message = "model_type", "this model does not load, as some of its tensors are joined or split."
        elif layer := self._unquantized_experts():
            subject, message = layer, f"{layer} does not load, as it is unquantized beside a scheme other than FP8."
        else:
            return
        remedy = use_instead(TRANSFORMERS, "ct-fp8")
        yield from engine_findings([TRANSFORMERS], "module-unsupported", subject, message, remedy)

    def _check_mixed_schemes(self, scope: Scope) -> Iterator[Finding]:
        """transformers applies one scheme to all experts, and with `dequantize=True` one to all other modules."""
        if not scope.among(TRANSFORMERS) or len(set(self._group_by_target.values())) < 2:
            return
        schemes: dict[bool, set[str]] = {True: set(), False: set()}
        for weight in (each for each in self.checkpoint.weights.values() if each.encoding.quantized):
            schemes[bool(expert_layer(weight.name)) and not self.splits_experts].add(weight.encoding.label)
        if len(schemes[True]) > 1:
            message = "the experts of all layers are decoded alike, and these have different types."
            remedy = f"{use_instead(TRANSFORMERS, 'ct-fp8')} Or pin their type with -o types=experts=TYPE."
            yield from engine_findings([TRANSFORMERS], "experts-unsupported", "config_groups", message, remedy)
        elif len(schemes[False]) > 1:
            message = "CompressedTensorsConfig(dequantize=True) misreads a model with several config groups."
            remedy = "Load it without that setting."
            yield from engine_findings([TRANSFORMERS], "scheme-mismatch", "config_groups", message, remedy, "warning")

    def _unquantized_experts(self) -> str | None:
        """Return a layer of separate, unquantized experts that transformers would stack."""
        layers = integer(self.checkpoint.config, "num_hidden_layers")
        weights = () if self.splits_experts else self.checkpoint.weights.values()
        plain = (each.name for each in weights if len(each.shape) == 2 and not each.encoding.quantized)
        return next((expert_layer(n) for n in plain if ".experts.0." in n and not is_mtp_tensor(n, layers)), None)

    def _check_schema(self) -> Iterator[Finding]:
        from compressed_tensors.quantization import QuantizationConfig  # takes seconds

        # transformers passes only these keys to the library, so other top-level keys are harmless.
        known = {key: value for key, value in self.config.items() if key in QuantizationConfig.model_fields}
        try:
            QuantizationConfig.model_validate(known)
        except (ValueError, KeyError, TypeError) as error:
            cause = describe_errors(error) if isinstance(error, ValidationError) else str(error)
            message = f"The compressed-tensors library rejects the config: {cause}."
            yield Finding("schema", "quantization_config", message, self.repair, repairable=True)


def lacks_marlin(weight: Weight) -> bool:
    """Whether vLLM's Marlin kernel, its only one for packed experts with a scale for each row, refuses this one."""
    is_down = expert_layer(weight.name) and weight.module.endswith(("down_proj", "w2"))
    return bool(is_down and weight.shape[0] % 128)


def _matches_stored(group: Group, weight: Weight) -> bool:
    if not isinstance(weight.encoding, Scaled):
        return not group.is_eight_bit
    if not (group.is_eight_bit and group.weights and group.weights.block):
        return False
    stored = weight.encoding.codes, weight.parts[SCALES].shape
    return (group.weights.codes, group.weights.block.grid(weight.matrix_shape)) == stored


def _matcher(entries: list[str], engine: str) -> Matcher:
    names = matching.dotted(entries, end=True) if engine == SGLANG else matching.exact(entries)
    return matching.any_of(names, matching.prefixed_regex(entries))
