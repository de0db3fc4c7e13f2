"""The base class of quantized formats that are stored as Hugging Face folders, and the layout of their output."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from quantkit.architectures.fusion import expert_layer
from quantkit.architectures.registry import quirks_of
from quantkit.core.checkpoint import Checkpoint, Omission, Weight
from quantkit.core.engines import TRANSFORMERS, Scope
from quantkit.core.errors import CheckpointError, Finding, UsageError
from quantkit.core.layout import INPUTS, KEYS, Layout, ScaleTarget, Transfer
from quantkit.core.names import by_reason, some_of
from quantkit.encodings.dense import VALUES, Dense, dense_weight
from quantkit.encodings.scaled import Scaled
from quantkit.formats.base import Format, Request
from quantkit.formats.hf.configs import quant_method
from quantkit.formats.hf.coverage import check_coverage, covers_most
from quantkit.formats.hf.forecast import engine_findings, with_findings
from quantkit.formats.hf.kv_cache import default_scales
from quantkit.formats.hf.rules import check_folder
from quantkit.formats.hf.rules.loading import check_split_weights
from quantkit.formats.hf.scheme import Scheme, StaticScale
from quantkit.formats.hf.selection import EXPECTED_REASONS, NO_STACKS, Selection, select
from quantkit.formats.hf.stacks import add_dense_stacks, add_stacks
from quantkit.formats.hf.writer import FolderWriter
from quantkit.io.source import Source


class FolderFormat(Format):
    """Safetensors files with a quantization config. Subclasses define `open`, and `scheme` if `writable`."""

    takes_include = True

    def scheme(self, checkpoint: Checkpoint, request: Request) -> Scheme:
        """Return the `Scheme` that quantizes this checkpoint."""
        raise NotImplementedError(f"{self.name} is writable, so it needs a scheme")

    def detect(self, source: Source) -> bool:
        """Return whether the source is in this format: by default, whether its `quant_method` is `name`."""
        return quant_method(source) == self.name.lower()

    def validate(self, source: Source, checkpoint: Checkpoint, scope: Scope) -> Iterable[Finding]:
        return check_folder(source, checkpoint, scope, None)

    def layout(self, checkpoint: Checkpoint, request: Request) -> Layout:
        faults = check_split_weights(checkpoint) if TRANSFORMERS in self.engines else []
        for fault in faults:  # refused unless the servers are known to load the model
            if fault.code not in request.allow and not quirks_of(checkpoint.config).loads_split_experts:
                raise CheckpointError(f"{fault} To write it for other engines, pass --allow {fault.code}.", [fault])
        return with_findings(_lay_out(self, *self.choose_scheme(checkpoint, request)), faults)

    def choose_scheme(self, checkpoint: Checkpoint, request: Request) -> tuple[Scheme, Selection]:
        """Return the scheme and its modules. Use smaller blocks or groups if the default leaves most unquantized."""
        selection = select_for(self, scheme := self.scheme(checkpoint, request))
        for key, size in () if covers_most(selection) else scheme.smaller_sizes():
            if getattr(request.options, key) is None:
                options = request.options.model_copy(update={key: size})
                smaller = self.scheme(checkpoint, replace(request, options=options))
                if covers_most(found := select_for(self, smaller)):
                    return smaller, found
        return scheme, selection


def select_for(format: Format, scheme: Scheme) -> Selection:
    request, obstacle = scheme.request, partial(obstacle_of, format, scheme)
    return select(scheme.checkpoint, request.skip, obstacle, not scheme.wants_split_experts, request.include)


def _lay_out(format: Format, scheme: Scheme, selection: Selection) -> Layout:
    checkpoint, request = scheme.checkpoint, scheme.request
    coverage = check_coverage(selection, request.allow)
    scale_groups = {module: group.names[0] for group in selection.groups for module in group.modules}

    writer = FolderWriter()
    quantized, others = ({each.name: each for each in part} for part in (selection.quantized, selection.others))
    if scheme.quirks.quantized_stacks:
        layers = set(filter(None, map(expert_layer, quantized)))
        quantized |= {name: others.pop(name) for name in list(others) if expert_layer(name) in layers}
        add_stacks(writer, scheme, quantized)
    if not scheme.wants_split_experts:
        add_dense_stacks(writer, checkpoint.config, others, scheme.model_dtype)
    for weight in quantized.values():
        encoding = scheme.encoding(weight)
        writer.add_encoded(weight, encoding, scheme.tensors(weight, encoding), scale_groups.get(weight.module))
    carried = list(scheme.carried_scales(selection))
    kv_scales = scheme.kv_scales()
    filled = default_scales(kv_scales, checkpoint)
    for weight in (*others.values(), *carried, *filled):
        writer.add_dense(weight, weight.encoding.value_dtype or scheme.model_dtype)
    for name, scale in kv_scales.items():
        writer.add_dense(dense_weight(name, scale), scale.dtype)

    scale_targets: list[ScaleTarget] = []

    def add_scale_target(static: StaticScale, target: Weight) -> list[Transfer]:
        scale_targets.append(ScaleTarget(static.kind, static.module, target.parts[VALUES], static.rule))
        return []

    for static in scheme.static_scales(selection):
        if not request.calibrated:
            raise UsageError(f"{static.name} is measured on text. Add --calibrate auto or FILE.")
        writer.add_assembled(static.name, (1,), static.dtype, partial(add_scale_target, static))

    config = {**checkpoint.config, "quantization_config": scheme.quantization_config(selection)}
    files, transfers = writer.finish(checkpoint, config, request.max_shard_bytes)
    measured = {each.kind for each in scale_targets}
    carried_modules = {each.name.rpartition(".")[0] for each in carried}
    dropped_inputs = [scale.name for module, scale in checkpoint.input_scales.items() if module not in carried_modules]
    dropped_kv = [name for name in checkpoint.kv_scales if name not in kv_scales and KEYS not in measured]
    why = "the output's activation scales are recalibrated" if INPUTS in measured else "the output has no such scale"
    layout = Layout(
        files,
        transfers,
        options=scheme.chosen_options(),
        kept=[Omission(*item) for item in selection.reasons.items()],
        dropped=[
            *(Omission(name, why) for name in dropped_inputs),
            *(Omission(name, "this format has no KV-cache scales of its shape") for name in dropped_kv),
        ],
        static_scales=scale_targets,
        types=dict(selection.types),
        notes=[*scheme.notes(selection), *_filled_notes(filled)],
        warnings=[*coverage, *_unquantized_warnings(selection, scheme.model_dtype), *scheme.warnings(selection)],
    )
    return with_findings(layout, engine_findings(format, config, writer.tensors))


def obstacle_of(format: Format, scheme: Scheme, weight: Weight, fused: bool) -> str | None:
    if scheme.quirks.quantized_stacks and expert_layer(weight.name) and not scheme.own_stacks:
        is_loaded = format.spell(scheme.request.variant) in scheme.quirks.quantized_stacks
        if not (is_loaded and isinstance(scheme.encoding(weight), Scaled)):
            return NO_STACKS
    return scheme.obstacle(weight, fused)


def _filled_notes(filled: list[Weight]) -> Iterable[str]:
    if names := [each.name for each in filled]:
        yield f"KV-cache scales that the source lacks are written as 1.0, which engines assume: {some_of(names)}."


def _unquantized_warnings(selection: Selection, model_dtype: str) -> Iterable[str]:
    for reason, modules in by_reason(selection.reasons.items()).items():
        if reason not in EXPECTED_REASONS:
            yield f"Left unquantized: {some_of(modules)}: {reason}."
    if selection.forced:
        yield (
            f"Quantized by --include: {some_of(selection.forced)}. An engine that builds such a module unquantized "
            "may drop its scales and give wrong answers, so check the output in the engine that will serve it."
        )
    if dequantized := [weight.module for weight in selection.others if weight.encoding.quantized]:
        yield f"Quantized in the source but written as {Dense(model_dtype).label}: {some_of(dequantized)}."
