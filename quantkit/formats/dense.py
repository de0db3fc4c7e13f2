"""The unquantized formats bf16, fp16 and fp32. Converting a quantized source to one of them dequantizes it."""

from collections.abc import Iterable

from quantkit.architectures.config import main_dtype, stored_dtype, with_compute_dtype
from quantkit.architectures.roles import Role, role_of
from quantkit.core.checkpoint import Checkpoint, Omission, Weight
from quantkit.core.dtypes import DTYPES, FLOATS
from quantkit.core.engines import FOLDER_ENGINES, Scope
from quantkit.core.errors import Finding
from quantkit.core.hookspecs import API_VERSION, hookimpl
from quantkit.core.layout import Layout
from quantkit.core.names import some_of
from quantkit.encodings.dense import Dense
from quantkit.formats.base import Format, Request
from quantkit.formats.hf.configs import quantization_config
from quantkit.formats.hf.mlx_layout import has_mlx_layout
from quantkit.formats.hf.reader import DeclaredScheme, read_checkpoint
from quantkit.formats.hf.rules import check_folder
from quantkit.formats.hf.stacks import add_dense_stacks
from quantkit.formats.hf.writer import FolderWriter
from quantkit.formats.patterns import match_patterns
from quantkit.io.source import Source


class DenseFormat(Format):
    engines = FOLDER_ENGINES

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        self.name = Dense(dtype).label
        self.summary = f"Unquantized {self.name}. Folds a quantized source's scales into its weights."

    def detect(self, source: Source) -> bool:
        if quantization_config(source):
            return False
        dtype = main_dtype((each.dtype, each.shape) for each in source.shards.tensors.values())
        return dtype == self.dtype and not has_mlx_layout(source)

    def open(self, source: Source) -> Checkpoint:
        return read_checkpoint(source, DeclaredScheme(self.name))

    def validate(self, source: Source, checkpoint: Checkpoint, scope: Scope) -> Iterable[Finding]:
        return check_folder(source, checkpoint, scope, None)

    def layout(self, checkpoint: Checkpoint, request: Request) -> Layout:
        writer = FolderWriter()
        weights = dict(checkpoint.weights)
        skipped = match_patterns(request.skip, weights.values())
        add_dense_stacks(writer, checkpoint.config, weights, self.dtype)
        model_dtype = stored_dtype(checkpoint)
        for weight in weights.values():
            writer.add_dense(weight, _output_dtype(weight, self.dtype, model_dtype, weight.name in skipped))

        config = with_compute_dtype(checkpoint.config, self.dtype)
        files, transfers = writer.finish(checkpoint, config, request.max_shard_bytes)
        dropped = [Omission(name, "an unquantized model has no place for it") for name in checkpoint.calibrated_scales]
        warnings = []
        if names := sorted(name for name in skipped if checkpoint.weights[name].encoding.quantized):
            warnings.append(f"--skip cannot keep weights quantized in {self.name}. Dequantized: {some_of(names)}.")
        return Layout(files, transfers, dropped=dropped, warnings=warnings)


def _output_dtype(weight: Weight, dtype: str, model_dtype: str, skipped: bool = False) -> str:
    if (stored := weight.encoding.value_dtype) is None:
        return dtype
    if skipped or stored not in FLOATS or not weight.shape:  # scalars are masks and bounds, often infinite
        return stored
    # State tensors, and the vectors and routers of a 16-bit model, are float32 on purpose.
    role = role_of(weight)
    small = len(weight.shape) == 1 or role == Role.ROUTER
    return stored if stored == "F32" and (role == Role.STATE or (small and model_dtype != "F32")) else dtype


def dequantized_bytes(checkpoint: Checkpoint) -> int:
    """Return the size that the weights would have after `--to bf16`."""
    model_dtype = stored_dtype(checkpoint)
    return sum(
        weight.parameters * DTYPES[_output_dtype(weight, "BF16", model_dtype)].itemsize
        for weight in checkpoint.weights.values()
    )


QUANTKIT_API = API_VERSION


@hookimpl
def quantkit_formats() -> list[Format]:
    return [DenseFormat(dtype) for dtype in FLOATS]
