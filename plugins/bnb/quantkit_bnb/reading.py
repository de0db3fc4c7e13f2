"""Read a folder that transformers saved with bitsandbytes. Each module's tensors say how it is quantized."""

from math import prod
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from quantkit.api import (
    FLOATS,
    Checkpoint,
    Folder,
    FolderFormat,
    Source,
    Weight,
    opened,
    quantization_config,
    refuse,
)
from quantkit_bnb.encodings import CODES, ROW_ABSMAX, EightBit, FourBit

_STATE = ".weight.quant_state.bitsandbytes__"
_MAX_STATE_BYTES = 4096
_AGAIN = "Fetch or export the model again."


class QuantState(BaseModel):
    """The JSON that bitsandbytes stores, as a tensor of bytes, beside each 4-bit weight."""

    quant_type: Literal["nf4", "fp4"]
    blocksize: Literal[32, 64, 128, 256, 512, 1024, 2048, 4096]
    dtype: Literal["float32", "bfloat16", "float16"]
    shape: tuple[PositiveInt, PositiveInt]
    nested_blocksize: PositiveInt | None = None
    nested_dtype: Literal["float32"] = "float32"
    nested_offset: Annotated[float, Field(allow_inf_nan=False)] = 0.0


class Bitsandbytes(FolderFormat):
    name = "bitsandbytes"
    summary = "bitsandbytes NF4, FP4 and LLM.int8(), as QLoRA's base models are published."
    variants = "nf4", "fp4", "int8"
    writable = False

    def detect(self, source: Source) -> bool:
        config = quantization_config(source)  # early versions of transformers wrote no quant_method
        return super().detect(source) or ("load_in_8bit" in config and not config.get("quant_method"))

    def open(self, source: Source) -> Checkpoint:
        folder = Folder(source)
        modules = {kind: folder.modules(_STATE + kind) for kind in ("nf4", "fp4")}
        for kind, names in modules.items():
            for module in names:
                _take_four_bit(folder, module, module + _STATE + kind)
        modules["int8"] = folder.modules(f".{ROW_ABSMAX}")
        for module in modules["int8"]:
            _take_eight_bit(folder, module)
        for module in folder.modules(".weight.absmax", ".weight.quant_map"):
            raise refuse("missing-tensor", f"{module}.weight.quant_state", "is missing", _AGAIN)
        return folder.checkpoint(f"{self.name}:{max(modules, key=lambda kind: len(modules[kind]))}")


def _take_four_bit(folder: Folder, module: str, state_name: str) -> None:
    try:
        state = QuantState.model_validate_json(_take_bytes(folder, state_name))
    except ValidationError as error:
        [first, *_] = error.errors()
        fault = f"does not describe a 4-bit matrix: {' '.join(map(str, first['loc']))} {first['msg']}"
        raise refuse("unknown-format", state_name, fault, "Start from the unquantized model.") from None
    rows, columns = state.shape
    if columns % 2:
        raise refuse(
            "unknown-format", module, f"has {columns} inputs, an odd number", "Start from the unquantized model."
        )
    blocks = -(-rows * columns // state.blocksize)
    nesting = state.nested_blocksize or 0, state.nested_offset
    encoding = FourBit(state.quant_type, state.dtype, state.blocksize, blocks, range(rows), *nesting)
    parts = {}
    for key, part in encoding.parts(state.shape).items():
        name, size = f"{module}.{key}", prod(part.shape)
        if key == CODES:  # for FSDP, the bytes are stored as floats
            stored = folder.peek(name, ("U8", "I8", *FLOATS), rank=2)
            stored = folder.take(name, [stored.dtype], (size * stored.shape[0] * stored.shape[1] // stored.nbytes, 1))
            parts[key] = stored._replace(dtype="U8", shape=part.shape)
        else:
            parts[key] = folder.take(name, [part.dtype], (size,)).reshaped(part.shape)
    folder.add(Weight(f"{module}.weight", state.shape, encoding, parts))


def _take_eight_bit(folder: Folder, module: str) -> None:
    if (name := f"{module}.weight_format") in folder and any(_take_bytes(folder, name)):
        fault = "says that the codes are tiled for one kind of GPU"
        raise refuse("unknown-format", name, fault, "Load the model with a current bitsandbytes, and save it again.")
    rows, columns = folder.peek(f"{module}.{CODES}", rank=2).shape
    parts = {
        CODES: folder.take(f"{module}.{CODES}", ["I8"], (rows, columns)),
        ROW_ABSMAX: folder.take(f"{module}.{ROW_ABSMAX}", ["F32"], (rows,)).reshaped((rows, 1)),
    }
    folder.add(Weight(f"{module}.weight", (rows, columns), EightBit(), parts))


def _take_bytes(folder: Folder, name: str) -> bytes:
    stored = folder.take(name, ["U8"], folder.peek(name).shape)
    with opened(Path(stored.path)) as (file, _):
        file.seek(stored.offset)
        return file.read(min(stored.nbytes, _MAX_STATE_BYTES))
