"""Laying out a quantized Hugging Face folder. A format supplies only its `Scheme`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import NamedTuple

from quantkit.architectures.config import compute_dtype, hidden_size
from quantkit.architectures.families import family_of
from quantkit.checkpoint import Checkpoint, Json, Omission, Weight
from quantkit.containers.safetensors import TensorSpec
from quantkit.encoding import Encoding
from quantkit.encodings.dense import VALUES, Dense, dense_weight
from quantkit.errors import UsageError
from quantkit.format import Request
from quantkit.formats.hf.reader import main_dtype
from quantkit.formats.hf.selection import EXPECTED_REASONS, Selection, select
from quantkit.formats.hf.writer import FolderWriter
from quantkit.layout import INPUTS, KEYS, Layout, Measurement, Transfer
from quantkit.names import by_reason, some_of
from quantkit.stored import StoredTensor


class StaticScale(NamedTuple):
    """A tensor of one number that calibration is to measure."""

    module: str
    name: str
    dtype: str
    rule: Callable[[float], float] | None = None
    """From the largest magnitude that the text gave to the value that is stored. By default an FP8 scale."""
    kind: str = INPUTS


class Scheme(ABC):
    """One way to quantize one checkpoint. Subclasses give `encoding` and `quantization_config`."""

    def __init__(self, checkpoint: Checkpoint, request: Request) -> None:
        self.checkpoint = checkpoint
        self.request = request
        self.family = family_of(checkpoint.config)
        self.model_dtype = model_dtype_of(checkpoint)

    @property
    def hidden_size(self) -> int | None:
        return hidden_size(self.checkpoint.config)

    @abstractmethod
    def encoding(self, source: Weight) -> Encoding: ...

    def tensors(self, source: Weight, encoding: Encoding) -> dict[str, TensorSpec]:
        """How each of the encoding's parts is stored. By default under the module's name and its key."""
        parts = encoding.parts(source.matrix_shape).items()
        return {key: TensorSpec(f"{source.module}.{key}", part.dtype, part.shape) for key, part in parts}

    def obstacle(self, source: Weight, fused: bool) -> str | None:
        """Why this projection must stay unquantized, if there is a reason. Engines load it with others if `fused`."""
        (rows, columns), (down, across) = source.matrix_shape, self.encoding(source).multiples
        return f"{rows}x{columns} is not a multiple of {down}x{across}" if rows % down or columns % across else None

    @abstractmethod
    def quantization_config(self, selection: Selection) -> Json: ...

    def kv_scales(self) -> dict[str, StoredTensor]:
        """Those of the checkpoint's KV-cache scales that the format can hold."""
        return self.checkpoint.kv_scales

    def static_scales(self, selection: Selection) -> Iterable[StaticScale]:
        """The scales for calibration to measure."""
        return ()

    def carried_scales(self, selection: Selection) -> Iterable[Weight]:
        """Those of the checkpoint's `input_scales` that the output keeps, as unquantized weights under new names."""
        return ()

    @property
    def wants_split_experts(self) -> bool:
        """Whether transformers builds this model's experts one by one under this format, quantized or not."""
        return False

    def chosen_options(self) -> dict[str, object]:
        return {}

    def notes(self, selection: Selection) -> Iterable[str]:
        return ()

    def warnings(self, selection: Selection) -> Iterable[str]:
        return ()


def stored_dtype(checkpoint: Checkpoint) -> str:
    """The dtype of most unquantized numbers."""
    return main_dtype((weight.encoding.value_dtype, weight.shape) for weight in checkpoint.weights.values()) or "BF16"


def model_dtype_of(checkpoint: Checkpoint) -> str:
    """What loaders compute in: the config's dtype, or else the stored one."""
    return compute_dtype(checkpoint.config) or stored_dtype(checkpoint)


def unused_input_scales(checkpoint: Checkpoint, reason: str, used: Collection[str] = ()) -> list[Omission]:
    return [Omission(f"{module}.input_scale", reason) for module in checkpoint.input_scales if module not in used]


def lay_out_quantized(scheme: Scheme) -> Layout:
    checkpoint, request = scheme.checkpoint, scheme.request
    selection = select(checkpoint, request.skip, scheme.obstacle, not scheme.wants_split_experts)
    scale_groups = {module: group.names[0] for group in selection.groups for module in group.modules}

    writer = FolderWriter()
    for weight in selection.quantized:
        encoding = scheme.encoding(weight)
        writer.add_encoded(weight, encoding, scheme.tensors(weight, encoding), scale_groups.get(weight.module))
    carried = list(scheme.carried_scales(selection))
    for weight in (*selection.others, *carried):
        writer.add_dense(weight, weight.encoding.value_dtype or scheme.model_dtype)
    kv_scales = scheme.kv_scales()
    for name, scale in kv_scales.items():
        writer.add_dense(dense_weight(name, scale), scale.dtype)

    measurements: list[Measurement] = []

    def measure(wanted: StaticScale, target: Weight) -> list[Transfer]:
        measurements.append(Measurement(wanted.kind, wanted.module, target.parts[VALUES], wanted.rule))
        return []

    for wanted in scheme.static_scales(selection):
        if not request.calibrated:
            raise UsageError(f"{wanted.name} is measured on text. Add --calibrate FILE.")
        writer.add_assembled(wanted.name, (1,), wanted.dtype, partial(measure, wanted))

    config = {**checkpoint.config, "quantization_config": scheme.quantization_config(selection)}
    files, transfers = writer.finish(checkpoint, config, request.max_shard_bytes)
    measured = {each.kind for each in measurements}
    unheld = [name for name in checkpoint.kv_scales if name not in kv_scales and KEYS not in measured]
    why = "the output's activation scales are measured anew" if INPUTS in measured else "the output has no such scale"
    return Layout(
        files,
        transfers,
        options=scheme.chosen_options(),
        kept=[Omission(*item) for item in selection.reasons.items()],
        dropped=[
            *unused_input_scales(checkpoint, why, {each.name.rpartition(".")[0] for each in carried}),
            *(Omission(name, "this format has no KV-cache scales of its shape") for name in unheld),
        ],
        measurements=measurements,
        notes=list(scheme.notes(selection)),
        warnings=[
            *_surprises(selection, scheme.model_dtype),
            *_split_expert_warnings(selection.quantized_experts, scheme),
            *scheme.warnings(selection),
        ],
    )


def _surprises(selection: Selection, model_dtype: str) -> Iterable[str]:
    for reason, modules in by_reason(selection.reasons.items()).items():
        if reason not in EXPECTED_REASONS:
            yield f"Left unquantized: {some_of(modules)}: {reason}."
    if folded := [weight.module for weight in selection.others if weight.encoding.quantized]:
        yield f"Quantized in the source but written as {Dense(model_dtype).label}: {some_of(folded)}."


def _split_expert_warnings(experts: list[Weight], scheme: Scheme) -> Iterable[str]:
    if experts and scheme.family.stacks and not scheme.wants_split_experts:
        yield (
            "Experts are written one by one, for vLLM and SGLang. transformers takes this model's experts only "
            "stacked, and will leave them uninitialized: to load it there, pass --skip experts."
        )
    elif scheme.family.loads_split_experts is None and any(w.name not in scheme.checkpoint.weights for w in experts):
        yield (
            "Stacked experts are written one by one, and it is not known whether this model's loaders take them "
            "so. If yours reports missing experts, pass --skip experts."
        )
